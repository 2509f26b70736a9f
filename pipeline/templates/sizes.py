"""How large a value is, and how large an expression may make one."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from contextvars import ContextVar
from functools import cached_property
from typing import TypeVar, cast

from jinja2.utils import Namespace

T = TypeVar("T")

# Sizes are in characters.
MAX_CHARACTERS = 16 * 1024**2  # that one template writes
MAX_SIZE = 64 * 1024**2  # of a value that is made
ITEM_SIZE = 32  # for each item of a list, and each field of an object
NESTING_SIZE = 128  # for each list or object within another
MAX_DIGITS = 4300  # Python refuses to print more

_WRAPPING = 1024**2  # what may be put around a value that is over `MAX_SIZE` already
_TOO_LARGE = 10**MAX_DIGITS
_CONTAINERS = (dict, list, tuple, range, Set, ValuesView)


def size_of(value: object, limit: float = math.inf, indent: int = 0) -> int:
    """A part that is shared counts each time, so the count stops once it is over the limit.

    `indent` is added to an item for each level of its depth.
    """
    if isinstance(value, str):
        return len(value)
    size = 0
    item_size = ITEM_SIZE
    nesting_size = 0
    level = [value]
    while level:
        item_size += indent
        below: list[object] = []
        for part in level:
            if isinstance(part, (str, bytes)):
                size += len(part)
            elif isinstance(part, int):
                size += part.bit_length() // 3  # about its digits
            elif isinstance(part, _CONTAINERS):
                size += nesting_size + item_size * len(part)
                if size > limit:
                    return size
                below += part
                if isinstance(part, dict):
                    below += part.values()
            elif isinstance(part, Namespace):
                below.append(part._Namespace__attrs)
        level = below
        nesting_size = NESTING_SIZE
    return size


def _limit_beside(largest: int) -> int:
    """The limit for a value that is made from others. One that was given larger may pass on."""
    return max(MAX_SIZE, largest + _WRAPPING)


def _too_long(limit: int) -> str:
    return f"the value is longer than {limit:,} characters, counting {ITEM_SIZE} or more an item"


def excess_of(items: Sequence[object]) -> str | None:
    """Why these cannot be gathered into one list, if that would be too large."""
    sizes = [size_of(item) for item in items]
    limit = _limit_beside(max(sizes, default=0))
    if sum(sizes) + ITEM_SIZE * len(sizes) > limit:
        return _too_long(limit)
    return None


class Limit:
    """The size of the largest value that one evaluation may make."""

    def __init__(self, columns: dict[str, object]) -> None:
        self._columns = columns

    @cached_property
    def size(self) -> int:
        """The columns are measured only once a value is over `MAX_SIZE`."""
        columns = dict(self._columns)
        if isinstance(columns.get("row"), dict):  # or a column set to `row` would raise the limit
            columns |= cast(dict[str, object], columns.pop("row"))
        return _limit_beside(max(map(size_of, columns.values()), default=0))

    @cached_property
    def sums(self) -> deque[tuple[object, int]]:
        """The last lists that `+` made, with their sizes."""
        return deque(maxlen=4)


LIMIT: ContextVar[Limit] = ContextVar("limit")  # of the evaluation that is under way


def check_size(size: int) -> None:
    if size > MAX_SIZE and size > LIMIT.get().size:
        raise OverflowError(_too_long(LIMIT.get().size))


def measure(value: object, indent: int = 0) -> int:
    """The value's size. Raises `OverflowError` if that is over the limit."""
    size = size_of(value, MAX_SIZE, indent)
    if size > MAX_SIZE:
        size = size_of(value, LIMIT.get().size, indent)
        check_size(size)
    return size


def bounded(value: T) -> T:
    """The value, if all of it is within the limit."""
    if not isinstance(value, (int, float)):
        measure(value)
    return value


def bounded_scalar(value: T) -> T:
    """The value, unless it is too long a text or number. Lists are not looked into."""
    if isinstance(value, (str, bytes)):
        if len(value) > MAX_SIZE:  # which spares every filter a call
            check_size(len(value))
    elif isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise too_many_digits()
    return value


def bounded_items(items: Iterable[T]) -> Iterator[T]:
    """The items, for as long as a list of them would be within the limit."""
    size = 0
    for item in items:
        size += ITEM_SIZE + measure(item)
        check_size(size)
        yield item


def bounded_sum(left: Sequence[object], right: object) -> object:
    """A loop may add to a list again and again, so its size is remembered."""
    sums = LIMIT.get().sums
    known = {id(each): size for each, size in sums}
    size = sum(known.get(id(side)) or measure(side) for side in (left, right))
    check_size(size)
    whole = operator.add(left, right)
    sums.append((whole, size))
    return whole


def too_many_digits() -> OverflowError:
    return OverflowError(f"the number is too large, with more than {MAX_DIGITS:,} digits")


def check_length(characters: int) -> None:
    """For all that one template writes."""
    if characters > MAX_CHARACTERS:
        raise OverflowError(f"the text is longer than {MAX_CHARACTERS:,} characters")
