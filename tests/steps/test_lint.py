import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.job import load_job
from pipeline.records import Model
from pipeline.steps import Context, Plan
from pipeline.steps.lint import lint
from pipeline.templates import Expression, Template
from pipeline.templates.inference import infer
from pipeline.templates.schemas import Schema
from tests.conftest import ROOT
from tests.fakes import inspect

TEXT = {"type": "string"}
REVIEW = {
    "type": "object",
    "required": ["score"],
    "properties": {
        "score": {"type": "integer"},
        "ok": {"type": "boolean"},
        "verdict": {"enum": ["pass", "fail"]},
        "note": TEXT,
        "items": {"type": "array", "items": {"$ref": "#/$defs/pair"}},
        "best": {"anyOf": [{"$ref": "#/$defs/pair"}, {"type": "null"}]},
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
        "extra": {"properties": {"a": TEXT}, "additionalProperties": True},
        "either": {"oneOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]},
        "loose": {"anyOf": [{"properties": {"a": TEXT}}, {}]},
    },
    "$defs": {"pair": {"properties": {"question": TEXT, "next": {"$ref": "#/$defs/pair"}}}},
}
COLUMNS = {"review": Schema.of(REVIEW), "safe": Schema.of(TEXT | {"enum": ["no", "yes"]})}


def mistakes(source, columns=COLUMNS):
    if "{{" in source or "{%" in source:
        return infer(Template(source, ""), columns)[1]
    return infer(Expression(source, ""), columns, "condition")[1]


@pytest.mark.parametrize(
    ("source", "mistake"),
    [
        ("review.scroe >= 4", "review has no field scroe; did you mean score?"),
        ("row.Review['Score']", "row.Review has no field Score; did you mean score?"),
        ("review.get('nte')", "did you mean note?"),
        ("'nte' in review", "did you mean note?"),
        ("{{ review.best.next.answer }}", "review.best.next has no field answer; it has question"),
        ("{{ review.items[0].qestion }}", "review.items[0] has no field qestion"),
        ("{% for p in review.items[1:] %}{{ p.qestion }}{% endfor %}", "p has no field qestion"),
        ("{% set p = review.items | first %}{{ p.qestion }}", "p has no field qestion"),
        ("review.items | map(attribute='qestion') | list", "an item of review.items has no field"),
        ("review.items | selectattr('next.qestion') | list", "next has no field qestion"),
        ("review.items.question", "review.items is a list, so it has no field question"),
        ("review.either.c", "it has a, b"),
        ("review == 5", "review is an object; did you mean review.score?"),
        ("1 < 2 < review", "did you mean review.score?"),
        ("review > least", "did you mean review.score?"),
        ("review in [4, 5]", "did you mean review.score?"),
        ("review is ge 4", "did you mean review.score?"),
        ("review | int > 3", "did you mean review.score?"),
        ("{{ review / 2 }}", "did you mean review.score?"),
        ("review", "review is an object; did you mean review.ok?"),
        ("review.items > 2", "did you mean review.items | length?"),
        ("safe", 'safe is text, so "no" is true too; compare it with "yes"'),
        ("review.ok and not safe", 'safe is text, so "no" is true too'),
        ("{% if review.verdict %}a{% endif %}", '"fail" is true too; compare it with "pass"'),
        ("safe == true", "neither true nor false"),
        ("safe == 1", "make it a number with | int"),
    ],
)
def test_a_mistake_is_named_once(source, mistake):
    [found] = mistakes(source)
    assert mistake in found


@pytest.mark.parametrize(
    "source",
    [
        "review.score >= 4 and review.ok and review.note and safe == 'yes'",
        "review.counts.any > 1 and review.extra.other and review.either.b and review.loose.z",
        "review.best and review.items and review.items | length > 2 and review != other",
        "safe | int > 3 and safe.startswith('y') and safe in ['yes'] and unknown.field",
        "{{ safe or 'none' }} {{ safe * 2 }} {{ '%(score)s' % review }} {{ review[key] }}",
        "{% for key, value in review.best.items() %}{{ value.x }}{% endfor %}",
        "{% for review in others %}{{ review.stars }}{% endfor %}{{ review.score }}",
        "{% set review = other %}{{ review.stars }}",
        "{% set p = review %}{% if a %}{% set p = other %}{% endif %}{{ p.stars }}",
        "{% macro show(review) %}{{ review.stars }}{% endmacro %}",
    ],
)
def test_what_can_be_meant_passes(source):
    assert mistakes(source) == []


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from(["field", "list", "null", "ref", "all"]), max_size=6))
def test_a_field_is_followed_through_any_nesting(layers):
    schema, path, definitions = {"properties": {"leaf": TEXT}}, "", {}
    for number, layer in enumerate(layers):
        definitions[f"d{number}"] = schema
        schema, step = {
            "field": ({"properties": {"a": schema}}, ".a"),
            "list": ({"type": "array", "items": schema}, "[0]"),
            "null": ({"anyOf": [schema, {"type": "null"}]}, ""),
            "ref": ({"$ref": f"#/$defs/d{number}"}, ""),
            "all": ({"allOf": [schema]}, ""),
        }[layer]
        path = step + path
    columns = {"x": Schema.of(json.loads(json.dumps(schema | {"$defs": definitions})))}
    assert mistakes(f"x{path}.leaf", columns) == []
    assert mistakes(f"x{path}.lef", columns) == [f"x{path} has no field lef; did you mean leaf?"]


def test_a_run_warns_of_every_step_and_the_output_and_goes_on(project):
    project.input([{"prompt": "Rate it.", "labels": ["a", "b"]}])
    schema = {"properties": {"score": {"type": "integer"}, "pairs": REVIEW["properties"]["items"]}}
    steps = [
        {"name": "safe", "choices": ["yes", "no"]},
        {"name": "label", "choices": "labels"},
        {"name": "free"},
        {"keep": "safe and label and (free or free.own_field)"},
        {"keep": "false"},
        {"name": "review", "schema": schema | {"$defs": REVIEW["$defs"]}},
        {"name": "copy", "set": "review"},
        {"best": "copy"},
        {"name": "pair", "explode": "copy.pairs"},
        {"name": "chat", "turns": {"count": 2, "user": {"prompt": "{{ pair.qestion }}"}}},
    ]
    output = {"path": "out/set", "format": "chat", "prompt": "{{ review.scor }}"}
    project.job(steps=steps, output=output | {"completion": "{{ chat.text }}"})
    result = project.cli("run")
    told = " ".join(result.stderr.split())
    for warning in (
        'steps.3.keep: safe is text, so "no" is true too',
        "steps.3.keep: label is text, so every answer is true",
        "steps.7.best: copy is an object; did you mean copy.score?",
        "steps.9.turns.user.prompt: pair has no field qestion",
        "output.prompt: review has no field scor",
        "output.completion: chat is a list",
    ):
        assert told.count(warning) == 1
    assert "no field own_field" not in told
    assert len(project.requests()) == 3


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_the_jobs_that_ship_raise_no_warning(file):
    told = []
    context = Context(load_job(file), lambda spec: Model(spec.name), inspect, None, {}, told.append)
    lint(Plan(context).steps, [])
    assert told == []
