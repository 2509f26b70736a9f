import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import store
from pipeline.feedback.errors import JobError
from pipeline.job import load_job
from pipeline.records import Model
from pipeline.steps.base import Context
from pipeline.steps.lint import lint
from pipeline.steps.plan import Plan
from pipeline.templates import Condition, Template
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
COLUMNS = {
    "review": Schema.of(REVIEW),
    "safe": Schema.of(TEXT | {"enum": ["no", "yes"]}),
    "sure": Schema.of({"enum": ["yes", "no", "unsure"]}),
    "stars": Schema.of({"enum": ["0", "1", "2"]}),
    "harm": Schema.of({"enum": ["minor", "major", None]}),
}


def found(source, columns=COLUMNS):
    kind = Template if "{{" in source or "{%" in source else Condition
    return infer(kind(source, ""), columns)[1]


def mistakes(source, columns=COLUMNS):
    return [mistake.text for mistake in found(source, columns)]


@pytest.mark.parametrize(
    ("source", "mistake"),
    [
        ("review.scroe >= 4", "review has no field scroe; did you mean score?"),
        ("row.Review['Score']", "row.Review has no field Score; did you mean score?"),
        ("{{ review.best.next.answer }}", "review.best.next has no field answer; it has question"),
        ("{{ review.items[0].qestion }}", "review.items[0] has no field qestion"),
        ("{% for p in review.items[1:] %}{{ p.qestion }}{% endfor %}", "p has no field qestion"),
        ("{% set p = review.items | first %}{{ p.qestion }}", "p has no field qestion"),
        ("review.items | map(attribute='qestion') | list", "an item of review.items has no field"),
        ("review.items | selectattr('next.qestion') | list", "next has no field qestion"),
        ("review.items.question", "review.items is a list, so it has no field question"),
        ("review.either.c", "it has a, b"),
    ],
)
def test_a_field_that_rows_would_fail_for_is_warned_of_once(source, mistake):
    [only] = found(source)
    assert mistake in only.text and not only.is_refused


@pytest.mark.parametrize(
    ("source", "mistake"),
    [
        ("review.get('nte')", "did you mean note?"),
        ("'nte' in review", "did you mean note?"),
        ("{{ review.nte | default('') }}", "did you mean note?"),
        ("review.nte is defined", "did you mean note?"),
        ("review.items | map(attribute='qestion', default='') | list", "did you mean question?"),
        ("review == 5", "review is an object; did you mean review.score?"),
        ("1 < 2 < review", "did you mean review.score?"),
        ("review > least", "did you mean review.score?"),
        ("review in [4, 5]", "did you mean review.score?"),
        ("review is ge 4", "did you mean review.score?"),
        ("review | int > 3", "did you mean review.score?"),
        ("{{ review / 2 }}", "did you mean review.score?"),
        ("review", "review is an object; did you mean review.ok?"),
        ("safe and review", "review is an object; did you mean review.ok?"),
        ("review.items > 2", "did you mean review.items | length?"),
        ("{% if safe %}a{% endif %}", 'safe is text, so "no" is true too; compare it with "yes"'),
        ("{{ 'a' if stars else 'b' }}", '"0" is true too; compare it with "1"'),
        ("review.ok and not sure", 'sure is text, so "unsure" is true too; compare it with "yes"'),
        ("review.verdict", '"fail" is true too; compare it with "pass"'),
        ("{% if review.verdict %}a{% endif %}", '"fail" is true too; compare it with "pass"'),
        ("review.verdict == true", "never true or false"),
        ("safe == 1", "never a number"),
        ("{{ {'a': 7, 'b': 3} | random }}", "use | weighted"),
    ],
)
def test_what_would_give_wrong_rows_is_refused_once(source, mistake):
    [only] = found(source)
    assert mistake in only.text and only.is_refused


@pytest.mark.parametrize(
    "source",
    [
        "review.score >= 4 and review.ok and review.note and safe == 'yes'",
        "review.counts.any > 1 and review.extra.other and review.either.b and review.loose.z",
        "review.best and review.items and review.items | length > 2 and review != other",
        "safe | int > 3 and safe.startswith('y') and safe in ['yes'] and unknown.field",
        "review.ok and not safe and safe == true and stars and stars > 1 and harm",
        "{% if harm %}{{ harm }}{% endif %} {{ {'a': 7, 'b': 3} | list | random }}",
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
        {"best": "copy.score"},
        {"name": "pair", "explode": "copy.pairs"},
        {"name": "chat", "turns": {"count": 2, "user": {"prompt": "{{ pair.qestion }}"}}},
    ]
    output = {"path": "out/set", "format": "chat", "prompt": "{{ review.scor }}"}
    project.job(
        steps=steps, output=output | {"completion": "{{ chat.text }}"}, run={"optimize": False}
    )
    result = project.cli("run")
    told = " ".join(result.stderr.split())
    for warning in (
        "steps.3.keep: label is text, so every answer but no, false and 0 is true",
        "steps.9.turns.user.prompt: pair has no field qestion",
        "output.prompt: review has no field scor",
        "output.completion: chat is a list",
    ):
        assert told.count(warning) == 1
    assert "no field own_field" not in told
    assert len(project.requests()) == 3


@pytest.mark.parametrize(
    ("keys", "later", "mistake"),
    [
        ({"schema": REVIEW}, {"best": "a"}, "steps.1.best: a is an object; did you mean a.score"),
        ({"regex": "(pass|fail)"}, {"keep": "a"}, 'steps.1.keep: a is text, so "fail" is true too'),
        ({"choices": ["yes", "no"]}, {"prompt": "{% if a %}!{% endif %}"}, '"no" is true too'),
    ],
)
def test_a_job_is_refused_before_it_generates(project, keys, later, mistake):
    project.input(["Rate it."])
    with pytest.raises(JobError, match=mistake):
        project.run(steps=[{"name": "a", **keys}, later])
    assert not project.log.exists()


BRACED = "Is {town} near?"


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"prompt": BRACED}, "prompt"),
        ({"system": BRACED}, "system"),
        ({"messages": [{"role": "user", "content": BRACED}]}, "messages.0.content"),
        ({"turns": ["Hello", BRACED]}, "turns.1"),
        ({"turns": {"count": 1, "user": {"prompt": "{history}"}}}, "turns.user.prompt"),
        ({"likelihood": BRACED}, "likelihood"),
        ({"steps": [{"dedup": "{{ prompt }} {town}"}]}, "steps.0.dedup"),
        ({"steps": [{"name": "a"}, {"prompt": "{a}"}]}, "steps.1.prompt"),
        ({"tables": {"seeds": "in.jsonl"}, "prompt": "{seeds}"}, "prompt"),
        ({"output": {"path": "out/a", "format": "chat", "completion": "{response}"}}, "completion"),
    ],
)
def test_single_braces_are_refused_in_every_template(project, keys, place):
    project.input([{"prompt": "Hello", "town": "Wick"}])
    with pytest.raises(JobError, match=rf"{place}: \{{\w+\}} has single braces"):
        project.run(**keys)


def test_the_literal_form_that_a_refusal_gives_works(project):
    project.input([{"town": "Wick"}])
    with pytest.raises(JobError) as refusal:
        project.run(prompt=BRACED)
    literal = str(refusal.value).rpartition("write ")[2]
    project.run(prompt=f"Is {literal} near {{response}}?")  # which this step cannot see yet
    assert project.prompts() == ["Is {town} near {response}?"]


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_the_jobs_that_ship_raise_no_warning(file):
    told = []
    with store.scratch() as index:
        job, pin = load_job(file), lambda spec: Model(spec.name)
        context = Context(job, pin, inspect, index, index.answers, told.append)
        lint(dict.fromkeys(Plan(context).steps, ()), [])
    assert told == []
