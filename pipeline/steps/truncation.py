"""Follows truncated text through a row, so that no output takes it for whole.

A row knows the places in its columns that hold such text. To see whether a template uses any of
it, the template is evaluated a second time, with other text in those places. Whatever then comes
out differently was made from it. So `qa.question` is whole though `qa.answer` was cut, and so is
the branch of an `if` that avoids the cut answer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar, cast

from pipeline.records import Message
from pipeline.records.requests import TRUNCATED
from pipeline.records.values import Columns, Value
from pipeline.steps.base import Ended
from pipeline.steps.item import Cuts, Item, Place
from pipeline.templates import RenderError

T = TypeVar("T")

META_KEY = "truncated_columns"  # in `_meta`, where it lists places such as `qa.answer`

_OTHER_TEXT = "\0"


def is_affected(item: Item) -> bool:
    return bool(item.cuts) or any(exchange.cuts for exchange in item.exchanges.values())


def trace(item: Item, value: T, evaluate: Callable[[Item], T]) -> Cuts:
    """The places that truncated text made in `value`, which `evaluate` gave for the item."""
    cuts: Cuts = {}
    for cause in _causes(item):
        try:
            places = list(_differences(value, evaluate(_with_other_text(item, cause))))
        except (RenderError, Ended):
            places = [()]
        for place in places:
            cuts.setdefault(place, cause)
    return cuts


def under(place: Place, cuts: Cuts) -> Cuts:
    """The same cuts, once their value has been put at that place in a larger one."""
    return {(*place, *inner): reason for inner, reason in cuts.items()}


def of_items(cuts: Cuts, count: int) -> list[Cuts]:
    """A list's cuts, for each of its items."""
    if () in cuts:
        return [{(): cuts[()]}] * count
    items: list[Cuts] = [{} for _ in range(count)]
    for (number, *inner), reason in cuts.items():
        items[cast(int, number)][tuple(inner)] = reason
    return items


def name_of(place: Place) -> str:
    return ".".join(map(str, place))


def marked(meta: Columns, cuts: Cuts) -> Columns:
    """`_meta` with a list of the truncated places, unless its `finish_reason`s say the same."""
    names = list(map(name_of, cuts))
    if not names or names == _truncated_steps(meta):
        return meta
    return meta | {META_KEY: names}


def unmarked(meta: Columns) -> Columns:
    """`_meta` as it would be if nothing were truncated."""
    whole = {key: value for key, value in meta.items() if key != META_KEY}
    for step, usage in meta.items():
        if isinstance(usage, dict) and "finish_reason" in usage:
            whole[step] = usage | {key: "stop" for key in usage if usage[key] in TRUNCATED}
    return whole


def of_earlier_job(columns: Columns, meta: Columns) -> Cuts:
    """What the `_meta` of an input row says is truncated in it."""
    listed = meta.get(META_KEY) or _truncated_steps(meta)
    cuts: Cuts = {}
    for name in map(str, listed if isinstance(listed, list) else ()):
        keys = [name] if name in columns else name.split(".")
        if keys[0] in columns:
            place = (keys[0], *(int(key) if key.isdecimal() else key for key in keys[1:]))
            cuts[place] = f"{keys[0]} is truncated in the input; mend it in the job that wrote it"
    return cuts


def _truncated_steps(meta: Columns) -> list[str]:
    return [
        step
        for step, usage in meta.items()
        if isinstance(usage, dict) and usage.get("finish_reason") in TRUNCATED
    ]


def _causes(item: Item) -> list[str]:
    exchanged = (each for exchange in item.exchanges.values() for each in exchange.cuts.values())
    return list(dict.fromkeys([*item.cuts.values(), *exchanged]))


def _with_other_text(item: Item, cause: str) -> Item:
    """A copy that has other text wherever the item's is truncated by that cause."""

    def places(cuts: Cuts) -> list[Place]:
        return [place for place in cuts if cuts[place] == cause]

    columns = cast(Columns, _replaced(item.inherited | item.added, places(item.cuts)))
    exchanges = {}
    for step, exchange in item.exchanges.items():
        messages = _replaced(cast(Value, exchange.messages), places(exchange.cuts))
        exchanges[step] = replace(exchange, messages=cast(list[Message], messages))
    return replace(item, added=columns, exchanges=exchanges)


def _replaced(value: Value, places: list[Place]) -> Value:
    """A copy with other text at those places. If one is not in the value, all of it is replaced."""
    if not places:
        return value
    if () in places or not isinstance(value, dict | list):
        return _OTHER_TEXT
    inside = defaultdict[str | int, list[Place]](list)
    for key, *rest in places:
        inside[key].append(tuple(rest))
    parts = dict(value.items() if isinstance(value, dict) else enumerate(value))
    if inside.keys() - parts.keys():
        return _OTHER_TEXT
    parts |= {key: _replaced(parts[key], inner) for key, inner in inside.items()}
    return cast(Columns, parts) if isinstance(value, dict) else list(parts.values())


def _differences(one: object, other: object, place: Place = ()) -> Iterator[Place]:
    if one is other or one == other:
        return
    if isinstance(one, Mapping) and isinstance(other, Mapping) and one.keys() == other.keys():
        for key in one:
            yield from _differences(one[key], other[key], (*place, key))
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for number, pair in enumerate(zip(one, other, strict=True)):
            yield from _differences(*pair, (*place, number))
    else:
        yield place
