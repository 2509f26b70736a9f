"""Warns of templates and expressions that are valid, but misread what an earlier step gives."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pipeline.steps.base import Step
from pipeline.steps.columns import Set
from pipeline.steps.model_step import ModelStep
from pipeline.steps.splits import Explode
from pipeline.templates import Compiled, Condition
from pipeline.templates.inference import infer
from pipeline.templates.schemas import Schema

_NEVER_EMPTY = Schema.of({"type": "string", "minLength": 1})


def lint(steps: Iterable[Step], input_columns: Iterable[str]) -> None:
    columns = dict.fromkeys(input_columns, Schema())
    for step in steps:
        values = [_check(step, template, columns) for template in step.templates]
        for template in step.user.templates if isinstance(step, ModelStep) and step.user else ():
            _check(step, template, columns | {"history": Schema()})
        if step.may_replace:  # some rows have another value, or none
            columns |= dict.fromkeys(step.columns, Schema())
        elif isinstance(step, ModelStep) and step.converses:
            columns[step.name] = _answer(step) if step.spec.turns is None else _answer(step).listed
        elif isinstance(step, Set | Explode):
            columns[step.name] = values[0].item if isinstance(step, Explode) else values[0]
        else:
            columns |= {name: Schema.of(schema) for name, schema in step.columns.items()}


def _check(step: Step, template: Compiled, columns: dict[str, Schema]) -> Schema:
    try:
        use = "condition" if isinstance(template, Condition) else step.uses.get(template)
        value, mistakes = infer(template, columns, use)
    except RecursionError:  # advice is no reason to refuse a template that Jinja accepts
        return Schema()
    for mistake in mistakes:
        step.context.tell(f"{template.where}: {mistake}")
    return value


def _answer(step: ModelStep) -> Schema:
    spec, shape = step.spec, step.formats.fixed
    if shape is None:  # each row has its own choices or schema
        return _NEVER_EMPTY if spec.choices else Schema()
    if spec.regex and not re.fullmatch(spec.regex, ""):
        return _NEVER_EMPTY
    # A row that is a request may bring its own schema.
    return Schema() if step.prompter.from_row and not shape.constraint else Schema.of(shape.schema)
