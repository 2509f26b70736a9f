"""An attempt whose beginning settles a filter is final, with `run.optimize` and without it.

The interpreter does not cover this rule. Here each first attempt is spoiled after a beginning that
fails the filter, and each second attempt would pass it. So the row is kept only if it is retried.
"""

import pytest

from tests.reference import model, runs
from tests.reference.jobs import FUNCTIONS, SCHEMA, Case
from tests.reference.model import UNIQUE, Reply

ROWS = [{"id": "r0", "x": 1}]
ASKING = {"prompt": f"First {{{{ _meta.sample }}}} {UNIQUE}", "sampling": {"temperature": 1}}
TEXT = {"name": "a"} | ASKING
OBJECT = TEXT | {"schema": SCHEMA}
SAMPLES = TEXT | {"sampling": {"temperature": 1, "n": 2}}
SECOND = {"name": "b", "prompt": "Second {{ a }}"}
SHORT = {"keep": "a | length < 8"}
PIECES = {"name": "piece", "explode": "[1, 2]"}
COLLECT = {"name": "all", "collect": "1"}
PYTHON = {"name": "twice", "python": f"{FUNCTIONS}:double"}
GOLD = {"name": "one", "set": "1", "gold": "x"}

FINAL = {
    "a length": [TEXT, SHORT],
    "a count of words": [TEXT, {"keep": "a | wordcount <= 2"}],
    "a count of tokens": [TEXT, {"keep": "_meta.a.completion_tokens < 4"}],
    "a bound from the input": [TEXT, {"keep": "a | length < 8 * x"}],
    "a forbidden text": [TEXT, {"keep": '"Cedar" not in a'}],
    "a forbidden text in any case": [TEXT, {"keep": '"cedar" not in a | lower'}],
    "one clause of several": [TEXT, {"keep": 'x > 0 and a | length < 8 and "elm" in a'}],
    "a first field": [OBJECT, {"keep": "a.score == x"}],
    "after another answer": [TEXT, SECOND, SHORT],
    "after a later split has closed": [TEXT, PIECES, {"vote": "piece"}, SHORT],
    "before a vote": [SAMPLES, SHORT, {"vote": "1"}],
    "before the user's code": [TEXT, SHORT, PYTHON],
    "within a round": [{"while": "true", "rounds": 1, "steps": [TEXT, SHORT]}],
}
RETRIED = {
    "a lower bound": [TEXT, {"keep": "a | length > 1"}],
    "one side of an or": [TEXT, {"keep": "a | length < 8 or x > 1"}],
    "a last field": [OBJECT, {"keep": "a.tags == []"}],
    "a bound from a later column": [TEXT, SECOND, {"keep": "a | length < 4 + b | length"}],
    "tools": [TEXT | {"tools": [f"{FUNCTIONS}:halve"]}, SHORT],
    "a gold on the step": [TEXT | {"gold": "x"}, SHORT],
    "a gold between": [TEXT, GOLD, SHORT],
    "a gold later": [TEXT, SHORT, GOLD],
    "the user's code between": [TEXT, PYTHON, SHORT],
    "a dedup between": [TEXT, {"dedup": "{{ a }}"}, SHORT],
    "a cap between": [TEXT, {"cap": 1, "by": "a"}, SHORT],
    "a group of the input between": [TEXT, {"best": "1", "by": "x"}, SHORT],
    "a group of its samples between": [SAMPLES, {"best": "1"}, SHORT],
    "a filter after the loop": [{"while": "true", "rounds": 1, "steps": [TEXT]}, SHORT],
    "a vote over the input later": [TEXT, SHORT, {"vote": "1", "by": "x"}],
    "a collect over the input later": [TEXT, SHORT, COLLECT | {"by": "x"}],
    "samples that are collected": [SAMPLES, SHORT, COLLECT, {"keep": "all"}],
    "a filter among pieces that are collected": [TEXT, PIECES, SHORT, COLLECT, {"keep": "all"}],
}


@pytest.fixture(autouse=True)
def first_attempts_are_spoiled(monkeypatch):
    def reply(prompt, draw, constraint, *limits):
        if "First" not in prompt or draw:
            return Reply('{"score": 1, "tags": []}' if constraint else "elm")
        if constraint:
            return Reply('{"score": 10, "tags": "no list"}')
        return Reply("Cedar ash ash ash ash", finish_reason="repetition")

    monkeypatch.setattr(model, "reply", reply)


def run(steps, optimize):
    with runs.scratch() as folder:
        return runs.run(Case(steps, ROWS), folder, optimize=optimize)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", FINAL)
def test_an_attempt_that_settles_a_filter_is_final(name, optimize):
    ran = run(FINAL[name], optimize)
    assert not ran["kept"]
    assert {(each["status"], each["step"]) for each in ran["rejected"]} == {("filtered", "keep")}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", RETRIED)
def test_any_other_attempt_is_tried_again(name, optimize):
    (row,) = run(RETRIED[name], optimize)["kept"]
    assert row.get("a", "elm") in ("elm", {"score": 1, "tags": []})
