"""The Jinja environment in which a job's templates run, and its filters."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Self, cast

from jinja2 import StrictUndefined, Undefined, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.records import values
from pipeline.records.values import Value

MAX_CHARACTERS = 16 * 1024**2
MAX_INTEGER_BITS = 10_000


class Literal(str):
    """Text that the template's author wrote, as opposed to text from a row."""

    def __str__(self) -> Self:  # Jinja calls str() on all that it yields
        return self


class Rendering:
    """The state of one evaluation for one row."""

    def __init__(self, seed: object) -> None:
        self._seed = seed
        self.written = 0

    @cached_property
    def dice(self) -> random.Random:
        """Seeding is slow, so it waits for the first use."""
        return random.Random(repr(self._seed))


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_written)
        del self.globals["lipsum"]  # unseeded
        self.filters.update(sample=_sample, random=_random, weighted=_weighted)
        self.filters.update(regex_search=_regex_search, tojson=_tojson, _literal=_literal)

    def getattr(self, obj: object, attribute: str) -> object:
        if isinstance(obj, dict) and attribute in obj:  # a field wins over a method: qa.items
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise OverflowError("the number is too large")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if (
                    isinstance(items, str | list | tuple)
                    and isinstance(times, int)
                    and len(items) * times > MAX_CHARACTERS
                ):
                    raise OverflowError(f"the result is longer than {MAX_CHARACTERS:,}")
        return super().call_binop(context, operator, left, right)


def settled(value: object) -> Value:
    """An expression's result as a value that a row can hold."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: settled(item) for key, item in value.items()}
    if callable(value):
        raise TypeError(f"{getattr(value, '__name__', 'that')} is a function, not a field")
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [settled(item) for item in value]
    return cast(Value, value)


@pass_context
def _written(context: Context, value: object) -> str:
    """Counts text as it is made, since a macro or a `set` block gathers all before it yields."""
    text = value if isinstance(value, str) else str(_printable(value))
    rendering = context["_rendering"]
    rendering.written += len(text)
    check_length(rendering.written)
    return text


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise OverflowError(f"the text is longer than {MAX_CHARACTERS:,} characters")


def _printable(value: object) -> object:
    """Refuse what Jinja would put in a prompt as `None`, `Undefined` or an address in memory."""
    if value is None:
        raise ValueError('a value is null; to allow that, write {{ name or "" }}')
    if isinstance(value, bytes):
        return value.decode()
    return settled(value) if type(value) in (list, dict) or _is_lazy(value) else value


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) or callable(value)


@pass_context  # keeps Jinja from folding the call away
def _literal(_: Context, text: str) -> Literal:
    return Literal(text)


@pass_context
def _sample(context: Context, items: Iterable[object], count: int = 1) -> list[object]:
    population = items if isinstance(items, list) else list(items)
    return context["_rendering"].dice.sample(population, min(count, len(population)))


@pass_context
def _random(context: Context, items: Iterable[object]) -> object:
    if isinstance(items, Mapping) and items and all(map(_is_weight, items.values())):
        raise ValueError(
            "random would ignore these weights; use | weighted, or | list | random for even odds"
        )
    if not (chosen := _sample(context, items)):
        raise ValueError("random was given an empty list")
    return chosen[0]


@pass_context
def _weighted(context: Context, weights: object) -> object:
    if isinstance(weights, Undefined):
        weights._fail_with_undefined_error()
    if not isinstance(weights, Mapping):
        raise TypeError('weighted needs a mapping of values to weights, such as {"a": 7, "b": 3}')
    # Parquet gives a row null for each key that only other rows have.
    given = {value: weight for value, weight in weights.items() if weight is not None}
    if not all(map(_is_weight, given.values())) or not any(given.values()):
        raise ValueError("weighted needs weights that are numbers, none negative and not all 0")
    return context["_rendering"].dice.choices(list(given), list(given.values()))[0]


def _is_weight(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _regex_search(text: object, pattern: str, group: int | str | None = None) -> str | None:
    """The first match's first group, or all of it if it has none."""
    found = re.search(pattern, str(text))
    if found is None:
        return None
    return found[min(1, found.re.groups) if group is None else group]


def _tojson(value: object, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no prompt wants."""
    return values.to_json(settled(value), indent)
