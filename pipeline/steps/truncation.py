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
from pipeline.records.values import Columns, Value
from pipeline.steps.base import Ended
from pipeline.steps.item import Cuts, Item, Place
from pipeline.templates import RenderError

T = TypeVar("T")

META_KEY = "truncated_columns"  # in `_meta`, where it lists places such as `qa.answer`

_OTHER_TEXT = "\0"


def trace(item: Item, value: T, evaluate: Callable[[Item], T]) -> Cuts:
    """The places that truncated text made in `value`, which `evaluate` gave for the item."""
    cuts: Cuts = {}
    for reason in _reasons(item):
        try:
            places = list(_differences(value, evaluate(_without(item, reason))))
        except (RenderError, Ended):
            places = [()]
        for place in places:
            cuts.setdefault(place, reason)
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


def note_in_meta(item: Item) -> None:
    """List the truncated places, unless the steps' `finish_reason`s say the same."""
    if item.cuts and (names := list(map(name_of, item.cuts))) != _truncated_steps(item.meta):
        item.meta[META_KEY] = names


def of_earlier_job(columns: Columns, meta: Columns) -> Cuts:
    """What the `_meta` of an input row says is truncated in it."""
    listed = meta.get(META_KEY) or _truncated_steps(meta)
    cuts: Cuts = {}
    for name in map(str, listed if isinstance(listed, list) else ()):
        keys = [name] if name in columns else name.split(".")
        if keys[0] in columns:
            place = (keys[0], *(int(key) if key.isdecimal() else key for key in keys[1:]))
            cuts[place] = f"{name} is truncated in the input; mend it in the job that wrote it"
    return cuts


def _truncated_steps(meta: Columns) -> list[str]:
    return [
        step
        for step, usage in meta.items()
        if isinstance(usage, dict) and usage.get("finish_reason") in ("length", "repetition")
    ]


def _reasons(item: Item) -> list[str]:
    exchanged = (each for exchange in item.exchanges.values() for each in exchange.cuts.values())
    return list(dict.fromkeys([*item.cuts.values(), *exchanged]))


def _without(item: Item, reason: str) -> Item:
    """A copy that has other text wherever the item's is truncated for that reason."""
    inside = defaultdict[str, Cuts](dict)
    for (column, *inner), why in item.cuts.items():
        inside[str(column)][tuple(inner)] = why
    columns = {name: _replaced(item.columns[name], cuts, reason) for name, cuts in inside.items()}
    exchanges = {}
    for step, exchange in item.exchanges.items():
        messages = _replaced(cast(Value, exchange.messages), exchange.cuts, reason)
        exchanges[step] = replace(exchange, messages=cast(list[Message], messages))
    return replace(item, added=item.added | columns, exchanges=exchanges)


def _replaced(value: Value, cuts: Cuts, reason: str) -> Value:
    for place, why in cuts.items():
        if why == reason:
            value = _with_other_text(value, place)
    return value


def _with_other_text(value: Value, place: Place) -> Value:
    """If the place leads nowhere, as after a validator has renamed a field, all that is left is."""
    match value, place:
        case dict(), (str(key), *inner) if key in value:
            return value | {key: _with_other_text(value[key], tuple(inner))}
        case list(), (int(at), *inner) if at < len(value):
            return [*value[:at], _with_other_text(value[at], tuple(inner)), *value[at + 1 :]]
    return _OTHER_TEXT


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
