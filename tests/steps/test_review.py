"""What a run makes of the verdicts in `JOB.reviews.jsonl`."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import JobError
from pipeline.inputs.reviews import Review, as_shown, read_reviews
from tests import fakes

SAMPLED = {"temperature": 1}
CHAT = {"path": "out/chat", "format": "chat"}
CARD = {
    "type": "object",
    "properties": {"question": {"type": "string"}, "level": {"enum": [1, 2]}},
    "required": ["question", "level"],
}


def file_of(project):
    return project.folder / "job.reviews.jsonl"


def judge(project, row, verdict="reject", **details):
    read_reviews(file_of(project)).put(Review(row, verdict, **details))


def edit(project, row, **edits):
    judge(project, row, "edit", edits=edits)


def first_row(project, **keys):
    project.run(**keys)
    return project.rows()[0]


def conversation(project):
    project.run(output=CHAT)
    [line] = project.rows("out/chat/train.jsonl")
    return [message["content"] for message in line["messages"]]


def test_a_rejected_row_is_left_out_and_the_target_makes_up_for_it(project):
    project.input([f"q{n}" for n in range(200)])
    project.run(target=3)
    first, second, _ = project.rows()
    judge(project, first)
    judge(project, second, "accept")
    summary = project.run()
    assert project.column("prompt") == ["q1", "q2", "q3"]
    assert [(line["step"], line["reason"]) for line in project.rejected()] == [
        ("reviews", "rejected in review")
    ]
    assert summary["reviews"] == {
        "verdicts": 2, "accepted": 1, "rejected": 1, "edited": 0, "regenerated": 0, "changed": 0,
    }  # fmt: skip
    assert "Reviewed: 1 accepted and 1 rejected." in project.cli("run").output
    assert project.run(reviews=False)["reviews"] is None
    assert project.column("prompt") == ["q0", "q1", "q2"]


def test_export_applies_them_and_fresh_and_prune_leave_the_file_alone(project):
    project.input(["a", "b"])
    judge(project, first_row(project))
    saved = file_of(project).read_bytes()
    assert "Reviewed: 1 rejected." in project.cli("export").output
    assert project.column("prompt") == ["b"]
    project.run(fresh=True)
    assert project.cli("prune", "--yes").exit_code == 0
    assert file_of(project).read_bytes() == saved


def test_a_verdict_is_not_applied_to_a_row_that_has_changed_and_is_again_if_it_changes_back(
    project,
):
    project.input(["a", "b"])
    judge(project, first_row(project))
    summary = project.run(system="Be brief.")
    assert (summary["rows"]["kept"], summary["reviews"]["changed"]) == (2, 1)
    assert "Not applied, since the row has changed: 1 verdict." in project.cli("run").output
    assert project.run(system=None)["rows"]["kept"] == 1
    project.input(["b"])
    assert "no such row came to the output: 1 verdict." in project.cli("run").output


def test_it_outlasts_a_new_column_a_new_id_and_another_place(project):
    project.input([{"prompt": "a", "key": 1}, {"prompt": "b", "key": 2}])
    judge(project, first_row(project))
    project.input([{"prompt": "b", "key": 2}, {"prompt": "a", "key": 1}])
    steps = [{}, {"name": "length", "set": "response | length"}]
    project.run(steps=steps, input={"path": "in.jsonl", "id": "key"})
    assert project.column("prompt") == ["b"]


@pytest.mark.parametrize(
    "keys",
    [
        {"sampling": SAMPLED | {"n": 2}},
        {"steps": [{"name": "x", "explode": "[1, 1]"}]},
        {"input": {"path": "in.jsonl", "repeat": 2}},
    ],
)
def test_of_two_equal_rows_one_can_be_rejected(project, keys):
    project.input(["[[say same]]"])
    project.run(**keys)
    first, second = project.rows()
    judge(project, second)
    project.run()
    assert project.rows() == [first]


@pytest.mark.parametrize(
    ("answer", "is_applied"), [("good", True), ("far more than a label " * 2, False)]
)
def test_a_new_label_leaves_a_row_as_it_was_seen_and_a_new_text_does_not(
    project, answer, is_applied
):
    project.input(["a"])
    judge(project, first_row(project))
    counts = project.run(steps=[{}, {"name": "new", "prompt": f"[[say {answer}]]"}])["reviews"]
    assert (counts["rejected"], counts["changed"]) == (is_applied, not is_applied)


def test_a_piece_s_line_leaves_out_its_document_and_is_of_that_one_alone(project):
    project.input([{"text": letter * 10_000} for letter in "ab"])
    first = first_row(project, steps=[{"name": "topic", "explode": "['tone']"}])
    judge(project, as_shown(first, ["text"]))
    project.run()
    assert [text[0] for text in project.column("text")] == ["b"]
    assert file_of(project).stat().st_size < 1000


def test_a_line_may_be_written_by_hand_from_the_dataset(project):
    project.input(["a", "b"])
    row = first_row(project, output={"path": "out/rows.jsonl", "columns": ["response"]})
    project.write("mine.jsonl", json.dumps(row | {"verdict": "Reject"}))
    assert project.run(reviews="mine.jsonl")["rows"]["kept"] == 1


def test_a_rejected_pair_is_not_made_again_from_the_rest_of_its_group(project):
    project.input(["a", "b"])
    project.run(sampling=SAMPLED | {"n": 4})
    judge(project, project.rows()[3])
    project.run(output={"path": "out/pairs", "format": "preference", "score": "_meta.sample"})
    assert [line["prompt"][0]["content"] for line in project.rows("out/pairs/train.jsonl")] == ["b"]


def test_a_verdict_that_is_given_during_a_run_is_in_its_dataset(project, monkeypatch):
    project.input(["a"])
    row = first_row(project, target=2)
    answer = fakes.answer

    def meanwhile(*given):
        judge(project, row)
        return answer(*given)

    monkeypatch.setattr(fakes, "answer", meanwhile)
    project.input(["a", "b", "c"])
    assert project.generated() == 2
    assert project.column("prompt") == ["b", "c"]


# Edits


def test_an_edit_is_written_in_every_output_and_in_what_was_set_from_it(project):
    project.input(["a"])
    steps = [
        {},
        {"name": "loud", "set": "response | upper"},
        {"name": "size", "set": "prompt | length"},
    ]
    edit(project, first_row(project, steps=steps), response="Better.")
    assert project.generated(output=["out/rows.jsonl", "out/rows.parquet", CHAT]) == 0
    for [row] in project.rows(), pq.read_table(project.folder / "out/rows.parquet").to_pylist():
        assert (row["response"], row["loud"], row["size"]) == ("Better.", "BETTER.", 1)
        assert row["_meta"]["edited_columns"] == ["response"]
    assert conversation(project) == ["a", "Better."]


def test_the_dates_and_bytes_beside_an_edited_text_keep_their_types(project):
    note = {"text": "Wy?", "days": [date(2020, 1, 1)], "raw": b"\xff"}
    table = pa.Table.from_pylist([{"prompt": "a", "note": note}])
    pq.write_table(table, project.folder / "in.parquet")
    row = first_row(project, input="in.parquet", output=["out/rows.jsonl", "out/rows.parquet"])
    edit(project, row, note=row["note"] | {"text": "Why?"})
    project.run()
    [written] = pq.read_table(project.folder / "out/rows.parquet").to_pylist()
    assert written["note"] == note | {"text": "Why?"}
    edit(project, row, note=row["note"] | {"days": ["soon"]})
    project.run()
    assert "an item of note.days is a date" in project.rejected()[0]["reason"]


def test_an_edited_question_is_edited_in_the_conversation_that_asks_it(project):
    project.input([{"q": "Wy?"}])
    row = first_row(project, system="Be brief.", prompt="Q: {{ q }}")
    edit(project, row, q="Why?")
    assert conversation(project) == ["Be brief.", "Q: Why?", row["response"]]


def test_an_answer_that_the_job_began_keeps_its_beginning(project):
    project.input([{}])
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    edit(project, first_row(project, messages=messages), response="hello.")
    assert conversation(project) == ["Hi", "Well, hello."]


@pytest.mark.parametrize("column", ["response", "response_messages"])
def test_a_dialogue_s_answers_and_transcript_stay_in_step(project, column):
    project.input([{}])
    row = first_row(project, turns=["One", "Two"])
    answers = [row["response"][0], "Better."]
    transcript = [*row["response_messages"][:3], {"role": "assistant", "content": "Better."}]
    edit(project, row, **{column: answers if column == "response" else transcript})
    edited = first_row(project)
    assert (edited["response"], edited["response_messages"]) == (answers, transcript)
    assert conversation(project) == ["One", answers[0], "Two", "Better."]


def test_edited_reasoning_is_the_one_that_is_trained_on(project):
    project.input(["a"])
    edit(project, first_row(project, thinking=True), response_reasoning="Hm.")
    project.run(output=CHAT | {"reasoning": True})
    assert project.rows("out/chat/train.jsonl")[0]["messages"][1]["reasoning_content"] == "Hm."


def test_an_edit_mends_an_answer_that_was_cut(project):
    project.input(["[[long]]"])
    row = first_row(project, sampling={"max_tokens": 5})
    assert project.run(output=CHAT)["rows"]["failed"] == 1
    edit(project, row, response="Whole.")
    assert conversation(project) == ["[[long]]", "Whole."]
    assert (
        first_row(project, output="out/rows.jsonl")["_meta"]["response"]["finish_reason"] == "stop"
    )


@pytest.mark.parametrize("is_row_s_own", [False, True])
@pytest.mark.parametrize(
    ("schema", "value"), [(CARD, {"question": "Où ?", "level": 2}), ({"type": "string"}, "Oui")]
)
def test_an_edited_answer_under_a_schema_is_written_as_json(project, schema, value, is_row_s_own):
    body = {"messages": [{"role": "user", "content": "a"}], "guided_json": schema}
    project.input([{"custom_id": "x", "body": body} if is_row_s_own else "a"])
    edit(project, first_row(project, schema=None if is_row_s_own else schema), response=value)
    assert first_row(project)["response"] == value
    assert conversation(project) == ["a", json.dumps(value, ensure_ascii=False)]


@pytest.mark.parametrize(
    ("keys", "value", "reason"),
    [
        ({}, " ", "response is empty"),
        ({}, 7, "response must be text, not 7"),
        ({"choices": ["a", "b"]}, "c", "not one of the choices"),
        ({"schema": CARD}, {"question": "Why?", "level": 3}, "breaks enum at $.level"),
        ({"turns": ["One", "Two"]}, ["Only one"], "must keep its 2 answers"),
    ],
)
def test_an_edit_that_is_not_valid_fails_its_row(project, keys, value, reason):
    project.input(["a"])
    row = first_row(project, **keys)
    edit(project, row, response=value)
    assert project.run()["rows"] == {"kept": 0, "filtered": 0, "failed": 1, "pending": 0}
    [line] = project.rejected()
    assert line["reason"].startswith("its edit is not valid: ") and reason in line["reason"]
    assert line["row"] == row


# Generating again


@pytest.mark.parametrize("sampling", [SAMPLED, None])
def test_a_marked_row_alone_is_generated_again_and_only_once(project, sampling):
    project.input(["a", "a", "b"])
    project.run(steps=[{}, {"name": "rating", "prompt": "{{ response }}"}], sampling=sampling)
    first, *others = project.rows()
    judge(project, first, regenerate=True)
    summary = project.run()
    again, *same = project.rows()
    assert (summary["requests"]["generated"], summary["reviews"]["regenerated"]) == (2, 1)
    assert same == others
    assert again["response"] != first["response"] and again["rating"] != first["rating"]
    assert project.generated() == 0
    judge(project, again, regenerate=True)
    assert project.generated() == 2


def test_a_sample_is_generated_again_without_what_its_siblings_share(project):
    project.input(["a"])
    answer = {"name": "answer", "prompt": "{{ response }}", "sampling": {"n": 3}}
    project.run(steps=[{}, answer], sampling=SAMPLED)
    before = project.rows()
    judge(project, before[1], regenerate=True)
    assert project.generated() == 1
    assert [ours == theirs for ours, theirs in zip(project.rows(), before, strict=True)] == [
        True, False, True,
    ]  # fmt: skip


def test_the_answer_after_a_tool_call_is_generated_again_too(project):
    project.write("mine.py", 'def add(a: int):\n    """Add one."""\n    return a + 1\n')
    project.input(['[[call add {"a": 1}]]'])
    rows = [first_row(project, tools=["mine:add"], thinking=True)]
    for _ in range(2):
        judge(project, rows[-1], regenerate=True)
        rows.append(first_row(project))
    assert len({row["response"] for row in rows}) == 3
    assert project.generated() == 0


def test_a_row_that_comes_out_the_same_stays_rejected(project):
    project.input(["[[say same]]", "b"])
    judge(project, first_row(project), regenerate=True)
    assert [project.generated(), project.generated()] == [1, 0]
    assert project.column("prompt") == ["b"]


def test_a_piece_with_no_answer_of_its_own_is_not_generated_again(project):
    project.input(["a"])
    judge(
        project,
        first_row(project, steps=[{}, {"name": "word", "explode": "response.split()"}]),
        regenerate=True,
    )
    assert "Not generated again: 1 rejected row" in project.cli("run").output
    assert len(project.requests()) == 1


# The file


def test_the_file_is_an_input_that_measures_a_judge(project):
    project.input(["[[say accept]]", "[[say reject]]", "[[say accept]] too"])
    project.run(name="verdict")  # a judge's own column of that name must not pass for the user's
    first, second, third = project.rows()
    judge(project, first, "reject")
    judge(project, first, "accept")
    judge(project, second, "accept")
    judge(project, third, "reject")
    read_reviews(file_of(project)).remove(third)
    assert project.run()["reviews"]["accepted"] == 2
    scored = project.apart("judge").run(input="job.reviews.jsonl", name="guess", gold="verdict")
    assert (scored["metrics"]["guess"]["rows"], scored["metrics"]["guess"]["accuracy"]) == (2, 0.5)


def test_a_job_never_reads_its_own_verdicts_as_rows(project):
    project.input(["a", "b"])
    judge(project, first_row(project, input="*.jsonl"))
    assert project.run()["rows"] == {"kept": 1, "filtered": 1, "failed": 0, "pending": 0}
    with pytest.raises(JobError, match="holds this job's own verdicts"):
        project.run(input="job.reviews.jsonl")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": 1, "verdict": "rej', "JSON"),
        ('{"a": 1, "verdict": "no"}', "its verdict must be"),
        ('{"verdict": "reject"}', "it has no columns"),
        ('{"a": 1, "verdict": "edit"}', "new values under _review.edits"),
        ('{"a": 1, "verdict": "edit", "_review": {"edits": {"b": 2}}}', "it edits b"),
    ],
)
def test_a_line_that_cannot_be_read_stops_the_job(project, line, cause):
    project.input(["a"])
    project.write("job.reviews.jsonl", f'{{"a": 0, "verdict": "accept"}}\n{line}\n')
    with pytest.raises(JobError, match=f"job.reviews.jsonl:2: .*{cause}"):
        project.run()


def test_verdicts_in_a_code_page_must_be_saved_again(tmp_path):
    path = tmp_path / "a.reviews.jsonl"
    path.write_text('{"city": "Zürich", "verdict": "reject"}', "cp1252")
    with pytest.raises(JobError, match="jsonl:1: not UTF-8; save the file"):
        list(read_reviews(path))


def test_two_writers_lose_nothing_even_of_a_file_that_was_saved_another_way(tmp_path):
    path = tmp_path / "a.reviews.jsonl"
    path.write_text('{"n": "é", "verdict": "accept"}', encoding="utf-16")
    writers = read_reviews(path), read_reviews(path)
    for number in range(6):
        writers[number // 2 % 2].put(Review({"n": number}, "reject"))
    assert [review.row["n"] for review in read_reviews(path)] == ["é", *range(6)]


def test_a_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(JobError, match=r"taken/more/a\.jsonl: Not a directory"):
        read_reviews(tmp_path / "taken/more/a.jsonl").put(Review({"n": 1}, "reject"))


def test_the_file_may_not_be_an_output(project):
    project.input(["a"])
    with pytest.raises(JobError, match="is an output too"):
        project.run(reviews="out/rows.jsonl")


def test_a_verdict_outlasts_a_program_that_saves_whole_numbers_with_a_point(project):
    project.input(["a"])
    line = json.dumps(first_row(project) | {"verdict": "reject"})
    project.write("job.reviews.jsonl", json.dumps(json.loads(line, parse_int=float)))
    assert project.run()["reviews"]["rejected"] == 1


def test_a_verdict_that_could_not_be_read_back_is_not_saved(tmp_path):
    reviews = read_reviews(tmp_path / "a.jsonl")
    with pytest.raises(JobError, match="half of a surrogate pair"):
        reviews.put(Review({"text": "a"}, "edit", {"text": "a cut \ud83d"}))
    assert not reviews.path.exists()


def test_a_row_from_another_file_of_verdicts_does_not_bring_their_details(project):
    project.input([{"prompt": "a", "_review": {"edits": {"prompt": "b"}}}])
    judge(project, first_row(project))
    assert project.run()["reviews"]["rejected"] == 1
