"""An answer stops at the token that settles a filter, and never where the filter would pass it."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import pipeline
from pipeline import store
from pipeline.answers import whole
from pipeline.executor.stored_answers import StoredAnswers
from pipeline.records import Answer, Constraint
from pipeline.templates import Condition
from pipeline.templates.clauses import clauses_of
from pipeline.templates.stop_conditions import AnyOf
from pipeline.templates.stop_rules import stop_rules
from pipeline.text.completion import Completion
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import tiny
from tests.engine.fake_model import say, with_tokens
from tests.engine.oracle import ask

ROW = {"limit": "7", "banned": ["sorry", "AI"], "kind": "b", "is_brief": "no"}
SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "number"}, "kind": {"type": "string"}, "why": {}},
    "required": ["score", "kind", "why"],
}
VERDICT = {
    "type": "object",
    "properties": {"is_good": {"const": False}, "why": {"type": "string", "minLength": 99}},
    "required": ["is_good", "why"],
}


def row(**columns):
    return SimpleNamespace(identity=0, lookup=(ROW | columns).__getitem__)


def doom_of(keep, schema=None, **columns):
    clauses = clauses_of(Condition(keep, "keep"))
    rules = [rule for clause in clauses for rule in stop_rules(clause, "a", schema)]
    conditions = tuple(each for rule in rules for each in rule.conditions(row(**columns)))
    return AnyOf(conditions) if conditions else None


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return with_tokens(tmp_path_factory.mktemp("plain"), [])


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("keep", "written"),
    [
        ("a | length < 6", "I am  "),
        ("a | length <= 6", "I am  S"),
        ("limit >= a | length", "I am  So"),
        ("a | length < (2 if is_brief else 6)", "I am  "),
        ("a | length < 5 + [is_brief, 1] | select | list | length", "I am  "),
        ("('I' if is_brief else 'AI') not in a", "I am  Sorry, an AI"),
        ("2 < a | trim | length < 6", "I am  S"),
        ("not a | length > 3", "I am"),
        ("a | wordcount < 3", "I am  S"),
        ("a.split() | length == 3", "I am  Sorry, a"),
        ("a.splitlines() | count < 2", "I am  Sorry, an AI\nc"),
        ("_meta.a.completion_tokens < 3", "I a"),
        ("'\\n' not in a", "I am  Sorry, an AI\n"),
        ("'sorry' not in a | lower", "I am  Sorry"),
        ("not ('AI' in a or 'can' in a)", "I am  Sorry, an AI"),
        ("banned | select('in', a) | list | length == 0", "I am  Sorry, an AI"),
        ("not banned | select('in', a.lower()) | list", "I am  Sorry"),
        ("not a.startswith(('We', 'I am'))", "I am"),
    ],
)
def test_no_token_is_written_past_the_one_that_settles_it(plain, keep, written, drafts):
    script = "I am  Sorry, an AI\ncannot say so, say so, say so."
    answer = say(plain, script, drafts, options={"doom": doom_of(keep)})
    assert (answer.finish_reason, answer.text) == ("abandoned", written)
    assert answer.completion_tokens == len(written)
    continued = say(plain, script, options={"resume": replace(answer, finish_reason="unfinished")})
    assert continued == say(plain, script)


@pytest.mark.parametrize(
    "keep",
    [
        "a | length > 6",
        "a | length != 6",
        "'x' in a",
        "a not in banned",
        "a | length < 6 or kind == 'b'",
        "a | length < a | wordcount * 9",
        "a | replace('x', '') | length < 6",
        "a.strip('x') | length < 6",
        "a.split(',') | length < 2",
        "not a.endswith('x')",
        "not a.startswith('x', 3)",
        "not banned | reject('in', a) | list",
    ],
)
def test_a_clause_that_later_text_could_mend_stops_nothing(keep):
    assert doom_of(keep) is None


@pytest.mark.parametrize(
    ("keep", "schema"),
    [
        ("not words | select('in', a) | list", None),
        ("a.kind in words", SCHEMA),
        ("a.kind in table.words", SCHEMA),
    ],
)
def test_a_long_list_is_not_sent_with_every_request(keep, schema):
    for size, is_sent in (100, True), (101, False):
        words = [f"word {number}" for number in range(size)]
        assert bool(doom_of(keep, schema, words=words, table={"words": words})) is is_sent


@pytest.mark.parametrize(
    ("keep", "ending"),
    [
        ("a.score > 20", '"score": 12.5,'),
        ("a['kind'] == kind", '"kind": "a, \\"b\\""'),
        ("a.score > 20 or a.kind == 'b'", '"kind": "a, \\"b\\""'),
        ("a.score > 12", None),
        ("a.why == 'short'", None),
        ("a | length < 2", None),
    ],
)
def test_an_object_stops_after_the_field_that_fails(plain, keep, ending):
    script = json.dumps({"score": 12.5, "kind": 'a, "b"', "why": "a long story"})
    constraint = Constraint("schema", json.dumps(SCHEMA))
    answer = say(plain, script, constraint=constraint, options={"doom": doom_of(keep, SCHEMA)})
    assert answer.finish_reason == ("abandoned" if ending else "stop")
    assert answer.text.endswith(ending or "}")


@pytest.mark.parametrize(
    ("ending", "script", "written"),
    [
        ("<think>", "I am sorry.</think>\n\nYes, sorry to say.", "Yes, sorry"),
        ("<think></think>", "I am sorry to say.", "I am sorry"),
        ("", "I am sorry.</think>Yes.", None),  # it may be reasoning that was never opened
    ],
)
def test_reasoning_is_no_part_of_the_answer(tmp_path, ending, script, written):
    model = with_tokens(tmp_path, ["<think>", "</think>"], tiny.TEMPLATE + ending)
    answer = say(model, script, options={"doom": doom_of("'sorry' not in a")})
    assert answer.text == (written or "Yes.")


def written(request, tokens):
    tokenizer = tokenizer_of(request.model)
    completion = Completion(request, tokenizer.prompts([request])[0], tokenizer, None)
    for token in [*tokens, min(tokenizer.stop_tokens)]:
        if not completion.finish_reason:
            completion.append(token)
    return completion.answer()


def test_an_answer_is_abandoned_only_if_the_whole_one_is_dropped_too(smol, tmp_path):
    """On a real vocabulary, and on one that reasons between tags."""
    tags = ["<think>", "</think>", "<answer>", "</answer>"]
    models = [smol, with_tokens(tmp_path, tags, tiny.TEMPLATE + "<think>{# </think><answer> #}")]
    pieces = [*tags, "<|eot_id|>", "END", "E", "<", " ", "\n", "né", "海", "ΑΣ", "a b", "Sorry"]
    keeps = ["a | length < 9", "a | trim | length < 5", "a | wordcount < 3", "'E' not in a"]
    keeps += ["'<' not in a", "'ς' not in a | lower", "'\\n' not in a", "'海' not in a"]
    compiled = {keep: (doom_of(keep), Condition(keep, "keep")) for keep in keeps}
    rng = random.Random(0)
    abandoned = 0
    for _ in range(3000):
        model = rng.choice(models)
        request = ask(model, 0, "Hi", max_tokens=40, logprobs=None, stop=("END",))
        script = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        if model is not smol:
            script = "Hm</think>" + script
        tokens = tokenizer_of(model).encode(script)
        keep = rng.choice(keeps)
        doom, test = compiled[keep]
        stopped = written(replace(request, doom=doom), tokens)
        unstopped = written(request, tokens)
        if stopped.finish_reason != "abandoned":
            assert stopped == unstopped
            continue
        abandoned += 1
        assert doom.is_met(stopped.text, 0), (script, keep)
        answer = whole.examined(unstopped, request)
        if not doom.is_met(answer.beginning or "", 0):
            assert doom.is_met(answer.text, 0), (script, keep)
            assert not test.evaluate(row(a=answer.text))
    assert abandoned > 500


@pytest.mark.parametrize(
    ("step", "keep", "where"),
    [
        ({}, "response | length < 5", "response | length >= 5"),
        ({}, "_meta.response.completion_tokens < 5", "_meta.response.completion_tokens >= 5"),
        ({"schema": VERDICT}, "response.is_good", "not response.is_good"),
    ],
)
def test_where_sees_an_abandoned_answer(tiny_model, project, monkeypatch, step, keep, where):
    monkeypatch.delenv("_PIPELINE_ENGINE")
    project.input([f"Row {n}" for n in range(4)])
    sampling = {"temperature": 1, "max_tokens": 60, "logit_bias": {127: -100}}
    project.job(model=tiny_model().name, sampling=sampling, run={"speculate": False})
    assert project.run(steps=[step, {"keep": keep}])["funnel"][0]["spared"] == 4
    summary = pipeline.run(project.file, redo="response", redo_where=where)
    assert summary["requests"]["generated"] == 4


def test_a_looser_filter_continues_each_answer_to_the_same_text(tiny_model, project, monkeypatch):
    monkeypatch.delenv("_PIPELINE_ENGINE")
    project.input([f"Row {n}" for n in range(12)])
    sampling = {"temperature": 1, "max_tokens": 30, "logprobs": True}
    project.job(model=tiny_model().name, sampling=sampling, run={"speculate": False})

    def run(limit, on=project, **keys):
        summary = on.run(steps=[{}, {"keep": f"response | length < {limit}"}], **keys)
        return summary["tokens"]["completion"]

    first = run(5)
    assert first <= 12 * 6 and all(len(each["answer"]) == 5 for each in project.rejected())
    assert run(4) == 0
    second = run(10)
    third = run(1000)
    other = project.apart("whole")
    assert run(1000, other, run={"optimize": False}) == first + second + third
    assert third > second > 0
    texts = [
        [row["response"] for row in rows] for rows in (project.rows(), other.rows("whole.jsonl"))
    ]
    assert texts[0] == texts[1]
    assert run(5) == 0


@pytest.mark.parametrize(("stored", "found"), [("stop", "stop"), ("repetition", "abandoned")])
def test_an_abandoned_answer_replaces_only_one_that_would_be_continued(plain, stored, found):
    request = ask(plain, 0, "Hi", stop_repetition=False, max_tokens=99)
    request = replace(request, text_key="ab" * 16, key="cd" * 16, doom=doom_of("a | length < 2"))
    with store.scratch() as checkpoint:
        answers = StoredAnswers(checkpoint.answers)
        for text, ending in ("long", stored), ("lo", "abandoned"):
            tokens = [1] * len(text)
            answers.save(
                [(request, Answer(request.key, text, ending, 1, len(text), tokens=tokens))]
            )
        assert answers.find(request).finish_reason == found
