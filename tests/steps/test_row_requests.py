"""Rows that bring their own conversation, tools or parameters."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

QUESTION = {"role": "user", "content": "When is high water?"}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": properties}}


def calling(**arguments):
    calls = [{"function": {"name": name, "arguments": given}} for name, given in arguments.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls}


TOOLS = [tool("tide", port={"type": "string"}), tool("fare", seats={"type": "integer"})]


@pytest.mark.parametrize("keys", [{}, {"messages": "messages"}])
def test_parquet_adds_no_nulls_to_tools_or_arguments(project, submitted, keys):
    called = calling(tide={"port": "Leith"}, fare={"seats": 2})
    row = {"messages": [QUESTION, called, {"role": "tool", "content": "6"}], "tools": TOOLS}
    pq.write_table(pa.Table.from_pylist([row]), project.folder / "in.parquet")
    project.run(input="in.parquet", **keys)
    assert (submitted[0][0].messages, submitted[0][0].tools) == (row["messages"], TOOLS)


def test_a_null_argument_in_json_is_meant(project, submitted):
    messages = [QUESTION, calling(tide={"port": None}), {"role": "tool", "content": "6"}]
    project.input([{"messages": messages}])
    project.run()
    assert submitted[0][0].messages == messages


@pytest.mark.parametrize(
    ("keys", "column", "shown"),
    [
        ({"prompt": "{{ task }}"}, TOOLS, [TOOLS]),
        ({"prompt": "{{ task }}", "tool_choice": "none"}, TOOLS, [None]),
        ({"prompt": "Write a task for {{ tools | tojson }}"}, TOOLS, [None]),
        ({"prompt": "{{ task }}"}, ["hammer"], [None]),
        (
            {"steps": [{"prompt": "{{ task }}"}, {"name": "ok", "prompt": "?", "choices": ["y"]}]},
            TOOLS,
            [TOOLS, None],
        ),
    ],
)
def test_a_jobs_own_prompt_keeps_the_rows_tools(project, submitted, keys, column, shown):
    project.input([{"task": "t", "tools": column}])
    project.run(**keys)
    assert [block[0].tools for block in submitted] == shown


def test_a_final_call_is_written_anew(project, submitted):
    project.input([{"messages": [QUESTION, calling(tide={})]}])
    project.run()
    assert submitted[0][0].messages == [QUESTION]


def answered(text):
    return [QUESTION, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("last", ["At six.", "6", "", "六時"])
@pytest.mark.parametrize("keys", [{}, {"messages": "messages"}])
def test_a_rows_last_answer_is_written_anew(project, submitted, last, keys):
    project.input([{"messages": answered(last)}, {"conversations": answered(last), "messages": ""}])
    project.run(**keys)
    assert [request.messages for request in submitted[0]] == [[QUESTION]]


@pytest.mark.parametrize(
    ("row", "keys", "is_continued"),
    [
        ({"messages": answered("At")}, {"regenerate": False}, True),
        ({"a": 1}, {"messages": answered("At")}, True),
        ({"a": 1}, {"messages": answered("At"), "regenerate": True}, False),
        (
            {
                "custom_id": "a",
                "body": {"messages": answered("At"), "continue_final_message": True},
            },
            {},
            True,
        ),
    ],
)
def test_a_last_answer_is_continued_where_that_is_asked_for(
    project, submitted, row, keys, is_continued
):
    project.input([row])
    project.run(**keys)
    assert submitted[0][0].prefilled == is_continued


def test_a_batch_request_is_sampled_as_openai_would_unless_the_job_says(project, submitted):
    project.input([{"custom_id": "a", "body": {"messages": [QUESTION], "n": 3}}])
    assert project.run()["rows"]["kept"] == 3
    project.run(sampling={"temperature": 0.5})
    assert [{r.sampling.temperature for r in block} for block in submitted] == [{1}, {0.5}]


def test_tools_that_a_step_made_are_shown_as_the_inputs_are(project, submitted):
    tool = {"name": "depth", "parameters": {"type": "object"}}
    project.input([{"functions": [tool]}])
    project.run(steps=[{"name": "tools", "set": "functions"}, {"prompt": "How deep?"}])
    assert submitted[0][0].tools == [tool]


def test_a_cut_question_is_counted_and_shown(project):
    project.input([{"topic": "tides"}])
    user = {"prompt": "{{ topic }}", "sampling": {"max_tokens": 2}}
    project.job(turns={"count": 1, "user": user})
    assert "a simulated user's message was cut" in project.cli("preview").stdout
    assert project.run()["truncated"] == 1
    usage = project.rows()[0]["_meta"]["response"]
    assert (usage["finish_reason"], usage["user_finish_reason"]) == ("stop", "length")


def test_a_batch_rows_other_fields_reach_the_engine_or_are_named(project, submitted):
    def request(name, **body):
        return {"custom_id": name, "body": {"messages": [QUESTION], **body}}

    rows = [request("a", guided_choice=["ebb"]), request("b", reasoning_effort="low")]
    project.input([*rows, request("c", min_tokens=9), request("d", min_tokens=8)])
    project.job()
    assert project.cli("run").stderr.count("min_tokens is ignored") == 1
    assert project.column("response")[0] == "ebb"
    assert [request.reasoning_effort for request in submitted[0]] == [None, "low", None, None]


def test_prefilled_reasoning_is_left_out_of_the_conversation(project):
    project.input([{"messages": [QUESTION, {"role": "assistant", "content": "<think>[[say 6]]"}]}])
    project.run(thinking=True, output={"path": "out", "format": "chat"})
    (row,) = project.rows("out/train.jsonl")
    assert row["messages"] == [QUESTION, {"role": "assistant", "content": "6"}]
