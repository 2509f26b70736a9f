"""Steps that call tools, with the fake engine."""

import json
import threading
from dataclasses import replace
from functools import partial

import pytest
from datasets import Dataset
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import pipeline
from pipeline.commands import bench
from pipeline.feedback.errors import JobError
from tests import fakes

HARBOUR = '''
import datetime, enum, os, pathlib, time
from pydantic import BaseModel

LOG, BOOKED = pathlib.Path(__file__).with_name("calls.log"), []

class Deck(enum.Enum):
    UPPER = "upper"

class Party(BaseModel):
    adults: int

def fare(seats: int):
    """The price."""
    with LOG.open("a") as log:
        log.write(f"{seats}\\n")
    if seats == 13:
        raise ValueError("Too many.")
    if seats == 14:
        os._exit(3)
    if seats == 15:
        time.sleep(60)
    return {"pounds": 5 * seats}

async def book(day: datetime.date, party: Party, deck: Deck | None = None) -> str:
    """Book a crossing.

    Args:
        day: When to sail.
    """
    BOOKED.append(day)
    return f"{day:%A}, {party.adults} adults"

def bookings():
    return BOOKED

def opaque(lock: os.DirEntry): ...
'''
SEATS = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
HOLD = {"type": "function", "function": {"name": "hold", "parameters": SEATS}}


def call(name="fare", **arguments):
    return f"[[call {name} {json.dumps(arguments)}]]"


@pytest.fixture
def harbour(project):
    project.write("harbour.py", HARBOUR)
    return project


def ran(project):
    log = project.folder / "calls.log"
    return [int(line) for line in log.read_text().split()] if log.exists() else []


def fare(seats: int):
    """The price."""
    return {"pounds": 5 * seats}


def run_here(project, rows, **keys):
    """With a tool in this process, which is quicker to start."""
    project.input(rows)
    paths = {key: project.folder / project.keys[key] for key in ("model", "input", "output")}
    return pipeline.run(pipeline.Job(**paths | ({} if "steps" in keys else {"tools": fare}) | keys))


def test_results_go_back_to_the_model_and_into_the_columns(harbour, submitted):
    booking = call("book", day="2031-05-02", party={"adults": 2}, deck=None)
    harbour.input([call(seats=2) + call(seats=13) + booking + call("bookings"), "Hello"])
    harbour.run(tools=["harbour:fare", "harbour:book", "harbour:bookings"])
    used, plain = harbour.rows()
    results = [{"pounds": 10}, "Too many.", "Friday, 2 adults", ["2031-05-02"]]
    assert [each["result"] for each in used["response_calls"]] == results
    assert used["response_calls"][0] == {
        "name": "fare",
        "arguments": {"seats": 2},
        "result": results[0],
    }
    _, calling, *returned, last = used["response_messages"]
    assert [m["content"] for m in returned] == ['{"pounds": 10}', *results[1:3], '["2031-05-02"]']
    ids = [each["id"] for each in calling["tool_calls"]]
    assert [m["tool_call_id"] for m in returned] == ids and len(set(ids)) == 4
    assert last == {"role": "assistant", "content": used["response"]}
    assert (used["_meta"]["response"]["tool_errors"], plain["response_calls"]) == (1, [])
    assert submitted[-1][0].messages == used["response_messages"][:-1]
    assert submitted[0][0].continues and submitted[-1][0].priority > submitted[0][0].priority

    book = submitted[0][0].tools[1]["function"]
    assert (book["description"], book["parameters"]["required"]) == (
        "Book a crossing.",
        ["day", "party"],
    )
    day, party, deck = book["parameters"]["properties"].values()
    assert day == {"type": "string", "format": "date", "description": "When to sail."}
    assert party["properties"] == {"adults": {"type": "integer"}}
    assert deck == {"enum": ["upper"], "type": "string", "nullable": True}


def test_what_a_partial_binds_is_hidden_from_the_model(project, submitted):
    def stock(item: str, lock: "threading.Event"):
        """What is left."""
        return f"{item} {lock.is_set()}"

    run_here(project, [call("stock", item="rope")], tools=partial(stock, lock=threading.Event()))
    function = submitted[0][0].tools[0]["function"]
    assert (function["description"], [*function["parameters"]["properties"]]) == (
        "What is left.",
        ["item"],
    )
    assert project.rows()[0]["response_calls"][0]["result"] == "rope False"


def test_a_result_is_stored_until_the_code_changes(harbour):
    harbour.input([call(seats=2), call(seats=2) + " please"])
    harbour.job(tools="harbour:fare")
    assert "calls fare" in harbour.cli("preview", "--rows", "1").stdout
    assert harbour.generated(name="renamed") == 2 and ran(harbour) == [2, 2]
    harbour.write("harbour.py", HARBOUR.replace("5 * seats", "6 * seats"))
    harbour.cli("export")
    assert ran(harbour) == [2, 2]
    assert harbour.generated() == 2 and ran(harbour) == [2] * 4
    assert harbour.rows()[0]["renamed_calls"][0]["result"] == {"pounds": 12}


def test_a_tool_that_hangs_or_crashes_fails_only_its_row(harbour):
    harbour.input([call(seats=seats) for seats in (14, 15, 1)])
    harbour.run(tools="harbour:fare", timeout="1s", concurrency=2)
    crashed, hung = (each["reason"] for each in harbour.rejected())
    assert "exit code 3" in crashed and "timeout of 1" in hung and len(harbour.rows()) == 1


def test_other_rows_go_on_while_a_tool_runs(project, submitted):
    def wait(seats: int):
        return released.wait(30)

    def release(row):
        released.set()

    released = threading.Event()
    steps = [{"tools": wait}, {"name": "done", "python": release}]
    run_here(project, [call("wait", seats=1), "Hello"], steps=steps)
    assert project.rows()[0]["response_calls"][0]["result"] is True


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize(
    ("prompt", "keys", "reason"),
    [
        ("[[garble]]", {}, "a tool call does not parse"),
        ("[[call fare {seats}]]", {}, "its call to fare: not valid JSON"),
        ("[[call fare [2] ]]", {}, "its call to fare: breaks type"),
        (call("sail"), {}, "it calls 'sail', which is not one of its tools"),
        (call(seats=1) + call(seats="two"), {}, "its call to fare: breaks type at $.seats"),
        (
            "[[say No.]]",
            {"tool_choice": "required"},
            "calls no tool, though tool_choice is required",
        ),
        (call(seats=1), {"tool_choice": "hold"}, "calls fare, though tool_choice is hold"),
        (call(seats=1), {"tool_choice": "none"}, "though tool_choice is none"),
    ],
)
def test_an_invalid_call_is_retried_and_then_fails(
    project, monkeypatch, is_served, prompt, keys, reason
):
    def served(*arguments, local=fakes.answer):
        answer = local(*arguments)
        return replace(
            answer, text="" if answer.tool_calls else answer.text, content=None, call_error=None
        )

    if is_served:
        monkeypatch.setattr(fakes, "answer", served)
    tools = [{"name": "fare", "parameters": SEATS}, HOLD]
    project.input([prompt])
    project.job(tools=tools, sampling={"temperature": 1}, **keys)
    project.cli("run")
    (lost,) = project.rejected()
    assert reason in lost["reason"] and lost["answer"] and len(project.requests()) == 3


def test_a_retry_can_mend_a_call(project):
    rows = [f"{n} [[garble]] [[flaky]] {call(seats=1)}" for n in range(8)]
    summary = run_here(project, rows, sampling={"temperature": 1}, retries=20)
    assert summary["rows"]["kept"] == 8 and len(project.requests()) > 16


def test_tool_choice_binds_the_first_turn_and_rounds_are_limited(project, submitted):
    run_here(project, ["Hello", call(seats=1) + "[[again]]"], tool_choice="fare", tool_rounds=2)
    choices = [
        r.tool_choice for block in submitted for r in block if "again" in r.messages[0]["content"]
    ]
    assert choices == ["fare", "auto", "auto"]
    assert "still calling tools after 2 rounds" in project.rejected()[0]["reason"]
    assert len(project.rows()[0]["response_calls"]) == 1


@pytest.mark.parametrize(
    "tools", [[HOLD], HOLD["function"], "tools.json", "tools.yaml", "tools.jsonl", "offered"]
)
def test_a_call_to_a_definition_ends_the_conversation(project, tools):
    for suffix in "json", "yaml", "jsonl":
        project.write(f"tools.{suffix}", json.dumps(HOLD if suffix == "jsonl" else [HOLD]))
    project.input([{"offered": json.dumps([HOLD]), "turns": [call("hold", seats=2), "Thanks"]}])
    project.run(tools=tools, output={"path": "out/chat", "format": "chat"})
    (line,) = project.rows("out/chat/train.jsonl")
    assert line["tools"] == [HOLD] and len(line["messages"]) == 2
    assert line["messages"][1]["tool_calls"][0]["function"] == {
        "name": "hold",
        "arguments": {"seats": 2},
    }


def test_a_row_can_define_tools_but_never_name_code(harbour):
    harbour.input(
        [{"prompt": call(seats=1), "own": own} for own in (["harbour:fare"], None, [HOLD, HOLD])]
    )
    harbour.run(tools="own")
    first, second = (each["reason"] for each in harbour.rejected())
    assert "expected a definition" in first and "two tools are named hold" in second
    assert harbour.column("response_calls") == [[]] and not ran(harbour)


def test_a_simulated_user_sees_no_calls_and_reasoning_goes_back_with_them(project, submitted):
    user = {
        "messages": [
            {"role": "system", "content": "{{ history }}"},
            {"role": "user", "content": "?"},
        ]
    }
    step = {"tools": fare, "tool_choice": "required", "tool_rounds": 1, "thinking": True}
    run_here(project, [{"topic": "fares"}], steps=[step | {"turns": {"count": 2, "user": user}}])
    (row,) = project.rows()
    roles = [each["role"] for each in row["response_messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert len(row["response"]) == len(row["response_reasoning"]) == 2
    *_, asked, answered = (block[0] for block in submitted)
    question = row["response_messages"][0]["content"]
    assert asked.messages[0]["content"] == f"user: {question}\n\nassistant: {row['response'][0]}"
    assert answered.messages[1]["reasoning_content"] and asked.tools is None
    assert "reasoning_content" not in row["response_messages"][1]


def test_rounds_count_for_each_message_and_every_turn_is_exported(project):
    output = {
        "path": project.folder / "out/chat",
        "format": "chat",
        "each_turn": True,
        "reasoning": True,
    }
    run_here(
        project,
        [{"turns": [call(seats=1), call(seats=2)]}],
        tool_rounds=1,
        thinking=True,
        output=output,
    )
    lines = project.rows("out/chat/train.jsonl")
    assert ["tool_calls" in line["messages"][-1] for line in lines] == [True, False, True, False]
    assert all(
        "thinking of" in json.dumps(line["messages"][-1]) and line["tools"] for line in lines
    )


def test_a_constraint_binds_the_answer_after_the_calls(project):
    run_here(project, [call(seats=1), "[[say dear]]"], choices=["cheap", "dear"])
    used, direct = project.rows()
    assert used["response"] in ("cheap", "dear") and len(used["response_calls"]) == 1
    assert direct["response"] == "dear" and len(project.requests()) == 4


def test_samples_and_loop_rounds_each_make_their_own_calls(project):
    made = []

    def count(seats: int):
        made.append(seats)
        return len(made)

    again = {"while": "true", "rounds": 2, "name": "tries", "steps": [{"tools": count}]}
    first = {"tools": count, "sampling": {"n": 2, "temperature": 1}}
    run_here(project, [call("count", seats=1)], steps=[first, again])
    assert len(made) == 6
    assert all(row["tries"][1]["response_calls"] == row["response_calls"] for row in project.rows())


def test_calls_to_different_tools_keep_their_own_arguments_in_parquet(project):
    rows = [call(seats=1), call("hold", seats=2, party="Ann"), "Hello"]
    run_here(project, rows, tools=[fare, HOLD], output=project.folder / "out/rows.parquet")

    read = Dataset.from_parquet(
        str(project.folder / "out/rows.parquet"), cache_dir=str(project.folder)
    )
    assert [[c["arguments"] for c in calls] for calls in read["response_calls"]] == [
        [{"seats": 1}],
        [{"seats": 2, "party": "Ann"}],
        [],
    ]


def test_without_the_key_calls_are_not_enforced_but_are_checked_and_retried(project, submitted):
    prompts = [call("hold", seats=2), "[[garble]]", call("hold", seats="two"), call("hodl")]
    project.input([{"prompt": each, "tools": [HOLD]} for each in prompts])
    summary = project.run(sampling={"temperature": 1})
    assert {r.tool_choice for block in submitted for r in block} == {None}
    assert summary["rows"]["failed"] == 3 and summary["requests"]["generated"] == 1 + 3 * 3
    (row,) = project.rows()
    assert row["response"].startswith("<tool_call>") and row["response_calls"]
    assert project.generated(output={"path": "out/rows", "format": "chat"}) == 0
    (line,) = project.rows("out/rows/train.jsonl")
    assert line["messages"][-1]["content"] == "" and line["messages"][-1]["tool_calls"]


def test_without_the_key_a_column_of_calls_is_the_rows_own(project):
    project.input([{"prompt": call("hold", seats=2), "tools": [HOLD], "tool_calls": "mine"}])
    project.run(name="tool")
    assert project.column("tool_calls") == ["mine"]


@pytest.mark.parametrize("keys", [{}, {"tools": "body.tools"}])
def test_batch_results_have_calls_in_each_endpoints_shape(project, keys):
    asked = call("hold", seats=2)
    chat = {"messages": [{"role": "user", "content": asked}], "tools": [HOLD]}
    response = {
        "input": asked,
        "tools": [{"type": "function", "strict": False, **HOLD["function"]}],
    }
    rows = [
        {"url": "/v1/chat/completions", "body": chat},
        {"url": "/v1/responses", "body": response},
    ]
    project.input([row | {"custom_id": str(n)} for n, row in enumerate(rows)])
    project.run(output={"path": "out/rows.jsonl", "format": "openai-batch"}, **keys)
    first, second = (line["response"]["body"] for line in project.rows())
    (choice,) = ChatCompletion.model_validate(first).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    (item,) = Response.model_validate(second).output
    assert item.arguments == choice.message.tool_calls[0].function.arguments == '{"seats": 2}'


def test_a_batch_rows_tool_choice_is_honoured(project, submitted):
    choice = {"type": "function", "function": {"name": "hold"}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [HOLD], "tool_choice": choice}
    project.input([{"custom_id": "a", "body": body}])
    for keys in {}, {"tools": "body.tools"}:
        project.run(**keys)
        assert [each["name"] for each in project.column("response_calls")[0]] == ["hold"]
    assert {block[0].tool_choice for block in submitted} == {"hold"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": [HOLD, "harbour:fair"]}, r"job.yaml:\d+: tools.1: harbour has no fair"),
        ({"tools": "harbour:LOG"}, "harbour:LOG is not a function"),
        ({"tools": "harbour:opaque"}, "harbour:opaque cannot be described.*DirEntry"),
        ({"tools": "missing.json"}, r"job.yaml:\d+: tools.*missing.json"),
        ({"tools": [{"name": "a", "parameters": {"port": "text"}}]}, "parameters of a: not a JSON"),
        ({"tools": [HOLD, HOLD]}, "two tools are named hold"),
        ({"tools": "offered"}, "offered is undefined"),
        ({"tools": [HOLD], "tool_choice": "holt"}, r"job.yaml:\d+: tool_choice: .*mean hold"),
        ({"tools": [HOLD], "timeout": "1s"}, "go with your own code"),
        ({"tools": [HOLD], "choices": ["a"], "probabilities": True}, "call no tools"),
        ({"tool_rounds": 2}, "tool_rounds needs tools"),
        ({"turns": {"count": 1, "user": {"prompt": "?", "tools": [HOLD]}}}, "simulated user"),
    ],
)
def test_a_mistake_is_refused_before_any_row(harbour, keys, message):
    harbour.input(["Hello"])
    with pytest.raises(JobError, match=message):
        harbour.run(**keys)


def test_a_pair_of_calls_is_not_written_as_two_empty_texts(project):
    project.input(["Pick one."])
    parameters = {"properties": {"word": {"type": "string"}}}
    project.run(
        tools={"name": "pick", "parameters": parameters},
        tool_choice="required",
        sampling={"n": 2, "temperature": 1},
        output={"path": "pairs", "format": "preference", "score": "_meta.sample"}
        | {"conversational": False},
    )
    reasons = [each["reason"] for each in project.rows("pairs.run/rejected.jsonl")]
    assert "its pair ends in a tool call, which conversational: false cannot hold" in reasons


def test_a_transcript_that_no_row_could_have_is_refused(project):
    project.input([{"q": "Hi"}])
    output = {"path": "chat", "format": "chat", "messages": "response_messages"}
    with pytest.raises(JobError, match="response_messages is undefined"):
        project.run(prompt="{{ q }}", output=output)


def test_bench_runs_the_tools_and_times_the_answer_after_them(harbour, monkeypatch):
    monkeypatch.setattr(bench, "_in_own_process", bench._measure)
    monkeypatch.setattr(bench, "_engine", lambda name, settings, size: fakes.FakeEngine(settings))
    monkeypatch.setattr(fakes.FakeEngine, "setups", lambda engine: [], raising=False)
    harbour.input([call(seats=2)])
    harbour.job(tools=["harbour:fare"])
    results = json.loads(harbour.cli("bench", "--speculation", "--json").stdout)["results"]
    assert [(result["rows"], result["texts"]) for result in results] == [(1, 2)] * 2
    assert ran(harbour) == [2, 2]


AS_TEXT = [
    json.dumps(HOLD),
    HOLD | {"function": json.dumps(HOLD["function"])},
    *(
        HOLD | {"function": {"name": "hold", "parameters": parameters}}
        for parameters in (
            json.dumps(SEATS),
            json.dumps(json.dumps(SEATS)),
            SEATS | {"properties": json.dumps(SEATS["properties"])},
        )
    ),
]
UNENFORCED = [{}, {"prompt": "{{ prompt }}"}]


@pytest.mark.parametrize("keys", [*UNENFORCED, {"tools": "tools"}])
def test_any_part_of_a_tool_may_be_json_text(project, submitted, keys):
    broken = HOLD | {"function": {"name": "hold", "parameters": "{'seats': int}"}}
    asked = [(call("hold", seats=n), tool) for n, tool in enumerate(AS_TEXT)]
    asked += [(call("hold", seats="two"), AS_TEXT[2]), ("Hello", broken)]
    project.input({"prompt": prompt, "tools": [tool]} for prompt, tool in asked)
    assert project.run(**keys)["rows"]["kept"] == len(AS_TEXT)
    assert all(request.tools == [HOLD] for block in submitted for request in block)
    invalid, unreadable = (each["reason"] for each in project.rejected())
    assert "its call to hold" in invalid
    assert unreadable.endswith("`parameters` of hold is not JSON: {'seats': int}")


@pytest.mark.parametrize("key", ["parameters", "input_schema"])
def test_a_jobs_own_tool_may_have_its_schema_as_text(project, submitted, key):
    project.input([call("hold", seats=2)])
    project.run(tools=[{"name": "hold", key: json.dumps(SEATS)}])
    assert submitted[0][0].tools == [HOLD]
    with pytest.raises(JobError, match=f"`{key}` of hold is not JSON: seats"):
        project.run(tools=[{"name": "hold", key: "seats"}])


def test_any_part_of_an_earlier_call_may_be_json_text(project, submitted):
    bare = {"name": "hold", "arguments": {"seats": 2}}
    given = [
        json.dumps([{"function": bare}]),
        [json.dumps({"function": bare})],
        [{"function": json.dumps(bare)}],
        [bare | {"arguments": '{"seats": 2}'}],
        [{"function": bare | {"arguments": ""}}],
        [{"function": bare | {"arguments": '{"seats": '}}],
        "hold(2)",
    ]
    calling = ({"role": "assistant", "tool_calls": calls} for calls in given)
    project.input(
        {"messages": [{"role": "user", "content": str(n)}, each, {"role": "tool", "content": "ok"}]}
        for n, each in enumerate(calling)
    )
    project.run()
    sent = [request.messages[1]["tool_calls"] for block in submitted for request in block]
    empty = {"function": bare | {"arguments": {}}}
    assert sent == [*[[{"function": bare}]] * 3, [bare], [empty]]
    assert [each["reason"] for each in project.rejected()] == [
        '`arguments` of hold is not JSON: {"seats": ',
        "`tool_calls` of message 2 is not JSON: hold(2)",
    ]
