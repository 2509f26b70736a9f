"""A schema's draft, its subschemas and its references, as the validator understands them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import TYPE_CHECKING

import jsonschema
from jsonschema.exceptions import UnknownType
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from pipeline.records.formats import FORMATS
from pipeline.records.values import Columns, Value

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from referencing._core import Resolved, Resolver

Contents = Mapping[str, Value] | bool

_NEWEST = jsonschema.Draft202012Validator
_BEFORE_2019 = (jsonschema.Draft7Validator, jsonschema.Draft6Validator, jsonschema.Draft4Validator)
_OLDER_FORM = re.compile(r'"items": \[|"exclusiveM\w+": (true|false)|"\$id": "[^"]*#')
_MALFORMED = (AttributeError, TypeError, ValueError)  # what the libraries raise on a non-schema


class Unsupported(Exception):
    """The schema cannot be rewritten."""


def _draft_of(schema: Mapping[str, Value]) -> type[Validator]:
    """The draft that it names, or else the newest that has its forms."""
    named = isinstance(schema.get("$schema"), str)
    if draft := named and jsonschema.validators.validator_for(schema, None):
        return draft
    if not _OLDER_FORM.search(json.dumps(schema)):  # a draft's check takes longer than compiling
        return _NEWEST
    return next((each for each in (_NEWEST, *_BEFORE_2019) if not _fault(each, schema)), _NEWEST)


def _fault(draft: type[Validator], schema: Mapping[str, Value]) -> str | None:
    try:
        draft.check_schema(schema)
    except jsonschema.SchemaError as error:
        return f"at {error.json_path}, {error.message}"
    return None


def _in_decimal(draft: type[Validator]) -> type[Validator]:
    """In binary floating point, 19.99 is no multiple of 0.01."""

    def multiple_of(
        validator: Validator, step: float, value: Value, schema: Contents
    ) -> Iterator[jsonschema.ValidationError]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    return jsonschema.validators.extend(draft, {"multipleOf": multiple_of})


def _has_format(name: str, value: object) -> bool:
    return not isinstance(value, str) or bool(re.fullmatch(FORMATS[name], value, re.ASCII))


def _format_checker() -> jsonschema.FormatChecker:
    """jsonschema's own checks differ from the masks, and depend on what else is installed."""
    checker = jsonschema.FormatChecker(formats=())
    for name in FORMATS:
        checker.checks(name)(partial(_has_format, name))
    return checker


class SchemaDocument:
    def __init__(self, schema: Columns) -> None:
        self.schema = schema
        self.draft = draft = _draft_of(schema)
        dialect = draft.ID_OF(draft.META_SCHEMA) or ""
        self.specification: Specification[Contents] = specification_with(dialect, DRAFT202012)

    @cached_property
    def resolvers(self) -> list[Resolver[Contents]]:
        """An anchor or an id is also found if it is written as the newest draft writes it."""
        return [
            Registry().resolver_with_root(each.create_resource(self.schema))
            for each in (self.specification, DRAFT202012)
        ]

    @cached_property
    def root(self) -> Subschema:
        return Subschema(id(self.schema), None, self.schema, self, self.resolvers[0])

    @cached_property
    def validator(self) -> Validator:
        registry: Registry[Contents] = Registry()  # which fetches nothing
        return _in_decimal(self.draft)(
            self.schema, registry=registry, format_checker=_format_checker()
        )

    def check(self) -> None:
        """Raises ValueError unless it is a JSON Schema, and holds all that it refers to."""
        if self.schema and not self.schema.keys() & self.draft.VALIDATORS:
            raise ValueError("not a JSON Schema; fields go under type: object and properties")
        if fault := _fault(self.draft, self.schema):
            raise ValueError(f"not a JSON Schema: {fault}")
        for target in self._broken_references():
            raise ValueError(f"$ref {target} is not in this schema, and none is fetched")

    def _broken_references(self) -> Iterator[str]:
        """Each `$ref` that leads nowhere. One inside an example or a constant is only data."""
        seen, waiting = set[Subschema](), [self.root]
        while waiting:
            if (schema := waiting.pop()) in seen or isinstance(schema.contents, bool):
                continue
            seen.add(schema)
            # The draft's own check does not look at all that a `$ref` can lead to.
            with suppress(Unsupported, *_MALFORMED):
                inner = self.specification.subresources_of(schema.contents)
                waiting += [schema.inner(each) for each in inner if isinstance(each, dict)]
                if isinstance(reference := schema.contents.get("$ref"), str):
                    if not schema.lookup(reference):
                        yield reference
                    waiting.append(schema.follow(reference))


@dataclass(frozen=True, slots=True)
class Subschema:
    """A place in a document, or its negation. Two are equal if they are the same place."""

    place: int
    negated_by: str | None  # the keyword that asks for the opposite
    contents: Contents = field(compare=False)
    document: SchemaDocument = field(compare=False)
    resolver: Resolver[Contents] = field(compare=False)

    def opposite(self, keyword: str) -> Subschema:
        return replace(self, negated_by=None if self.negated_by else keyword)

    def keywords(self) -> dict[str, Value]:
        """Those that the draft acts on, and those that they read."""
        if isinstance(self.contents, bool):
            return {}
        if "$ref" in self.contents and self.document.draft in _BEFORE_2019:
            return {"$ref": self.contents["$ref"]}
        known = self.document.draft.VALIDATORS
        return {keyword: value for keyword, value in self.contents.items() if keyword in known}

    def get(self, keyword: str, default: Value = None) -> Value:
        return default if isinstance(self.contents, bool) else self.contents.get(keyword, default)

    def inner(self, contents: Value) -> Subschema:
        if not isinstance(contents, dict | bool):
            raise Unsupported(f"{contents!r:.40} is not a schema")
        resolver = self.resolver
        if isinstance(contents, dict) and isinstance(contents.get("$id", contents.get("id")), str):
            resource = self.document.specification.create_resource(contents)
            resolver = resolver.in_subresource(resource)
        return Subschema(id(contents), None, contents, self.document, resolver)

    def lookup(self, reference: str) -> Resolved[Contents] | None:
        # Many schemas give each subschema an `id`, and still mean `#` as the whole file.
        for resolver in self.resolver, *self.document.resolvers:
            with suppress(Unresolvable, *_MALFORMED):
                return resolver.lookup(reference)
        return None

    def follow(self, reference: str) -> Subschema:
        if not (found := self.lookup(reference)):
            raise Unsupported(f"$ref {reference} is not in this schema")
        return replace(self.inner(found.contents), resolver=found.resolver)

    def allows(self, value: Value) -> bool:
        errors = self.document.validator.descend(value, self.contents, resolver=self.resolver)
        try:
            return (next(errors, None) is None) != bool(self.negated_by)
        except Unresolvable as error:
            raise Unsupported(f"$ref {error.ref} is not in this schema") from error
        except (re.error, UnknownType, *_MALFORMED) as error:
            raise Unsupported(str(error)) from error
