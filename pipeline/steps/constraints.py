"""What an answer must match: told to the engine, and checked again on what comes back."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError
from pipeline.job.document import MAX_BYTES, MAX_DEPTH, Document, read_text
from pipeline.job.steps import REFERENCE, GenerateSpec
from pipeline.records import Answer, Constraint, keys, values
from pipeline.records.calls import Code, Validation
from pipeline.records.requests import FieldPath
from pipeline.records.values import Columns, Value
from pipeline.steps import max_lengths
from pipeline.steps.base import Failed, Routine, Step, brief, result_of
from pipeline.steps.item import Item, View
from pipeline.system.time_limit import time_limited
from pipeline.usercode.calling import Inspected

if TYPE_CHECKING:
    from pipeline.records.json_schema import SchemaDocument

_TEXT: Columns = {"type": "string"}


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """A constraint for the engine, and the check that reads the answer."""

    constraint: Constraint | None
    schema: Columns  # of the column
    check: Callable[[str], Value] | Code  # a pydantic class is the user's code

    def parse(self, answer: str, item: Item) -> Routine[Value]:
        """The column's value. Raises ValueError with the reason."""
        if not isinstance(code := self.check, Code):
            return code(answer)
        key = keys.digest(["validation", code.version, answer])
        call = Validation(key, code, [{"answer": answer}], item.block, item.origin.name)
        if (returned := (yield from result_of(call))).error is not None:
            raise ValueError(returned.error)
        return returned.value


PLAIN_TEXT = AnswerFormat(None, _TEXT, str)


def cut_strings(answer: Answer, value: Value, answer_format: AnswerFormat) -> list[FieldPath]:
    """The strings in a valid answer that `maxLength` ended before the model had finished them."""
    paths = answer.cut_strings
    constraint = answer_format.constraint
    if paths is None and constraint and constraint.kind == "schema":
        paths = _likely_cut(answer.text, constraint.source)
    return [_as_far_as_it_leads(path, value) for path in paths or ()]


@time_limited
def _likely_cut(answer: str, schema: str) -> list[FieldPath]:
    if '"maxLength"' not in schema:
        return []
    try:
        return max_lengths.likely_cut(_parse_json(answer), _document(schema).validator)
    except ValueError:  # a pydantic class may take text that is no strict JSON
        return []


def _as_far_as_it_leads(path: FieldPath, value: Value) -> FieldPath:
    """A pydantic class may have renamed or removed a field. Then what held it counts as cut."""
    for depth, key in enumerate(path):
        members: dict[str | int, Value] = {}
        if isinstance(value, dict | list):
            members.update(value.items() if isinstance(value, dict) else enumerate(value))
        if key not in members:
            return path[:depth]
        value = members[key]
    return path


class FormatSource:
    """Gives a step's answer format, which is `fixed` unless it comes from each row."""

    def __init__(self, step: Step, spec: GenerateSpec) -> None:
        self.fixed: AnswerFormat | None = None
        self._build = of_schema if spec.choices is None else _of_choices
        key = next((key for key in ("regex", "choices", "grammar") if getattr(spec, key)), "schema")
        source = spec.schema_ if key == "schema" else spec.choices
        if isinstance(source, str) and not _is_fixed_schema(source):
            if key == "choices" and re.fullmatch(r"[\w\s-]+(,[\w\s-]+)+", source):
                raise JobError(f"{step.where(key)}: a list needs brackets: [{source}]")
            self._expression = step.expression(source, key)
            return
        try:
            self.fixed = _fixed(step, spec, step.where(key))
        except ValueError as error:
            raise JobError(f"{step.where(key)}: {error}") from None
        if constraint := self.fixed.constraint:
            self.fixed = replace(self.fixed, constraint=replace(constraint, origin=step.where(key)))

    def of(self, scope: View) -> AnswerFormat:
        if self.fixed:
            return self.fixed
        return of_row(self._expression.evaluate(scope), self._build)


def of_row(value: Value, build: Callable[[str], AnswerFormat] | None = None) -> AnswerFormat:
    """The format that a row's own value gives. A CSV cell holds it as JSON text."""
    try:
        return (build or of_schema)(value if isinstance(value, str) else values.to_json(value))
    except ValueError as error:
        raise Failed(f"this row's constraint is wrong: {error}") from None


def of_request(constraint: Constraint) -> AnswerFormat:
    """The format that a row which is a whole request asks for."""
    builders: dict[str, Callable[[str], AnswerFormat]]
    builders = {"regex": _of_regex, "choices": _of_choices, "grammar": _of_grammar}
    return of_row(constraint.source, builders.get(constraint.kind))


def _is_fixed_schema(text: str) -> bool:
    return bool(REFERENCE.fullmatch(text) or re.match(r'\s*\{\s*["}]', text))


def _fixed(step: Step, spec: GenerateSpec, where: str) -> AnswerFormat:
    if spec.regex:
        return _of_regex(spec.regex)
    if spec.choices:
        return _of_choices(json.dumps(spec.choices))
    if spec.grammar:
        source = _read(spec.grammar, where) if isinstance(spec.grammar, Path) else spec.grammar
        return _of_grammar(source)
    match spec.schema_:
        case None:
            return PLAIN_TEXT
        case Path() as file:
            return _of_schema_file(file, where)
        case str(text) if REFERENCE.fullmatch(text):
            return _of_class(*step.load(text, spec, "schema"))
        case inline:
            return of_schema(inline if isinstance(inline, str) else values.to_json(inline))


def _of_schema_file(file: Path, where: str) -> AnswerFormat:
    text = _read(file, where)
    if file.suffix.lower() in (".yaml", ".yml"):
        text = json.dumps(Document(text, str(file)).value)
    try:
        return of_schema(text)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _read(file: Path, where: str) -> str:
    try:
        return read_text(file, str(file))
    except JobError as error:
        raise JobError(f"{where}: {error}") from None


@functools.lru_cache(maxsize=256)
def _document(text: str) -> SchemaDocument:
    from pipeline.records.json_schema import SchemaDocument  # jsonschema is slow to import

    if len(text) > MAX_BYTES:
        raise ValueError(f"the schema is larger than the limit of {MAX_BYTES // 1024**2} MB")
    schema = _parse_json(text)
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON Schema is an object, not {brief(schema)}")
    _check_depth(schema, 0)
    document = SchemaDocument(schema)
    document.check()
    return document


@functools.lru_cache(maxsize=256)
def of_schema(text: str) -> AnswerFormat:
    import jsonschema
    import referencing

    document = _document(text)
    validator = document.validator

    @time_limited
    def parse(answer: str) -> Value:
        value = _parse_json(answer)
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except (RecursionError, re.error, referencing.exceptions.Unresolvable) as failure:
            raise ValueError(f"the schema cannot be applied: {failure}") from None
        if error:
            raise ValueError(f"breaks {error.validator} at {error.json_path}: {error.message:.200}")
        return value

    # Not sorted: fields are generated in the schema's order.
    return AnswerFormat(Constraint("schema", json.dumps(document.schema)), document.schema, parse)


def _check_depth(node: Value, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        _check_depth(child, depth + 1)


def _of_class(code: Code, found: Inspected) -> AnswerFormat:
    if "schemas" not in found:
        raise ValueError(found.get("fault", "expected a pydantic class"))
    asked, kept = found["schemas"]
    return AnswerFormat(of_schema(json.dumps(asked)).constraint, kept, code)


@functools.lru_cache(maxsize=256)
def _of_choices(text: str) -> AnswerFormat:
    given = _parse_json(text)
    if not isinstance(given, list) or not given:
        raise ValueError(f"choices must be a list, not {brief(given)}")
    choices = [each if isinstance(each, str) else json.dumps(each) for each in given]

    def parse(answer: str) -> str:
        if answer not in choices:
            raise ValueError("not one of the choices")
        return answer

    return AnswerFormat(
        Constraint("choices", json.dumps(choices)), _TEXT | {"enum": choices}, parse
    )


def _of_regex(source: str) -> AnswerFormat:
    try:
        pattern = re.compile(source, re.ASCII | re.DOTALL)  # as xgrammar reads \w and .
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None

    @time_limited
    def parse(answer: str) -> str:
        if not pattern.fullmatch(answer):
            raise ValueError("does not match the regex")
        return answer

    return AnswerFormat(Constraint("regex", source), _TEXT, parse)


def _of_grammar(source: str) -> AnswerFormat:
    return AnswerFormat(Constraint("grammar", source), _TEXT, str)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


_DECODER = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, object_pairs_hook=values.unique_keys
)


def _parse_json(text: str) -> Value:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
