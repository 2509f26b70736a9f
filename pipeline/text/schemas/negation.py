"""The values of one branch that are not in another. A grammar has no `not`, so they are listed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pipeline.text.schemas.branches import AllOf, Branch, Interval, Items, Properties
from pipeline.text.schemas.patterns import none_of


class Inexpressible(Exception):
    """The difference is no union of branches."""


def difference(branch: Branch, other: Branch, keyword: str, nothing: AllOf) -> Iterator[Branch]:
    """Both have the same one JSON type. `keyword` excludes the other, and no value is `nothing`.

    Each piece breaks one of the other's keywords and keeps those before it, so none overlap.
    """
    if other.values is not None:
        yield from _without_values(branch, other)
        return
    if other.unenforced or not _implies(branch, other):
        raise Inexpressible
    if outside := branch.types - other.types:
        # No keyword says that a number is not an integer.
        yield replace(branch if "integer" in outside else branch.without(keyword), types=outside)
    branch = replace(branch, types=branch.types & other.types)
    for broken, kept in _keywords(branch, other, keyword, nothing):
        yield from (branch & each for each in broken)
        branch &= kept


def _without_values(branch: Branch, other: Branch) -> Iterator[Branch]:
    values = other.values or ()
    if "string" in branch.types:
        yield branch & Branch(patterns=(none_of([str(value) for value in values]),))
        return
    numbers = sorted(value for value in values if isinstance(value, int | float))
    if len(numbers) < len(values):
        raise Inexpressible
    for low, high in zip([-math.inf, *numbers], [*numbers, math.inf], strict=True):
        yield branch & Branch(bounds=Interval(low, high, True, True))


def _implies(branch: Branch, other: Branch) -> bool:
    """Whether the branch already keeps those of the other's keywords that have no opposite."""
    rest = other.item(other.prefix_length)
    same_rest = set(rest) <= set(branch.item(branch.prefix_length))
    return (
        set(other.multiple_of) <= set(branch.multiple_of)
        and set(other.patterns) <= set(branch.patterns)
        and set(other.formats) <= set(branch.formats)
        and set(other.property_names) <= set(branch.property_names)
        and other.unique <= branch.unique
        and (same_rest or branch.item_count.high <= branch.prefix_length)
    )


def _keywords(
    branch: Branch, other: Branch, keyword: str, nothing: AllOf
) -> Iterator[tuple[list[Branch], Branch]]:
    """For each keyword of the other, the ways to break it and the way to keep it."""
    yield [Branch(bounds=i) for i in other.bounds.outside()], Branch(bounds=other.bounds)
    yield [Branch(length=i) for i in other.length.outside()], Branch(length=other.length)
    count = other.item_count
    yield [Branch(item_count=i) for i in count.outside()], Branch(item_count=count)
    count = other.property_count
    yield [Branch(property_count=i) for i in count.outside()], Branch(property_count=count)

    for index in range(max(branch.prefix_length, other.prefix_length)):
        for schema in other.item(index):
            broken = _item(index, (schema.opposite(keyword),)) & Branch(
                item_count=Interval(low=index + 1)
            )
            yield [broken], _item(index, (schema,))
    for name in other.required:
        yield [_member(name, nothing)], Branch(required=(name,))
    for name in (branch & other).names:
        for schema in other.member(name):
            broken = _member(name, (schema.opposite(keyword),)) & Branch(required=(name,))
            yield [broken], _member(name, (schema,))
    # That some property without a name breaks a rule cannot be said.
    unnamed = bool(branch.name_patterns) or not set(nothing) <= set(branch.other_members)
    if unnamed and (other.name_patterns or other.other_members):
        raise Inexpressible


def _item(index: int, schemas: AllOf) -> Branch:
    return Branch(items=(Items((*((),) * index, schemas)),))


def _member(name: str, schemas: AllOf) -> Branch:
    return Branch(properties=(Properties({name: schemas}),))
