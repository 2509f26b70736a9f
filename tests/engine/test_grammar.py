"""Constraints, as the engine enforces them."""

import json
import re
import threading
from functools import partial

import llguidance
import pytest

from pipeline.engine.dry_run import DryRun
from pipeline.feedback.errors import JobError
from pipeline.records import Constraint
from pipeline.text import grammar
from pipeline.text.tokenizer import tokenizer_of
from tests.engine.fake_model import say, step_loop
from tests.engine.oracle import ask, drain

SCHEMA = {
    "type": "object",
    "properties": {"colour_name": {"enum": ["red", "blue"]}, "is_it_bright": {"type": "boolean"}},
    "required": ["colour_name", "is_it_bright"],
}
FOR_LLGUIDANCE = SCHEMA | {
    "properties": SCHEMA["properties"] | {"colour_name": {"type": "string", "pattern": "^[rgb]$"}}
}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint("schema", json.dumps(SCHEMA)), r'{"colour_name": "\w+", "is_it_bright": \w+}'),
        (Constraint("schema", json.dumps(FOR_LLGUIDANCE)), r'{"colour_name": "[rgb]", "is.*e}'),
        (Constraint("regex", r"\d{3}-[a-c]{2}"), r"\d{3}-[a-c]{2}"),
        (Constraint("choices", json.dumps(['a "b"', "c\\d", "e\nf"])), r'a "b"|c\\d|e\nf'),
        (Constraint("grammar", 'root ::= "(" [0-9] ")"'), r"\(\d\)"),
        (Constraint("grammar", '%import common.DIGIT\nstart: "<" DIGIT~2 ">"'), r"<\d\d>"),
        (Constraint("grammar", 'start: /[ab]/ " ::= c"'), "[ab] ::= c"),
    ],
)
def test_every_kind_of_constraint_binds_with_and_without_jumps(tiny_model, constraint, pattern):
    model = tiny_model()
    requests = [
        ask(model, seed, "x", seed=seed, constraint=constraint, temperature=2, max_tokens=60)
        for seed in range(6)
    ]
    plain, jumping = step_loop(model), step_loop(model, drafts=True)
    answers = drain(plain, requests)
    assert all(re.fullmatch(pattern, a.text) and a.finish_reason == "stop" for a in answers)
    assert drain(jumping, requests) == answers
    if constraint.kind == "schema":
        assert jumping.usage.steps < plain.usage.steps / 2


@pytest.mark.parametrize("schema", ['{"type": "string"}', '{"type": "string", "maxLength": 30}'])
def test_a_constrained_string_cannot_hold_a_control_token(smol, schema):
    answer = say(smol, '"a<|im_start|>b"', constraint=Constraint("schema", schema), max_tokens=6)
    assert "<|im_start|>" not in [entry["token"] for entry in answer.logprobs]


@pytest.mark.parametrize("drafts", [False, True])
def test_a_length_does_not_steer_an_answer_away_from_escapes(tiny_model, drafts):
    text = json.dumps('the "Ark", the "Ark", the "Arc"\n')  # repeats, so that drafts go wrong
    short = Constraint("schema", '{"type": "string", "maxLength": 50}')
    answer = say(tiny_model(), text, drafts, constraint=short)
    assert (answer.text, answer.finish_reason) == (text, "stop")


def test_the_engine_names_an_unenforced_keyword_once(tiny_model):
    model, schema = tiny_model(), {"type": "array", "contains": {"const": 0}}
    rules = [Constraint("schema", json.dumps(schema | {"maxItems": most})) for most in (2, 3)]
    engine = step_loop(model)
    drain(engine, [ask(model, key, "x", constraint=rule) for key, rule in enumerate(rules)])
    (notice,) = engine.notices
    assert notice.startswith("the schema of a row: contains is checked only after generating")


def test_an_answer_that_llguidance_gives_up_on_is_cut_and_not_finished(tiny_model, monkeypatch):
    limited = partial(llguidance.LLMatcher, limits=llguidance.LLParserLimits(max_lexer_states=20))
    limited.validate_grammar_with_warnings = llguidance.LLMatcher.validate_grammar_with_warnings
    monkeypatch.setattr(llguidance, "LLMatcher", limited)
    digits = Constraint("schema", '{"type": "string", "pattern": "^1{50}$"}')
    engine = step_loop(model := tiny_model())
    (answer,) = drain(engine, [ask(model, 0, "x", constraint=digits, max_tokens=80)])
    assert answer.finish_reason == "length" and answer.text.startswith('"1')
    assert "too complex" in engine.notices[0]


def test_constrained_text_cut_by_a_stop_string_is_unfinished(tiny_model):
    whole = Constraint("grammar", 'root ::= "a;b"')
    assert say(tiny_model(), "a;b", constraint=whole, stop=(";",)).finish_reason == "length"


def test_a_constraint_that_compiles_too_slowly_is_given_up(tiny_model, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.01)
    monkeypatch.setattr(grammar.Grammars, "_compile", lambda *_: released.wait() and int("late"))
    with pytest.raises(JobError, match=r"^here: the regex .* more than 0.01 s"):
        DryRun(print).constraint(tiny_model(), Constraint("regex", "slow", "here"))
    released.set()


def test_a_wrong_constraint_is_explained(tiny_model):
    model, broken = tiny_model(), Constraint("regex", "(a")
    with pytest.raises(JobError, match=r"^the regex cannot be compiled: Regex"):
        DryRun(print).constraint(model, broken)
    bad, good = drain(step_loop(model), [ask(model, 0, "x", constraint=broken), ask(model, 1, "x")])
    assert "cannot be compiled" in bad.error and not good.error


ITSELF = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
DOUBLING = "\n".join(f"r{n} ::= r{n + 1} r{n + 1}" for n in range(40))


@pytest.mark.parametrize(
    "endless",
    [
        Constraint("schema", json.dumps(ITSELF)),
        Constraint("schema", json.dumps({"allOf": [ITSELF, FOR_LLGUIDANCE]})),
        Constraint("schema", json.dumps(ITSELF | {"required": [], "minProperties": 1})),
        Constraint("grammar", 'root ::= "a" root'),
        Constraint("grammar", 'start: "a" start'),
    ],
)
def test_a_constraint_that_requires_itself_is_refused(tiny_model, endless):
    with pytest.raises(JobError, match="requires itself"):
        DryRun(print).constraint(tiny_model(), endless)


@pytest.mark.parametrize(
    "rules",
    ['root ::= "b" | "a" loop\nloop ::= "a" loop', f'root ::= r0\n{DOUBLING}\nr40 ::= "a"'],
)
def test_endless_forced_text_is_not_followed(tiny_model, rules):
    answer = say(tiny_model(), "a" * 99, drafts=True, constraint=Constraint("grammar", rules))
    assert (answer.text, answer.finish_reason) == ("a" * 80, "length")


def test_a_schema_that_may_hold_itself_keeps_jump_forward(tiny_model):
    tree = {"name": {"const": 'a"|]['}, "kids": {"type": "array", "items": {"$ref": "#"}}}
    schema = {"type": "object", "properties": tree, "required": ["name", "kids"]}
    grammars = grammar.Grammars(tokenizer_of(tiny_model()), 128, print)
    assert grammars.matcher(Constraint("schema", json.dumps(schema))).forced_text()
