"""A schema with no applicators is a branch, and any schema is a union of branches."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeVar

from pipeline.records.json_schema import Subschema
from pipeline.records.values import Value

T = TypeVar("T", bound=Hashable)

# A value must match each of these. Members stay in this form until they are needed, which is what
# lets a recursive schema be intersected with another.
AllOf = tuple[Subschema, ...]

# "number" stands here for those that are not integers, so that the types do not overlap.
NUMBERS = frozenset({"integer", "number"})
TYPES = NUMBERS | {"object", "array", "string", "boolean", "null"}

MAX_BRANCHES = 64  # that combining unions may make, since each multiplies their count


def distinct(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    low_open: bool = False
    high_open: bool = False

    def __and__(self, other: Interval) -> Interval:
        low, low_open = max((self.low, self.low_open), (other.low, other.low_open))
        high, closed = min((self.high, not self.high_open), (other.high, not other.high_open))
        return Interval(low, high, low_open, not closed)

    @property
    def empty(self) -> bool:
        return self.low > self.high or (self.low == self.high and (self.low_open or self.high_open))

    def outside(self) -> Iterator[Interval]:
        if self.low > -math.inf:
            yield Interval(high=self.low, high_open=not self.low_open)
        if self.high < math.inf:
            yield Interval(low=self.high, low_open=not self.high_open)

    def whole(self) -> Interval:
        """The closed interval with the same integers."""
        low, high = self.low, self.high
        if low > -math.inf:
            low = math.floor(low) + 1 if self.low_open else math.ceil(low)
        if high < math.inf:
            high = math.ceil(high) - 1 if self.high_open else math.floor(high)
        return Interval(low, high)


class Items(NamedTuple):
    """What one subschema says of an array's items. `rest` is None if it says nothing."""

    prefix: tuple[AllOf, ...] = ()
    rest: AllOf | None = None


class Properties(NamedTuple):
    """What one subschema says of an object's members. `rest` is None if it says nothing."""

    named: Mapping[str, AllOf] = {}
    patterns: Mapping[str, AllOf] = {}
    rest: AllOf | None = None

    def of(self, name: str) -> AllOf:
        found = [self.named[name]] if name in self.named else []
        found += [each for pattern, each in self.patterns.items() if re.search(pattern, name)]
        return sum(found, ()) if found else self.rest or ()


@dataclass(frozen=True, slots=True)
class Branch:
    """Each field but the first two binds one type of value, and leaves the others alone."""

    types: frozenset[str] = TYPES
    values: tuple[Value, ...] | None = None  # some may yet break another keyword
    bounds: Interval = field(default=Interval())
    multiple_of: tuple[Fraction, ...] = ()
    length: Interval = field(default=Interval())
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    item_count: Interval = field(default=Interval())
    items: tuple[Items, ...] = ()
    unique: bool = False
    property_count: Interval = field(default=Interval())
    properties: tuple[Properties, ...] = ()
    property_names: AllOf = ()
    required: tuple[str, ...] = ()
    declared: tuple[tuple[str, ...], ...] = ()  # the names under each `properties`, in order
    excluded: tuple[tuple[str, Subschema], ...] = ()  # with the keyword that excludes each
    unenforced: tuple[tuple[str, frozenset[str]], ...] = ()  # with the types that each binds

    def __and__(self, other: Branch) -> Branch:
        if self is ANYTHING or other is ANYTHING:
            return other if self is ANYTHING else self
        values = self.values if other.values is None else other.values
        if self.values is not None and other.values is not None:
            values = tuple(value for value in self.values if value in other.values)
        return Branch(
            types=self.types & other.types,
            values=values,
            bounds=self.bounds & other.bounds,
            multiple_of=distinct(self.multiple_of + other.multiple_of),
            length=self.length & other.length,
            patterns=distinct(self.patterns + other.patterns),
            formats=distinct(self.formats + other.formats),
            item_count=self.item_count & other.item_count,
            items=self.items + other.items,
            unique=self.unique or other.unique,
            property_count=self.property_count & other.property_count,
            properties=self.properties + other.properties,
            property_names=distinct(self.property_names + other.property_names),
            required=distinct(self.required + other.required),
            declared=distinct(self.declared + other.declared),
            excluded=distinct(self.excluded + other.excluded),
            unenforced=distinct(self.unenforced + other.unenforced),
        )

    def by_type(self) -> Iterator[Branch]:
        """The same values, as branches of one JSON type each, with only that type's fields."""
        for types, own in _FIELDS_OF_TYPE:
            if shared := self.types & types:
                unenforced = tuple(each for each in self.unenforced if each[1] & shared)
                kept = {name: getattr(self, name) for name in (*own, "values", "excluded")}
                yield Branch(types=shared, unenforced=unenforced, **kept)

    def without(self, keyword: str) -> Branch:
        """With a note that it admits values that the keyword forbids."""
        return self & Branch(unenforced=((keyword, TYPES),))

    @property
    def prefix_length(self) -> int:
        return max((len(each.prefix) for each in self.items), default=0)

    def item(self, index: int) -> AllOf:
        parts = (i.prefix[index] if index < len(i.prefix) else i.rest or () for i in self.items)
        return distinct(sum(parts, ()))

    @property
    def names(self) -> tuple[str, ...]:
        """Every property that it mentions, in the order of generation."""
        mentioned = (name for each in self.properties for name in each.named)
        return distinct([*sum(self.declared, ()), *mentioned, *self.required])

    @property
    def name_patterns(self) -> tuple[str, ...]:
        return distinct(pattern for each in self.properties for pattern in each.patterns)

    def member(self, name: str) -> AllOf:
        return distinct(sum((each.of(name) for each in self.properties), ()))

    @property
    def other_members(self) -> AllOf:
        """What a property must match if no name and no pattern covers it."""
        return distinct(sum((each.rest or () for each in self.properties), ()))


ANYTHING = Branch()

_FIELDS_OF_TYPE: list[tuple[frozenset[str], set[str]]] = [
    (
        frozenset({"object"}),
        {"property_count", "properties", "property_names", "required", "declared"},
    ),
    (frozenset({"array"}), {"item_count", "items", "unique"}),
    (frozenset({"string"}), {"length", "patterns", "formats"}),
    (NUMBERS, {"bounds", "multiple_of"}),
    (frozenset({"boolean"}), set()),
    (frozenset({"null"}), set()),
]


def type_of(value: Value) -> str:
    match value:
        case bool():
            return "boolean"
        case int():
            return "integer"
        case float():
            return "integer" if value.is_integer() else "number"
        case str():
            return "string"
        case None:
            return "null"
    return "object" if isinstance(value, dict) else "array"
