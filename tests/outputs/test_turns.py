"""A line that a trainer reads has every turn, in its place."""

import pytest

from pipeline.feedback.errors import JobError
from tests.outputs.helpers import assistant, system, user

CHAT = {"path": "out/rows", "format": "chat"}
HI, HO = user("Hi"), assistant("Ho")


def calling(*ids):
    calls = [{"function": {"name": "tide", "arguments": {}}} for _ in ids]
    return assistant("") | {
        "tool_calls": [call | ({"id": n} if n else {}) for call, n in zip(calls, ids, strict=True)]
    }


def result(call_id=None, text="high"):
    return {"role": "tool", "content": text} | ({"tool_call_id": call_id} if call_id else {})


SOUND = [
    [HI, HO],
    [system("Be dry."), system(""), HI, HO, HI, HO],
    [HI, calling("a")],
    [HI, calling("a", "b"), result("b"), result("a", ""), calling("c"), result(), HO, HI, HO],
    [HI, calling(None, None), result(), result(), HO],
    [HI, calling(None, None), result(text='["high", "low"]'), HO],
]
BROKEN = [
    [HI],
    [HO],
    [system("Be dry."), HO],
    [HO, HI, HO],
    [HI, HI, HO],
    [HI, HO, HO],
    [HI, HO, HI],
    [HI, system("Be dry."), HO],
    [user(" "), HO],
    [HI, assistant(""), HI, HO],
    [HI, result(), HO],
    [HI, calling("a"), HO],
    [HI, calling("a"), HI, HO],
    [HI, calling("a"), result("a")],
    [HI, calling("a"), result("a"), HI, HO],
    [HI, calling("a"), result("b"), HO],
    [HI, calling("a", "b"), result("a"), HO],
    [HI, calling("a", "b"), result("a"), result("a"), HO],
    [HI, calling(None), result(), result(), HO],
    [HI, assistant("") | {"tool_calls": [{"function": {"name": "tide", "arguments": '{"a": '}}]}],
]


def test_a_conversation_with_a_missing_or_misplaced_turn_fails_its_row(project):
    project.input({"said": each} for each in SOUND + BROKEN)
    output = CHAT | {"messages": "said"}
    project.run(steps=[{"keep": "true"}], output=output, run={"max_error_rate": 1})
    assert [row["messages"] for row in project.rows("out/rows/train.jsonl")] == SOUND
    assert [row["status"] for row in project.rejected()] == ["failed"] * len(BROKEN)
    assert project.rejected()[4]["reason"].endswith("message 2 is the user's, not the assistant's")


@pytest.mark.parametrize(
    "output",
    [
        {"completion": "{{ a }}"},
        {"format": "preference", "chosen": "Yes", "rejected": "{{ a }}"},
        {"format": "preference", "completion": "{{ a }}", "score": "a | length", "by": "1"},
    ],
)
def test_an_empty_turn_from_a_template_costs_only_its_row(project, output):
    project.input({"a": text} for text in ("", "No", "Never"))
    summary = project.run(steps=[{"keep": "true"}], output=CHAT | output | {"prompt": "Well?"})
    assert summary["rows"]["failed"] == 1 and summary["rows"]["kept"]
    assert "is empty" in project.rejected()[0]["reason"]


@pytest.mark.parametrize("split", [{"explode": "[1, 2]"}, {"chunk": "response", "size": 9}])
def test_pieces_do_not_all_write_the_conversation_that_came_before_them(project, split):
    project.input(["Hi"])
    with pytest.raises(JobError, match="every piece that part makes would write the same"):
        project.run(steps=[{}, split | {"name": "part"}], output=CHAT)
    assert project.run(output=CHAT | {"completion": "{{ part }}"})["rows"]["kept"] > 1
