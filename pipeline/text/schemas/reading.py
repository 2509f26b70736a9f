"""Reads a subschema's keywords into a union of branches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from pipeline.records.formats import FORMATS
from pipeline.records.json_schema import Subschema, Unsupported
from pipeline.records.values import Value
from pipeline.text.schemas.branches import (
    ANYTHING,
    MAX_BRANCHES,
    NUMBERS,
    TYPES,
    AllOf,
    Branch,
    Interval,
    Items,
    Properties,
    type_of,
)

Union = list[Branch]

_OBJECT, _ARRAY = frozenset({"object"}), frozenset({"array"})
_OPEN = Branch(properties=(Properties(rest=()),))


class Reader:
    def __init__(self) -> None:
        self._unions: dict[Subschema, Union] = {}
        self._reading: set[Subschema] = set()

    def all_of(self, schemas: AllOf) -> Union:
        union = [ANYTHING]
        for schema in schemas:
            union = _intersect(union, self.read(schema), "anyOf")
        return union

    def read(self, schema: Subschema) -> Union:
        if isinstance(schema.contents, bool):
            return [ANYTHING] if schema.contents != bool(schema.negated_by) else []
        if keyword := schema.negated_by:
            return [_excluding(keyword, [schema.opposite(keyword)])]
        if schema not in self._unions:
            if schema in self._reading:
                raise Unsupported("a $ref leads back to itself")
            self._reading.add(schema)
            union = [ANYTHING]
            for name, value in schema.keywords().items():
                for part in self._applicator(schema, name, value):
                    union = _intersect(union, part, name)
            self._unions[schema] = [_with_unevaluated(branch, schema) for branch in union]
        return self._unions[schema]

    def _applicator(self, schema: Subschema, keyword: str, value: Value) -> Iterator[Union]:
        """The unions that a value must each match."""
        match keyword, value:
            case "$ref", str(reference):
                yield self.read(schema.follow(reference))
            case "allOf", list(parts):
                yield from (self.read(schema.inner(part)) for part in parts)
            case "anyOf", list(parts):
                yield [branch for part in parts for branch in self.read(schema.inner(part))]
            case "oneOf", list(parts):
                options = [schema.inner(part) for part in parts]
                yield [
                    branch & _excluding(keyword, options[:index] + options[index + 1 :])
                    for index, option in enumerate(options)
                    for branch in self.read(option)
                ]
            case "not", _:
                yield [_excluding(keyword, [schema.inner(value)])]
            case "if", _:
                yield self._conditional(schema, schema.inner(value))
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict(rules):
                for name, rule in rules.items():
                    needs = schema.inner({"required": rule} if isinstance(rule, list) else rule)
                    absent = Properties({name: (schema.inner(False),)})
                    present = Branch(types=_OBJECT, required=(name,))
                    yield [Branch(properties=(absent,)), *(present & b for b in self.read(needs))]
            case _:
                yield [_assertion(schema, keyword, value)]

    def _conditional(self, schema: Subschema, condition: Subschema) -> Union:
        then, otherwise = (self.read(schema.inner(schema.get(k, True))) for k in ("then", "else"))
        # A condition only tests properties, so it has no say in which there are or in their order.
        met = [replace(branch, declared=()) for branch in self.read(condition)]
        unmet = _excluding("if", [condition])
        return _intersect(met, then, "if") + [unmet & branch for branch in otherwise]


def _excluding(keyword: str, schemas: list[Subschema]) -> Branch:
    return Branch(excluded=tuple((keyword, schema) for schema in schemas))


def _intersect(first: Union, second: Union, keyword: str) -> Union:
    if len(first) * len(second) <= MAX_BRANCHES**2 or 1 in (len(first), len(second)):
        both = (a & b for a in first for b in second)
        union = [branch for branch in both if branch.types and branch.values != ()]
        if len(union) <= max(MAX_BRANCHES, len(first), len(second)):
            return union
    # Left open, because the properties that `second` names must still be possible.
    opened = _OPEN if any(b.declared or b.required for b in second) else ANYTHING
    return [(branch & opened).without(keyword) for branch in first]


def _assertion(schema: Subschema, keyword: str, value: Value) -> Branch:
    def member(contents: Value) -> AllOf:
        return () if contents is True or contents == {} else (schema.inner(contents),)

    def rest(keyword: str) -> AllOf | None:
        return None if (contents := schema.get(keyword)) is None else member(contents)

    def members(keyword: str) -> dict[str, AllOf]:
        given = schema.get(keyword)
        return {k: member(v) for k, v in given.items()} if isinstance(given, dict) else {}

    match keyword, value:
        case "type", str() | list():
            types = frozenset([value] if isinstance(value, str) else map(str, value))
            if not types <= TYPES:
                raise Unsupported(f"{value} is not a type")
            return Branch(types=types | NUMBERS if "number" in types else types)
        case "enum", list(values):
            return Branch(types=frozenset(map(type_of, values)), values=tuple(values))
        case "const", _:
            return Branch(types=frozenset({type_of(value)}), values=(value,))

        # In draft 4, an exclusive bound is a flag beside the plain one.
        case "minimum" | "exclusiveMinimum", int(low) | float(low):
            exclusive = keyword != "minimum" or schema.get("exclusiveMinimum") is True
            return Branch(bounds=Interval(low=low, low_open=exclusive))
        case "maximum" | "exclusiveMaximum", int(high) | float(high):
            exclusive = keyword != "maximum" or schema.get("exclusiveMaximum") is True
            return Branch(bounds=Interval(high=high, high_open=exclusive))
        case "multipleOf", int(step) | float(step) if step > 0:
            return Branch(multiple_of=(Fraction(str(step)),))

        case "minLength", int(count) | float(count):
            return Branch(length=Interval(low=count))
        case "maxLength", int(count) | float(count):
            return Branch(length=Interval(high=count))
        case "pattern", str(pattern):
            return Branch(patterns=(pattern,))
        case "format", str(name) if name in FORMATS:
            return Branch(formats=(name,))

        case "minItems", int(count) | float(count):
            return Branch(item_count=Interval(low=count))
        case "maxItems", int(count) | float(count):
            return Branch(item_count=Interval(high=count))
        case "uniqueItems", bool(unique):
            return Branch(unique=unique)
        case "prefixItems", list(prefix):
            return Branch(items=(Items(tuple(map(member, prefix)), rest("items")),))
        case "items", list(prefix):  # as drafts before 2020 write a tuple
            return Branch(items=(Items(tuple(map(member, prefix)), rest("additionalItems")),))
        case "items", _ if "prefixItems" not in schema.keywords():
            return Branch(items=(Items((), member(value)),))
        case "contains", _:
            least = Interval(low=0 if schema.get("minContains") == 0 else 1)
            return Branch(item_count=least, unenforced=((keyword, _ARRAY),))

        case "minProperties", int(count) | float(count):
            return Branch(property_count=Interval(low=count))
        case "maxProperties", int(count) | float(count):
            return Branch(property_count=Interval(high=count))
        case "required", list(names):
            return Branch(required=tuple(map(str, names)))
        case "propertyNames", _:
            return Branch(property_names=member(value))
        case "properties", dict(named):
            own = Properties(
                members(keyword), members("patternProperties"), rest("additionalProperties")
            )
            return Branch(properties=(own,), declared=(tuple(named),))
        case "patternProperties" | "additionalProperties", _ if schema.get("properties") is None:
            own = Properties({}, members("patternProperties"), rest("additionalProperties"))
            return Branch(properties=(own,))

        case "items" | "additionalItems" | "patternProperties" | "additionalProperties", _:
            return ANYTHING  # read with the keyword that it depends on
        case "unevaluatedProperties" | "unevaluatedItems", _:
            return ANYTHING
    return _OPEN.without(keyword)


def _with_unevaluated(branch: Branch, schema: Subschema) -> Branch:
    """These keywords bind what no other has spoken of, so they come after all the others."""
    keywords = schema.keywords()
    if "unevaluatedProperties" in keywords and all(p.rest is None for p in branch.properties):
        named = dict.fromkeys((name for each in branch.properties for name in each.named), ())
        rest = (schema.inner(keywords["unevaluatedProperties"]),)
        own = Properties(named, dict.fromkeys(branch.name_patterns, ()), rest)
        branch &= Branch(properties=(own,))
    contains = any(keyword == "contains" for keyword, _ in branch.unenforced)
    if "unevaluatedItems" in keywords and all(i.rest is None for i in branch.items):
        rest = (schema.inner(keywords["unevaluatedItems"]),)
        if contains:
            return branch & Branch(unenforced=(("unevaluatedItems", _ARRAY),))
        branch &= Branch(items=(Items(((),) * branch.prefix_length, rest),))
    return branch
