"""What an answer must match: told to the engine, and checked again on what comes back."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.feedback.errors import JobError
from pipeline.job import modules
from pipeline.job import steps as written
from pipeline.job.document import MAX_BYTES, MAX_DEPTH, Document, read_text
from pipeline.records import Constraint, values
from pipeline.steps.base import Failed, Step, brief
from pipeline.steps.item import View

_TEXT = {"type": "string"}


@dataclass(frozen=True, slots=True)
class Shape:
    constraint: Constraint | None
    schema: Any  # of the column
    parse: Callable[[str], Any]  # the column's value; raises ValueError with the reason


FREE = Shape(None, _TEXT, str)


class Shaper:
    """Gives a step's shape, which is `fixed` unless it comes from each row."""

    def __init__(self, step: Step, spec: written.GenerateSpec) -> None:
        self.fixed: Shape | None = None
        self._build = of_schema if spec.choices is None else _of_choices
        key = next((key for key in ("regex", "choices", "grammar") if getattr(spec, key)), "schema")
        source = spec.schema_ if key == "schema" else spec.choices
        if isinstance(source, str) and not _is_fixed_schema(source):
            if key == "choices" and re.fullmatch(r"[\w\s-]+(,[\w\s-]+)+", source):
                raise JobError(f"{step.where(key)}: a list needs brackets: [{source}]")
            self._expression = step.expression(source, key)
            return
        try:
            self.fixed = _fixed(spec, step.context.job.folder, step.where(key))
        except ValueError as error:
            raise JobError(f"{step.where(key)}: {error}") from None
        if constraint := self.fixed.constraint:
            self.fixed = replace(self.fixed, constraint=replace(constraint, origin=step.where(key)))

    def of(self, scope: View) -> Shape:
        if self.fixed:
            return self.fixed
        return of_row(self._expression.evaluate(scope), self._build)


def of_row(value: Any, build: Callable[[str], Shape] | None = None) -> Shape:
    """The shape that a row's own value gives. A CSV cell holds it as JSON text."""
    try:
        return (build or of_schema)(value if isinstance(value, str) else values.to_json(value))
    except ValueError as error:
        raise Failed(f"this row's constraint is wrong: {error}") from None


def _is_fixed_schema(text: str) -> bool:
    return bool(written.REFERENCE.fullmatch(text) or re.match(r'\s*\{\s*["}]', text))


def _fixed(spec: written.GenerateSpec, folder: Path, where: str) -> Shape:
    if spec.regex:
        return _of_regex(spec.regex)
    if spec.choices:
        return _of_choices(json.dumps(spec.choices))
    if spec.grammar:
        source = _read(spec.grammar, where) if isinstance(spec.grammar, Path) else spec.grammar
        return Shape(Constraint("grammar", source), _TEXT, str)
    match spec.schema_:
        case None:
            return FREE
        case Path() as file if file.suffix.lower() in (".yaml", ".yml"):
            return of_schema(json.dumps(Document(_read(file, where), str(file)).value))
        case Path() as file:
            return of_schema(_read(file, where))
        case str(text) if written.REFERENCE.fullmatch(text):
            return _of_class(modules.load(text, folder, where))
        case inline:
            return of_schema(inline if isinstance(inline, str) else values.to_json(inline))


def _read(file: Path, where: str) -> str:
    try:
        return read_text(file, str(file))
    except JobError as error:
        raise JobError(f"{where}: {error}") from None


@functools.lru_cache(maxsize=256)
def of_schema(text: str) -> Shape:
    import jsonschema
    import referencing

    if len(text) > MAX_BYTES:
        raise ValueError(f"the schema is larger than the limit of {MAX_BYTES // 1024**2} MB")
    schema = _parse_json(text)
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON Schema is an object, not {brief(schema)}")
    _check_tree(schema, schema, 0)
    kind: Any = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, kind)
    if schema and not schema.keys() & kind.VALIDATORS:
        raise ValueError("not a JSON Schema; fields go under type: object and properties")
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not a JSON Schema: at {error.json_path}, {error.message}") from None
    validator = kind(schema, registry=referencing.Registry())  # which retrieves nothing

    def parse(answer: str) -> Any:
        value = _parse_json(answer)
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except (RecursionError, re.error, referencing.exceptions.Unresolvable) as failure:
            raise ValueError(f"the schema cannot be applied: {failure}") from None
        if error:
            raise ValueError(f"breaks {error.validator} at {error.json_path}: {error.message:.200}")
        return value

    # Not sorted: fields are generated in the schema's order.
    return Shape(Constraint("schema", json.dumps(schema)), schema, parse)


def _check_tree(node: Any, root: dict[str, Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")
    if isinstance(node, dict) and isinstance(target := node.get("$ref"), str):
        from referencing import Registry, exceptions
        from referencing.jsonschema import DRAFT202012

        try:
            Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(target)
        except (exceptions.Unresolvable, AttributeError, TypeError):
            raise ValueError(f"$ref {target} is not in this schema, and none is fetched") from None
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        _check_tree(child, root, depth + 1)


def _of_class(model: Any) -> Shape:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError("expected a pydantic class")
    try:
        asked, kept = model.model_json_schema(), model.model_json_schema(mode="serialization")
    except Exception as error:
        raise ValueError(f"the class has no JSON Schema: {str(error).splitlines()[0]}") from None
    shape = of_schema(json.dumps(asked))

    def parse(answer: str) -> Any:
        try:
            return model.model_validate_json(answer).model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            first = error.errors()[0]
            path = ".".join(map(str, ("$", *first["loc"])))
            raise ValueError(f"breaks {model.__name__} at {path}: {first['msg']}") from None
        except Exception as error:
            raise ValueError(modules.describe(error)) from None

    return Shape(shape.constraint, kept, parse)


@functools.lru_cache(maxsize=256)
def _of_choices(text: str) -> Shape:
    given = _parse_json(text)
    if not isinstance(given, list) or not given:
        raise ValueError(f"choices must be a list, not {brief(given)}")
    choices = [each if isinstance(each, str) else json.dumps(each) for each in given]

    def parse(answer: str) -> str:
        if answer not in choices:
            raise ValueError("not one of the choices")
        return answer

    return Shape(Constraint("choices", json.dumps(choices)), _TEXT | {"enum": choices}, parse)


def _of_regex(source: str) -> Shape:
    try:
        pattern = re.compile(source, re.ASCII | re.DOTALL)  # as xgrammar reads \w and .
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None

    def parse(answer: str) -> str:
        if not pattern.fullmatch(answer):
            raise ValueError("does not match the regex")
        return answer

    return Shape(Constraint("regex", source), _TEXT, parse)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


_DECODER = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, object_pairs_hook=values.unique_keys
)


def _parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
