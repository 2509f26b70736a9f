"""An answer is whole, or it fails or is marked, whichever model wrote it."""

import pytest

from pipeline.answers.whole import examined
from pipeline.records import Answer, Constraint, Model, Request

LOCAL = Model("m")
SERVED = Model("m", url="http://localhost:1/v1")
CHAT = {"path": "out/rows", "format": "chat"}
LOOP = "And then the tide came in again. " * 60
CHANNELS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4"


def request(model, prompt="2+2?", **keys):
    return Request("", model, [{"role": "user", "content": prompt}], **keys)


@pytest.mark.parametrize("model", [LOCAL, SERVED])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>Hm.</think>\n\n4", "4"),
        ("Hm.\n</think>\n\n4", "4"),
        ("[THINK]Hm.[/THINK]4", "4"),
        ("<|channel>thought\nHm.<channel|>4", "4"),
        ("<think>Hm.</think><answer>4</answer>", "4"),
        (CHANNELS, "4"),
        ("<think>Hm.", ""),
        ("Hm.</think>", ""),
    ],
)
def test_reasoning_is_split_off_in_any_format(model, text, answer):
    found = examined(Answer("", text), request(model))
    assert (found.reasoning, found.text, found.answered) == ("Hm.", answer, bool(answer))


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("It ends with </think>.", request(SERVED, "What is </think> for?")),
        ('{"tag": "a </think> b"}', request(SERVED, constraint=Constraint("schema", "{}"))),
        ("<think>Hm.</think>4", request(LOCAL, "Answer as <think>...</think> and a number.")),
        ("It writes `</think>` and then answers.", request(SERVED)),
        ("A turn ends with <|im_end|> in ChatML.", request(SERVED)),
        ("Here are my reasoning steps: add them.", request(SERVED)),
    ],
)
def test_a_marker_that_is_quoted_or_asked_for_is_text(text, asked):
    assert examined(Answer("", text), asked) == Answer("", text)


@pytest.mark.parametrize(
    ("model", "tokens", "looped"),
    [(LOCAL, 201, True), (LOCAL, 200, False), (SERVED, 500, True), (SERVED, 0, True)],
)
def test_only_an_answer_of_over_200_tokens_can_loop(model, tokens, looped):
    for answer in Answer("", LOOP), Answer("", "4", reasoning=LOOP):
        answer.completion_tokens = tokens
        assert (examined(answer, request(model)).finish_reason == "repetition") == looped


@pytest.mark.parametrize(
    ("text", "kept", "stray"),
    [
        ("Hi<|im_end|>\n<|im_start|>user\nMore", "Hi", None),
        ("Hi\n<|im_start|>user\nMore", "Hi\n<|im_start|>user\nMore", "<|im_start|>"),
        ("<think>a</think><think>b</think>Hi", "<think>b</think>Hi", "</think>"),
    ],
)
def test_a_templates_token_that_a_server_left_in_ends_or_spoils_the_answer(text, kept, stray):
    found = examined(Answer("", text), request(SERVED))
    assert (found.text, found.stray_token) == (kept, stray)


def test_tool_calls_can_loop():
    call = {"id": "a", "name": "tide", "arguments": '{"port": "Leith"}'}
    assert examined(Answer("", tool_calls=[call] * 80), request(SERVED)).is_truncated
    assert not examined(Answer("", tool_calls=[call] * 2), request(SERVED)).is_truncated


@pytest.mark.parametrize("said", ["", " \n"])
@pytest.mark.parametrize(("temperature", "requests"), [(0, 1), (1, 3)])
def test_an_empty_answer_fails_its_row(project, said, temperature, requests):
    project.input([f"[[say {said}]]"])
    assert project.generated(sampling={"temperature": temperature}) == requests
    assert not project.rows() and "empty" in project.rejected()[0]["reason"]


def test_a_constraint_may_allow_an_empty_answer(project):
    project.input(["[[say ]]"])
    assert project.run(regex="x*")["rows"]["kept"] == 1


def test_a_loop_is_tried_again_with_light_sampling_if_the_job_sets_no_temperature(
    project, submitted
):
    project.input(["[[loop greedy]]", "Fine"])
    project.run()
    mended, fine = (meta["response"] for meta in project.column("_meta"))
    (retry,) = submitted[1]
    assert 0 < mended["retry_temperature"] == retry.sampling.temperature < 1
    assert retry.sampling.presence_penalty > 0
    assert mended["finish_reason"] == "stop" and "retry_temperature" not in fine
    assert project.generated(output=CHAT) == 0 and len(project.rows("out/rows/train.jsonl")) == 2


@pytest.mark.parametrize(
    ("keys", "requests"),
    [
        ({}, 3),
        ({"retries": 0}, 1),
        ({"sampling": {"temperature": 0}}, 1),
        ({"sampling": {"temperature": 1}}, 3),
    ],
)
def test_an_answer_that_only_loops_is_marked_or_refused(project, keys, requests):
    project.input(["[[loop]]"])
    summary = project.run(**keys)
    assert (summary["requests"]["generated"], summary["truncated"]) == (requests, 1)
    assert project.column("_meta")[0]["response"]["finish_reason"] == "repetition"
    project.run(output={"path": "out/rows.jsonl", "format": "openai-batch"})
    assert project.rows()[0]["response"]["body"]["choices"][0]["finish_reason"] == "length"
    assert project.run(output=CHAT)["rows"]["failed"] == 1
    assert "response looped" in project.rejected()[0]["reason"]


def test_setting_the_temperature_to_its_default_is_an_edit(project):
    project.input(["[[loop greedy]]"])
    assert project.run()["truncated"] == 0
    assert project.run(sampling={"temperature": 0})["truncated"] == 1


def test_repetition_that_is_meant_is_kept_without_generating_it_again(project):
    project.input(["[[loop]]"])
    project.run(output=CHAT)
    summary = project.run(sampling={"stop_repetition": False})
    assert (summary["rows"]["kept"], summary["requests"]["generated"]) == (1, 0)


@pytest.mark.parametrize(("keys", "limit"), [({}, 2048), ({"thinking": True}, 8192)])
def test_the_default_limit_keeps_stopped_answers_and_continues_those_cut_at_512(
    project, keys, limit
):
    project.input(["Short", "[[long]]"])
    project.run(sampling={"max_tokens": 512}, **keys)
    assert project.generated(sampling=None) == 1
    assert project.requests()[-1]["resumed"] == 512
    assert project.column("_meta")[1]["response"]["completion_tokens"] == limit
    assert project.generated(sampling={"max_tokens": limit}) == 0
    assert project.generated(sampling={"max_tokens": 512}) == 0
