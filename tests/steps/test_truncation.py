"""Truncated text reaches no output that would not mark it, by whatever way."""

import random

import pytest

CHAT = {"path": "out/rows", "format": "chat"}
ANSWER = {"name": "a", "prompt": "{{ q }}", "sampling": {"max_tokens": 20}}
ROWS = [{"q": "[[long]]"}, {"q": "[[say Whole.]]"}]
OWN = """
def shout(row):
    return {"text": row["a"].upper(), "words": len(row["a"].split())}
def echo(row):
    return row["q"]
"""
CARD = {"type": "object", "properties": {"q": {"type": "string"}, "why": {"type": "string"}}}


def only(*columns):
    return {"path": "out/rows.jsonl", "columns": list(columns)}


def failed_lines(project, steps, output, rows=ROWS):
    project.write("own.py", OWN)
    project.input(rows)
    project.run(steps=steps, output=output)
    return sorted({row["line"] for row in project.rejected() if row["status"] == "failed"})


def test_a_cut_answer_is_rejected_with_its_remedy_until_the_job_keeps_it(project):
    assert failed_lines(project, [ANSWER], CHAT) == [1]
    (rejected,) = project.rejected()
    assert rejected["reason"].startswith("a was cut at max_tokens (20); raise sampling.max_tokens")
    assert "output.keep_truncated" in rejected["reason"]
    summary = project.run(output=CHAT | {"keep_truncated": True})
    assert (summary["rows"]["kept"], summary["truncated"]) == (2, 1)


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("out/rows.jsonl", []),
        (only("a", "_meta"), []),
        (only("q"), []),
        ({"path": "out/rows.jsonl", "columns": {"a": "a", "why": "_meta.a.finish_reason"}}, []),
        (
            {
                "path": "out/rows.jsonl",
                "columns": {"a": "a", "ok": "_meta.a.finish_reason == 'stop'"},
            },
            [],
        ),
        (only("A"), [1]),
        ({"path": "out/rows.jsonl", "columns": {"text": "{{ q }}: {{ a | trim }}"}}, [1]),
        ({"path": "out/rows.jsonl", "columns": {"a": "a", "id": "_meta.id"}}, [1]),
        (CHAT | {"columns": ["_meta"]}, [1]),
        (CHAT | {"prompt": "{{ a }}", "completion": "Yes"}, [1]),
        (CHAT | {"prompt": "Hi", "completion": "Yes", "system": "{{ row.a }}"}, [1]),
        (CHAT | {"prompt": "Hi", "completion": "Yes", "columns": ["a"]}, [1]),
        (CHAT | {"prompt": "Hi", "completion": "Yes"}, []),
        (CHAT | {"format": "preference", "chosen": "No", "rejected": "{{ a }}"}, [1]),
    ],
)
def test_only_an_output_that_marks_it_or_leaves_it_out_takes_the_row(project, output, failed):
    assert failed_lines(project, [ANSWER], output) == failed


@pytest.mark.parametrize(
    ("steps", "failed"),
    [
        ([{"name": "b", "set": "a | trim | upper"}], [1]),
        ([{"name": "c", "set": "{'x': [a]}"}, {"name": "b", "set": "c.x[0][:9]"}], [1]),
        ([{"name": "c", "set": "{'x': a, 'y': q}"}, {"name": "b", "set": "c.y"}], []),
        ([{"name": "b", "set": "a if _meta.a.finish_reason == 'stop' else q"}], []),
        ([{"name": "b", "explode": "a.split()[:2]"}], [1]),
        ([{"name": "b", "chunk": "a", "size": 30}], [1]),
        ([{"name": "c", "explode": "[a, q]"}, {"name": "b", "collect": "c"}], [1]),
        ([{"name": "c", "explode": "[a, q]"}, {"keep": "c == q"}, {"name": "b", "set": "c"}], []),
        ([{"while": "true", "rounds": 2, "name": "b", "steps": [{"name": "c", "set": "a"}]}], [1]),
        ([{"name": "c", "python": "own:shout"}, {"name": "b", "set": "c.text"}], [1]),
        ([{"name": "c", "python": "own:shout"}, {"name": "b", "set": "c.words"}], []),
        ([{"name": "b", "python": "own:echo"}], []),
        ([{"name": "b", "prompt": "Rate {{ a }} [[say Good.]]"}], []),
        ([{"name": "c", "turns": ["Rate {{ a }}"]}, {"name": "b", "set": "c_messages"}], [1]),
        ([{"name": "a", "when": "true", "set": "q"}, {"name": "b", "set": "a"}], []),
    ],
)
def test_the_mark_goes_where_the_text_goes_and_nowhere_else(project, steps, failed):
    assert failed_lines(project, [ANSWER, *steps], only("b")) == failed


def test_another_steps_finish_reason_marks_nothing(project):
    steps = [ANSWER, {"name": "b", "prompt": "Rate"}]
    output = {"path": "out/rows.jsonl", "columns": {"a": "a", "why": "_meta.b.finish_reason"}}
    assert failed_lines(project, steps, output) == [1]


@pytest.mark.parametrize(
    "choice", [{"cap": 1, "by": "1"}, {"dedup": "{{ q[0] }}"}, {"best": "a | length", "by": "1"}]
)
def test_a_row_that_the_output_will_refuse_takes_no_other_rows_place(project, choice):
    assert failed_lines(project, [ANSWER, choice], CHAT) == [1]
    assert len(project.rows("out/rows/train.jsonl")) == 1


@pytest.mark.parametrize(
    ("mend", "completion"),
    [
        ({"name": "a", "when": "true", "set": "q"}, "{{ a }}"),
        ({"name": "b", "set": "q"}, "{{ b | default(a) }}"),
    ],
)
def test_a_row_that_a_later_step_mends_is_not_refused_early(project, mend, completion):
    steps = [ANSWER, {"dedup": "{{ q }}"}, mend]
    assert failed_lines(project, steps, CHAT | {"prompt": "Hi", "completion": completion}) == []


def test_the_mark_follows_a_renamed_column_to_a_later_job(project):
    project.input(ROWS)
    project.run(
        steps=[ANSWER], output={"path": "one.jsonl", "columns": {"b": "a", "_meta": "_meta"}}
    )
    project.run(input="one.jsonl", steps=[{"keep": "true"}], output=only("b"))
    assert project.rows() == [{"b": "Whole."}]


def test_a_later_steps_conversation_is_marked_and_its_answer_is_not(project):
    steps = [ANSWER, {"name": "b", "prompt": "Rate {{ a }} [[say Good.]]"}]
    assert failed_lines(project, steps, CHAT | {"completion": "{{ b }}"}) == [1]
    assert failed_lines(project, steps, CHAT | {"prompt": "Hi", "completion": "{{ b }}"}) == []


@pytest.mark.parametrize(
    "turns",
    [["{{ q }}", "[[say Yes.]]"], {"count": 1, "user": {"prompt": "{{ q }}"}}],
)
def test_any_cut_turn_keeps_a_conversation_out(project, turns):
    step = {"turns": turns, "sampling": {"max_tokens": 20}}
    assert failed_lines(project, [step], CHAT | {"each_turn": True}) == [1]


def test_a_string_that_max_length_ended_is_marked_alone(project):
    rows = [{"q": '[[clip ["why"] ]]'}, {"q": "Whole"}]
    steps = [{"name": "card", "prompt": "{{ q }}", "schema": CARD}]
    assert failed_lines(project, steps, CHAT | {"completion": "{{ card.q }}"}, rows) == []
    for output in CHAT, CHAT | {"completion": "{{ card.why }}"}, only("card"):
        assert failed_lines(project, steps, output, rows) == [1]
        assert "card.why was cut at its maxLength" in project.rejected()[0]["reason"]
    project.run(output="out/rows.jsonl")
    cut, _ = project.column("_meta")
    assert (cut["card"]["finish_reason"], cut["truncated_columns"]) == ("length", ["card.why"])


@pytest.mark.parametrize("first", ["one.jsonl", "one.parquet"])
@pytest.mark.parametrize("derived", [False, True])
def test_the_mark_reaches_a_later_job(project, first, derived):
    project.input(ROWS)
    project.run(steps=[ANSWER, *[{"name": "b", "set": "a"}] * derived], output=first)
    project.run(input=first, steps=[{"keep": "true"}], output="two.jsonl")
    project.run(input="two.jsonl", output=only("b" if derived else "a"))
    assert [list(row.values()) for row in project.rows()] == [["Whole."]]


@pytest.mark.parametrize("choice", [{"best": "a | length"}, {"vote": "q"}, None])
def test_a_cut_sample_gives_way_to_whole_ones(project, choice):
    project.input([{"q": f"Row {n}"} for n in range(12)])
    step = ANSWER | {"sampling": {"max_tokens": 9, "n": 12, "temperature": 1}}
    assert project.run(steps=[step])["truncated"] > 30
    whole = {r["a"] for r in project.rows() if r["_meta"]["a"]["finish_reason"] == "stop"}
    if choice:
        project.run(steps=[step, choice], output=CHAT, run={"max_error_rate": 1})
        written = [row["messages"][-1] for row in project.rows("out/rows/train.jsonl")]
    else:
        output = CHAT | {"format": "preference", "score": "a | length"}
        project.run(output=output, run={"max_error_rate": 1})
        written = [row["chosen"][0] for row in project.rows("out/rows/train.jsonl")]
    assert len(written) == 12 and all(message["content"] in whole for message in written)


@pytest.mark.parametrize("seed", range(12))
def test_a_column_is_refused_exactly_if_it_was_made_from_the_cut_answer(project, seed):
    chance = random.Random(seed)
    forms = ["{0} ~ {1}", "[{0}, {1}] | join(' ')", "({0} ~ {1}) | upper", "{{'k': {0} ~ {1}}}.k"]
    made_from_it = {"a": True, "q": False, "_meta.id": False}
    steps = [ANSWER]
    for number in range(4):
        parts = chance.choices(list(made_from_it), k=2)
        steps.append({"name": f"c{number}", "set": chance.choice(forms).format(*parts)})
        made_from_it[f"c{number}"] = any(made_from_it[part] for part in parts)
    assert failed_lines(project, steps, only("c3")) == [1] * made_from_it["c3"]
