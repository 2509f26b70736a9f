"""Tool calls in each family's format, through whole jobs with a scripted model.

With PIPELINE_CHAT_TEMPLATES naming a folder of real templates, the round trips run on those too.
"""

import json
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.engine.dry_run import DryRun
from pipeline.feedback.errors import JobError
from pipeline.records import Constraint, Request, Sampling
from pipeline.steps.calls import calls_in
from pipeline.text.schemas.support import without_max_length
from pipeline.text.tokenizer import tokenizer_of
from tests.conftest import ROOT
from tests.engine.call_formats import FAMILIES, ScriptedEngine
from tests.engine.fake_model import rendered, scripted, step_loop
from tests.engine.oracle import drain

CONSTRAINED = [name for name, family in FAMILIES.items() if family.is_constrained]
QUESTION = {"role": "user", "content": "Fare?"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Leith", "Oban"], "type": "string"},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["port", "seats"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("fare", "book")
]


def templates():
    yield from (pytest.param(name, None, id=name) for name in FAMILIES)
    folders = [ROOT / "jobs", *filter(None, [os.environ.get("PIPELINE_CHAT_TEMPLATES")])]
    for name, family in FAMILIES.items():
        found = (
            f for at in folders for each in family.files for f in Path(at).glob(f"{each}.jinja")
        )
        yield from (pytest.param(name, file.read_text(), id=file.stem) for file in sorted(found))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: FAMILIES[name].save(tmp_path_factory.mktemp("model")))


def asking(model, choice="auto", tools=TOOLS, **options):
    options = {"sampling": Sampling(max_tokens=400), **options}
    return Request("k", model, [QUESTION], tools=tools, tool_choice=choice, **options)


def says(request, script, **options):
    return drain(
        step_loop(request.model, scripted(request, script), step=999, **options), [request]
    )[0]


def functions(answer, request):
    return [
        (c["function"]["name"], *c["function"]["arguments"].values())
        for c in calls_in(answer, request)
    ]


@pytest.mark.parametrize(("name", "template"), list(templates()))
def test_calls_and_results_go_round(project, monkeypatch, name, template):
    family, folder = FAMILIES[name], project.folder / "model"
    family.save(folder, template)
    spoiler = f"{family.tokens} </think>"

    def fare(port: str, seats: int | None = None):
        """The price of a crossing."""
        return {"pounds": 1001 * seats, "note": spoiler}

    rounds = [[("fare", "Leith", 2), ("fare", "Oban", 3)], [("fare", "Mull", 4)]]
    if family.separator is None:
        rounds = [[call] for calls in rounds for call in calls]
    lines = [*(family.calls(*calls) for calls in rounds), family.answer.format("It is dear.")]
    thinks = bool(family.reasoning) and any(
        word in (template or "think") for word in ("think", "analysis")
    )
    (folder / "script.json").write_text(json.dumps([family.reasoning * thinks + x for x in lines]))
    monkeypatch.setenv("_PIPELINE_ENGINE", "tests.engine.call_formats:ScriptedEngine")
    project.input(["Fare?"])
    keys = {"model": folder, "input": project.folder / "in.jsonl", "tools": [fare]}
    keys |= {"output": project.folder / "out/rows.jsonl", "thinking": thinks or None}
    pipeline.run(pipeline.Job(**keys, sampling={"max_tokens": 600}))

    (row,) = project.rows()
    made = [call for calls in rounds for call in calls]
    assert row["response"] == "It is dear."
    assert [(c["name"], *c["arguments"].values()) for c in row["response_calls"]] == made
    calling = [m for m in row["response_messages"] if "tool_calls" in m]
    assert [(m["content"], len(m["tool_calls"])) for m in calling] == [("", len(r)) for r in rounds]

    engine, tokenizer = ScriptedEngine.latest, ScriptedEngine.latest.tokenizer
    last = tokenizer.decode(engine.prompts[-1]).rpartition("Fare?")[2]
    places = [last.index(text) for _, port, seats in made for text in (port, str(1001 * seats))]
    assert places[::2] == sorted(places[::2]) and places[1::2] == sorted(places[1::2])
    assert last.count("Hm") == len(rounds) * thinks
    # Each result spells every control token, and none has become one.
    as_text = bytes(tokenizer.vocab[c] for c in family.tokens.split()[0])
    assert bytes(t if t < 256 else 0 for t in engine.prompts[-1]).count(as_text) == len(made)
    assert engine.usage.prompt_computed < len(engine.prompts[-1]) + 200 * len(rounds)


@pytest.mark.parametrize("name", CONSTRAINED)
def test_a_model_that_knows_nothing_makes_only_valid_calls(model_of, name):
    model = model_of(name)
    tokenizer = tokenizer_of(model)

    def logits(tokens):
        noise = np.random.default_rng(len(tokens) + sum(tokens)).normal(size=len(tokenizer.vocab))
        noise[[*tokenizer.stop_tokens]] += 99
        if name == "gemma 4":  # or it would stop in the header of its reasoning
            noise[tokenizer.vocab["<|channel>"]] -= 99
        if name == "qwen xml":  # where xgrammar allows a space that would be part of a value
            noise[tokenizer.encode(" \r\t")] -= 99
        return noise

    base = asking(model, thinking=False, sampling=Sampling(temperature=1, max_tokens=600))
    if name == "gpt-oss":  # or else the free text of a preamble would take all its tokens
        bias = ((tokenizer.vocab["<|end|>"], 99.0),)
        base.sampling = replace(base.sampling, logit_bias=bias)
    choices = ["required", "book", "fare"]
    requests = [replace(base, key=str(n), seed=n, tool_choice=c) for n, c in enumerate(choices)]
    for request, answer in zip(
        requests, drain(step_loop(model, logits, step=999), requests), strict=True
    ):
        assert calls_in(answer, request)


@pytest.mark.parametrize("name", CONSTRAINED)
def test_text_around_a_call_is_free(model_of, name):
    family, request = FAMILIES[name], asking(model_of(name))
    before = (
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant" if name == "gpt-oss" else "{}"
    )
    answer = says(
        request, before.format("One moment. ") + family.calls(("fare", "Oban", 2)), drafts=True
    )
    assert (answer.content, functions(answer, request)) == ("One moment.", [("fare", "Oban", 2)])


@pytest.mark.parametrize(("choice", "count"), [("required", 2), ("fare", 1)])
@pytest.mark.parametrize("name", ["qwen", "llama"])
def test_a_turn_that_must_call_has_no_text(model_of, name, choice, count):
    request, calls = asking(model_of(name), choice), [("fare", "Oban", 2), ("fare", "Leith", 3)]
    answer = says(request, FAMILIES[name].calls(*calls))
    assert (answer.content, functions(answer, request)) == ("", calls[:count])
    matcher = step_loop(request.model).grammars.of(request)
    for token in (tokenizer := tokenizer_of(request.model)).encode(answer.text):
        matcher.accept(token)
    assert matcher.completed and not matcher.accept(tokenizer.vocab["A"])


@pytest.mark.parametrize("name", FAMILIES)
def test_without_a_choice_calls_are_parsed_and_not_constrained(model_of, name):
    family, request = FAMILIES[name], asking(model_of(name), None)
    answer = says(request, family.calls(("book", "Mull", 77)))
    (call,) = answer.tool_calls
    assert (call["name"], json.loads(call["arguments"])) == ("book", {"port": "Mull", "seats": 77})
    assert "Mull" in answer.text
    broken = says(request, family.calls(("fare", "Oban", 2)).partition("seats")[0])
    assert broken.call_error and not broken.tool_calls and "Oban" in broken.text


@pytest.mark.parametrize("name", CONSTRAINED)
def test_with_none_the_model_neither_sees_nor_calls_tools(model_of, name):
    request = asking(model_of(name), "none", sampling=Sampling(max_tokens=150))
    assert "book" not in rendered(request) and "book" in rendered(asking(request.model))
    assert not says(request, FAMILIES[name].calls(("fare", "Oban", 2))).tool_calls


@pytest.mark.parametrize("name", ["qwen", "gemma 4", "gpt-oss"])
def test_a_call_can_follow_reasoning_that_was_cut_at_its_budget(model_of, name):
    family, request = FAMILIES[name], asking(model_of(name), "required", thinking_budget=4)
    script = family.reasoning.replace("Hm", "0123456789") + family.calls(("fare", "Oban", 2))
    answer = says(request, script)
    assert "0123".startswith(answer.reasoning) and answer.reasoning
    assert functions(answer, request) == [("fare", "Oban", 2)]


@pytest.mark.parametrize("name", ["qwen", "gpt-oss"])
def test_a_cut_call_is_invalid_and_can_be_finished(model_of, name):
    script = FAMILIES[name].reasoning + FAMILIES[name].calls(("fare", "Oban", 2))
    whole = says(request := asking(model_of(name)), script)
    short = replace(request, sampling=Sampling(max_tokens=whole.completion_tokens - 9))
    with pytest.raises(ValueError, match="cut at max_tokens"):
        calls_in(cut := says(short, script), short)
    assert says(replace(request, resume=cut), script) == whole


def test_an_argument_that_is_too_long_is_refused_and_not_cut(model_of):
    short = {"port": {"type": "string", "maxLength": 4}, "seats": {"type": "integer"}}
    tool = {"name": "fare", "parameters": {"type": "object", "properties": short}}
    request = asking(model_of("qwen"), tools=[tool])
    answer = says(request, FAMILIES["qwen"].calls(("fare", "Tobermory", 2)))
    with pytest.raises(ValueError, match=r"breaks maxLength .* 'Tobermory'"):
        calls_in(answer, request)


def test_only_the_keyword_max_length_is_taken_out_of_a_tools_schema():
    def schema(**limit):
        text = {"type": "string", **limit}
        named = {"maxLength": text, "enum": {"allOf": [text]}, "rule": {"const": {"maxLength": 4}}}
        return {"properties": named, "definitions": {"const": text}}

    assert without_max_length(schema(maxLength=4)) == schema()


def test_xml_values_take_their_types_from_a_union(model_of):
    either = {
        "port": {"type": ["string", "null"]},
        "seats": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    }
    request = asking(
        model_of("qwen xml"),
        tools=[{"name": "fare", "parameters": {"type": "object", "properties": either}}],
    )
    answer = says(request, FAMILIES["qwen xml"].calls(("fare", "7", 2)))
    assert functions(answer, request) == [("fare", "7", 2)]


def test_a_turn_does_not_end_on_the_text_beside_a_call(tmp_path):
    late = (
        "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls or '' }}{% if m.tool_calls %}"
    )
    late += "{{ messages[-1].content }}{% endif %}{{ m.content }}{% endfor %}"
    call = {"id": "1", "type": "function", "function": {"name": "fare", "arguments": {}}}
    said = [
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "6"},
    ]
    request = Request("k", FAMILIES["gemma 4"].save(tmp_path, late), [QUESTION, *said])
    assert rendered(request).endswith("6")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "leaves out tools"),
        ("{{ tools }}{{ messages[0].content }}", "leaves out tool results"),
        ("{{ tools }}{{ messages }}", "a format that no parser here reads"),
    ],
)
def test_a_template_that_cannot_take_tools_is_refused(tmp_path, template, cause):
    model = FAMILIES["qwen"].save(tmp_path, template)
    with pytest.raises(JobError, match=rf"job.yaml:3: .* cannot take tools.*{cause}"):
        DryRun(print).constraint(model, Constraint.of_tools(TOOLS, "auto", "job.yaml:3"))
    assert cause in next(DryRun(print).requests([asking(model)]))
