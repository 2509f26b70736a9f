"""What `chat` and `preference` keep of a conversation."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.outputs.helpers import CLOCK, TIDES, assistant, system, user

CHAT = {"path": "out/rows", "format": "chat"}
PAIRS = {"path": "out/rows", "format": "preference", "score": "-_meta.sample"}
TWICE = {"temperature": 1, "n": 2}
EARLIER = [user("I sail at six."), assistant("Noted."), user("Is that wise?")]
TEMPLATED = [user("{{ prompt }}"), assistant("{{ response }}")]


def train(project):
    return project.rows("out/rows/train.jsonl")


def samples(project, rows, column="response", **keys):
    project.input(rows)
    project.run(sampling=TWICE, **keys)
    return project.column(column)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": EARLIER}, {"prompt": EARLIER}),
        ({"system": "Be dry.", "prompt": "Hi"}, {"prompt": [system("Be dry."), user("Hi")]}),
        ({"prompt": "Hi", "tools": [TIDES]}, {"prompt": [user("Hi")], "tools": [TIDES]}),
    ],
)
def test_one_row_that_needs_messages_makes_every_pair_conversational(project, row, expected):
    a, b, c, d = map(assistant, samples(project, ["Plain", row]))
    assert project.generated(output=PAIRS) == 0
    assert train(project) == [
        {"prompt": [user("Plain")], "chosen": [a], "rejected": [b]},
        expected | {"chosen": [c], "rejected": [d]},
    ]


def test_pairs_are_messages_unless_text_is_asked_for_or_prompts_are_raw(project):
    a, b = samples(project, ["Hi"])
    project.job(output=PAIRS | {"conversational": False})
    assert "conversational" not in project.cli("run").stderr
    assert train(project) == [{"prompt": "Hi", "chosen": a, "rejected": b}]
    project.run(output=PAIRS)
    assert train(project) == [
        {"prompt": [user("Hi")], "chosen": [assistant(a)], "rejected": [assistant(b)]}
    ]
    project.run(model={"name": "./model", "chat_template": False})
    assert train(project)[0]["prompt"] == "Hi"


def test_pairs_forced_to_be_text_say_what_they_lose(project):
    a, b = samples(project, [{"system": "Be dry.", "messages": EARLIER, "tools": [TIDES]}])
    project.job(output=PAIRS | {"conversational": False})
    for command in "run", "export":
        said = " ".join(project.cli(command).stderr.split())
        assert all(f"{lost} of 1 pair" in said for lost in ("message", "turns", "tools"))
    assert train(project) == [
        {"system": "Be dry.", "prompt": "Is that wise?", "chosen": a, "rejected": b}
    ]


@pytest.mark.parametrize("by", [{}, {"by": "1"}])
def test_a_pair_of_several_turns_starts_where_its_halves_differ(project, by):
    row = {"system": "Be dry.", "turns": ["[[say Yes.]]", "Why?", "And so?"]}
    first, second = samples(project, [row], "response_messages")
    project.run(output=PAIRS | by)
    assert train(project) == [{"prompt": first[:4], "chosen": first[4:], "rejected": second[4:]}]


def test_answers_to_different_prompts_are_paired_only_under_a_prompt_for_both(project):
    project.input([{"prompt": "[[say a]]", "mark": 1}, {"prompt": "[[say b]]", "mark": 0}])
    output = PAIRS | {"score": "mark", "by": "1", "conversational": False}
    assert project.run(output=output)["rows"]["kept"] == 0
    assert "set output.prompt" in project.rejected()[0]["reason"]
    project.run(output=output | {"prompt": "A letter?"})
    assert train(project) == [{"prompt": "A letter?", "chosen": "a", "rejected": "b"}]


@pytest.mark.parametrize(
    "output",
    [
        CHAT | {"messages": TEMPLATED},
        *(each | {"prompt": "{{ prompt }}"} for each in (CHAT, PAIRS)),
    ],
)
def test_templates_keep_the_tools_of_the_row(project, output):
    body = {"messages": [user("Hi")], "tools": [CLOCK]}
    rows = [{"tools": [TIDES]}, {"custom_id": "a", "body": body}]
    project.input([row | {"prompt": "Hi"} for row in rows])
    project.run(sampling=TWICE, output=output)
    assert [train(project)[n]["tools"] for n in (0, -1)] == [[TIDES], [CLOCK]]


def test_tools_from_parquet_are_exported_without_padding(project):
    rows = [{"prompt": "Hi", "response": "Ho", "tools": [tool]} for tool in (TIDES, CLOCK)]
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "in.parquet")
    project.run(input="in.parquet", steps=[{"keep": "true"}], output=CHAT | {"messages": TEMPLATED})
    assert [row["tools"] for row in train(project)] == [[TIDES], [CLOCK]]


@pytest.mark.parametrize(
    ("tools", "keys", "output"),
    [
        (["saw", "plane"], {"prompt": "Hi"}, {"messages": TEMPLATED}),
        ([TIDES], {}, {"messages": TEMPLATED, "system": "Use {{ tools | tojson }}"}),
        ([TIDES], {"turns": ["Use {{ tools | tojson }}"]}, {"messages": "response_messages"}),
    ],
)
def test_tools_that_are_no_functions_or_are_in_the_text_are_not_added(project, tools, keys, output):
    project.input([{"prompt": "Hi", "tools": tools}])
    project.run(output=CHAT | output, **keys)
    assert [list(row) for row in train(project)] == [["messages"]]


WRITTEN = {"path": "out/rows", "format": "preference", "chosen": "{{ a }}", "rejected": "{{ b }}"}


def test_each_row_is_a_written_pair_unless_its_texts_are_equal(project):
    project.input([{"q": "Day?", "a": "Monday", "b": b} for b in ("Friday", " Monday\n")])
    project.run(steps=[{"keep": "true"}], output=WRITTEN | {"prompt": "{{ q }}"})
    assert "same text" in project.rejected()[0]["reason"]
    halves = {"chosen": [assistant("Monday")], "rejected": [assistant("Friday")]}
    assert train(project) == [{"prompt": [user("Day?")], **halves}]


def test_a_written_pair_has_the_prompt_of_the_answer_that_the_other_revises(project):
    project.input([{"messages": [*EARLIER, assistant("Yes."), user("[[say Draft]]")]}])
    project.run(steps=[{"name": "b"}, {"name": "a", "prompt": "[[say Better]]"}], output=WRITTEN)
    assert "different prompts" in project.rejected()[0]["reason"]
    project.run(steps=[{"name": "b"}, {"name": "a", "prompt": "Mend {{ b }} [[say Better]]"}])
    ((prompt, chosen, rejected),) = (row.values() for row in train(project))
    assert (prompt[:3], len(prompt)) == (EARLIER, 5)
    assert (chosen, rejected) == ([assistant("Better")], [assistant("Draft")])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rejected": None}, "needs both chosen and rejected"),
        ({"score": "1"}, "take out score"),
        ({"completion": "{{ a }}"}, "take out completion"),
        ({}, "give prompt, since"),
    ],
)
def test_a_written_pair_that_is_incomplete_or_also_ranked_is_refused(project, keys, message):
    project.input([{"a": "Monday", "b": "Friday"}])
    project.job(steps=[{"keep": "true"}], output=WRITTEN | keys)
    assert message in " ".join(project.cli("check").stderr.split())
