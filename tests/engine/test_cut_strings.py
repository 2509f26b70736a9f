"""A string that maxLength ended is reported, if the model would have gone on."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline.records import Constraint
from pipeline.text.tokenizer import tokenizer_of
from tests.engine.fake_model import say, step_loop, with_tokens
from tests.engine.oracle import ask, drain, start

SHORT = {"type": "string", "maxLength": 5}


def constraint(schema):
    return Constraint("schema", json.dumps(schema))


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def wanting(model, schema, value, drafts=False, **options):
    """The answer of a model that writes each string of `value` until it is made to close it."""
    request = ask(model, 0, "Hi", constraint=constraint(schema), **{"max_tokens": 200, **options})
    tokenizer = tokenizer_of(model)
    start = len(tokenizer.prompts([request])[0])
    parts = json.dumps(value).split('"')

    def logits(tokens):
        *closed, begun = tokenizer.decode(tokens[start:]).split('"')
        rest = (parts[min(len(closed), len(parts) - 1)] + '"')[len(begun) :] or '"'
        result = np.zeros(len(tokenizer.vocab))
        result[tokenizer.vocab['"']] = 10
        result[tokenizer.vocab[rest[0]]] = 20
        return result

    return drain(step_loop(model, logits, drafts=drafts), [request])[0]


NESTED = having(a=SHORT, b={"type": "array", "items": having(**{"c,[": SHORT})}, d=SHORT)
VALUE = {"a": "tides", "b": [{"c,[": "{[,"}, {"c,[": "harbour"}], "d": "estuary"}


@pytest.mark.parametrize("drafts", [False, True])
def test_only_the_strings_that_would_have_gone_on_are_cut(tiny_model, drafts):
    answer = wanting(tiny_model(), NESTED, VALUE, drafts)
    assert (answer.finish_reason, json.loads(answer.text)["d"]) == ("stop", "estua")
    assert answer.cut_strings == [["b", 1, "c,["], ["d"]]


def test_a_cut_string_survives_a_resume(tiny_model):
    whole = wanting(tiny_model(), NESTED, VALUE)
    for limit in range(40, whole.completion_tokens - 1, 4):
        begun = wanting(tiny_model(), NESTED, VALUE, max_tokens=limit)
        assert wanting(tiny_model(), NESTED, VALUE, options={"resume": begun}) == whole
    unwatched = {"resume": replace(begun, cut_strings=None)}
    assert wanting(tiny_model(), NESTED, VALUE, options=unwatched).cut_strings is None


@pytest.mark.parametrize(
    ("schema", "cut"),
    [
        (SHORT, [[]]),
        (SHORT | {"pattern": "^[a-z]+$"}, [[]]),
        ({"anyOf": [SHORT, {"type": "null"}]}, [[]]),
        (SHORT | {"pattern": "^[a-z]{5}$"}, []),
        (SHORT | {"maxLength": 7}, []),
        (SHORT | {"enum": ["harbo"]}, None),
    ],
)
def test_a_string_that_something_else_ended_is_not_cut(tiny_model, schema, cut):
    assert wanting(tiny_model(), schema, "harbour").cut_strings == cut


def test_a_word_that_does_not_fit_cuts_a_string_short_of_its_limit(smol):
    tokenizer = tokenizer_of(smol)
    request = ask(smol, 0, "Hi", constraint=constraint(SHORT), max_tokens=9)
    start = len(tokenizer.prompts([request])[0])
    said = tokenizer.encode('"A wonderful day"')

    def logits(tokens):
        result = np.zeros(len(tokenizer.vocab))
        result[tokenizer.vocab['"']] = 10
        result[said[min(len(tokens) - start, 2)]] = 20
        return result

    (answer,) = drain(step_loop(smol, logits), [request])
    assert (answer.text, answer.cut_strings) == ('"A"', [[]])


def test_reasoning_is_no_part_of_the_json(tmp_path):
    model = with_tokens(tmp_path, ["<think>", "</think>"])
    script = '<think>["a long thought</think>\n\n"harbour"'
    assert say(model, script, constraint=constraint(SHORT)).cut_strings == [[]]


def test_each_device_reports_the_likeliest_token(tiny_model, either_path):
    model = tiny_model()
    quote = tokenizer_of(model).vocab['"']
    request = ask(model, 0, "Hi", constraint=constraint(SHORT), logit_bias=((quote, -99),))
    (answer,) = drain(start(model), [request])
    assert answer.cut_strings == [[]]
