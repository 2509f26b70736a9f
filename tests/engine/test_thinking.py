"""Reasoning is told from the answer, in each family's markers."""

import re
from dataclasses import replace

import pytest

from pipeline.answers.whole import fault
from pipeline.engine.dry_run import DryRun
from pipeline.records import Constraint
from tests.engine import tiny
from tests.engine.fake_model import rendered, say, scripted, step_loop, with_tokens
from tests.engine.oracle import ask, drain

THINK = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
GEMMA = ["<|channel>", "<channel|>"]
SCRIPTS = {
    "command": "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    "apertus": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "muse": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}",
    "gemma": "<|channel>thought\n{}<channel|>{}",
    "granite": "<think>{}</think><response>{}</response>",
}


def tokens_of(script):
    return sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|</?mm:think>", script)))


@pytest.fixture(params=["model opens", "template opens", "spelled out", "channels", *SCRIPTS])
def thinker(request, tmp_path):
    """`say` for a model that reasons "Hmm, why 7?" and answers "Final 42"."""
    extra, template = ["<think>", "</think>"], tiny.TEMPLATE
    script = "<think>\nHmm, why 7?\n</think>\n\nFinal 42"
    if request.param == "template opens":
        template, script = template + "<think>", script[7:]
    elif request.param == "spelled out":
        extra, template = [], template + "{# <think> #}"
    elif request.param == "channels":
        extra = HARMONY
        script = "<|channel|>analysis<|message|>Hmm, why 7?<|end|><|start|>assistant"
        script += "<|channel|>final<|message|>Final 42"
    elif request.param in SCRIPTS:
        script = SCRIPTS[request.param].format("Hmm, why 7?", "Final 42")
        extra = tokens_of(script)
        template += "{# <think></think><response></response> #}" * (request.param == "granite")
    model = with_tokens(tmp_path, extra, template)

    def run(budget=None, resume=None, **request):
        options = {"thinking": True, "thinking_budget": budget, "resume": resume}
        return say(model, script, options=options, **request)

    return run


@pytest.mark.parametrize("drafts", [False, True])
def test_reasoning_is_kept_apart_and_only_the_answer_is_bound(thinker, drafts):
    for options in {}, {"constraint": Constraint("regex", r"Final \d\d")}, {"stop": ("why", "\n")}:
        answer = thinker(drafts=drafts, **options)
        assert (answer.reasoning, answer.text, answer.answered) == ("Hmm, why 7?", "Final 42", True)
    assert thinker(constraint=Constraint("choices", '["yes"]')).text == "yes"


def test_at_its_budget_the_reasoning_closes_and_the_answer_comes(thinker):
    answer = thinker(budget=4)
    assert answer.reasoning in ("Hmm", "Hmm,", "H")
    assert answer.text == "Final 42"


def test_a_row_cut_while_reasoning_has_no_answer(thinker):
    answer = thinker(max_tokens=10)
    assert (answer.answered, answer.text, answer.finish_reason) == (False, "", "length")


def test_thinking_is_not_forced_on_a_model_that_has_none(tiny_model):
    answer = say(
        tiny_model(), "yes", constraint=Constraint("regex", "yes"), options={"thinking": True}
    )
    assert (answer.text, answer.reasoning) == ("yes", None)


def test_thinking_false_reaches_the_template_and_overrules_the_model(tmp_path):
    template = "{{ enable_thinking is defined and enable_thinking|string }}" + tiny.TEMPLATE
    model = with_tokens(tmp_path, ["<think>", "</think>"], template)
    assert rendered(ask(model, 0, "", options={"thinking": True}))[0] == "T"
    answer = say(model, "<think>Hmm</think>\n\nFinal", options={"thinking": False})
    assert (answer.reasoning, answer.text) == ("", "Final")
    assert say(model, "Direct").reasoning is None


def test_text_written_for_the_model_can_use_up_max_tokens(tmp_path):
    model = with_tokens(tmp_path, ["<think>", "</think>"], tiny.TEMPLATE + "<think>")
    requests = [ask(model, i, "Hi", options={"thinking_budget": 0}, max_tokens=3) for i in range(2)]
    answers = drain(step_loop(model), requests)
    assert [(a.finish_reason, a.completion_tokens) for a in answers] == [("length", 3)] * 2


@pytest.mark.parametrize(("budget", "stride"), [(None, 1), (4, 3)])
def test_a_cut_answer_goes_on_to_the_same_text_from_any_token(thinker, budget, stride):
    keys = {"budget": budget, "constraint": Constraint("regex", "Final [0-9]+"), "logprobs": 2}
    whole = thinker(**keys)
    for limit in range(1, whole.completion_tokens - 1, stride):
        assert thinker(resume=thinker(max_tokens=limit, **keys), **keys) == whole


CALL = '{"name": "tide", "arguments": {"n": 1}}'
COHERE = tokens_of(SCRIPTS["command"])


@pytest.mark.parametrize(
    ("extra", "script", "reasoning", "text"),
    [
        (COHERE, "<|START_RESPONSE|>5<|END_RESPONSE|>", None, "5"),
        (COHERE, "5<|END_RESPONSE|>", None, "5"),
        (GEMMA, "Hm<channel|>5", "Hm", "5"),
        (["<mm:think>", "</mm:think>"], "</mm:think>5", "", "5"),
        (THINK, "<think><|im_start|>Hm</think>5", "Hm", "5"),
        (THINK, "Use <think> and </think> tags", None, "Use <think> and </think> tags"),
        ([], "<response>5</response>", None, "<response>5</response>"),
        (HARMONY, ' to=functions.tide<|channel|>commentary json<|message|>{"n": 1}', "", CALL),
        (
            [*HARMONY, "<|call|>"],
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.tide<|message|>{"n": 1}<|call|>more',
            "Hm",
            CALL,
        ),
    ],
)
def test_no_marker_reaches_the_answer_and_no_answer_is_lost(
    tmp_path, extra, script, reasoning, text
):
    answer = say(with_tokens(tmp_path, extra), script, max_tokens=200)
    assert (answer.reasoning, answer.text, answer.answered) == (reasoning, text, True)


def test_an_open_ended_constraint_can_end_at_the_answers_tag(tmp_path):
    script, digits = SCRIPTS["command"].format("Hm", "42"), Constraint("regex", "[0-9]+")
    assert say(with_tokens(tmp_path, COHERE), script, constraint=digits).text == "42"


def test_a_marker_that_the_row_spells_is_only_quoted(tmp_path):
    request = ask(with_tokens(tmp_path, THINK), 0, "Say </think>", max_tokens=40)
    engine = step_loop(request.model, scripted(request, "So: </think> it is"))
    (answer,) = drain(engine, [request])
    assert (answer.text, answer.stray_token) == ("So: </think> it is", None)


@pytest.mark.parametrize(
    ("script", "stray"),
    [
        ("<think>a</think>b</think>c", "</think>"),
        ("Yes.<|im_start|>user", "<|im_start|>"),
        ("<think><|im_start|>a</think>b", None),
        ("At <|box|>3,4", None),
    ],
)
def test_a_marker_or_a_templates_token_in_an_answer_is_a_fault(tmp_path, script, stray):
    model = with_tokens(tmp_path, [*THINK, "<|box|>"])
    answer = say(model, script)
    assert answer.stray_token == stray
    assert bool(fault(answer, ask(model, 0, "Hi"))) == bool(stray)


def test_a_channel_is_closed_only_after_its_label(tmp_path):
    model = with_tokens(tmp_path, GEMMA)
    answer = say(model, "<|channel>thought\nHm<channel|>5", options={"thinking": False})
    assert (answer.reasoning, answer.text) == ("", "5")


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_prefilled_reasoning_goes_on(tmp_path, opening):
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content.split('<think>')[0] }}")
    request = ask(with_tokens(tmp_path, THINK, template + opening), 0, "Hi", max_tokens=40)
    request.messages.append({"role": "assistant", "content": "<think>Hm."})
    assert rendered(request).endswith("assistant\n<think>Hm.")
    (answer,) = drain(step_loop(request.model, scripted(request, " So.</think>5")), [request])
    assert (answer.reasoning, answer.text) == ("Hm. So.", "5")


SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("ending", "options", "max_tokens", "warned"),
    [
        ("<think>", {}, 512, True),
        (SWITCH, {}, 512, True),
        (SWITCH, {}, 4000, False),
        (SWITCH, {}, None, False),
        (SWITCH, {"thinking": False}, 512, False),
        (SWITCH, {"thinking": True, "thinking_budget": 100}, 512, False),
        ("", {}, 512, False),
    ],
)
def test_few_tokens_for_a_model_that_reasons_are_named(
    tmp_path, ending, options, max_tokens, warned
):
    model, notices = with_tokens(tmp_path, THINK, tiny.TEMPLATE + ending), []
    request = replace(ask(model, 0, "Hi", max_tokens=max_tokens), **options)
    list(DryRun(notices.append).requests([request]))
    assert ["Raise sampling.max_tokens" in notice for notice in notices] == [True] * warned
