"""Comparisons and arithmetic that give no quiet wrong result for null, or for a number as text."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise

from jinja2.sandbox import SandboxedEnvironment

from pipeline.templates import forecasts, sizes
from pipeline.templates.reading import (
    NULL,
    Number,
    Unfit,
    as_number,
    as_text,
    as_truth,
    is_null,
    not_a_number,
    number,
    printable,
)

Comparison = Callable[[object, object], bool]

_DIGITS = re.compile(r"(\d{1,100})")


def equal(left: object, right: object) -> bool:
    """Two texts are equal only to the letter, but `"5"` equals 5, and `"no"` equals false."""
    if type(left) is type(right):
        return left == right
    return _read_like(left, right) == _read_like(right, left)


def _read_like(value: object, other: object) -> object:
    """The value as the kind of value that the other is, where it plainly is one."""
    if isinstance(value, bytes):
        value = as_text(value) or value
    if not isinstance(value, str) or not isinstance(other, Number) or is_null(other):
        return value
    if isinstance(other, bool) and as_truth(value) is not None:
        return as_truth(value)
    found = as_number(value)
    if found is not None:
        return Decimal(value) if isinstance(other, Decimal) else found
    if _DIGITS.search(value) and not isinstance(other, bool):
        raise not_a_number(value)  # `**5**` may well mean 5, so "not equal" would be a guess
    return value


def is_in(value: object, items: object) -> bool:
    if isinstance(items, Iterator | range):
        items = list(items)
    if isinstance(items, bytes):
        items = str(printable(items))
    if value in items:  # type: ignore[operator]
        return True
    if not isinstance(items, list | tuple):
        return False
    kinds = set(map(type, items))
    if kinds == {type(value)}:  # which spares a long list the slower search
        return False
    # Text that may well be meant for the list's texts need not be a number.
    if isinstance(value, str) and str in kinds and as_number(value) is None:
        return False
    return any(equal(value, item) for item in items)


def _ordering(test: Callable[..., bool]) -> Comparison:
    def compare(left: object, right: object) -> bool:
        if is_null(left) or is_null(right):
            raise Unfit(NULL)
        if isinstance(left, str) and isinstance(right, str):
            return _order_texts(test, left, right)
        if isinstance(left, str) and isinstance(right, Number):
            left = number(left)
        elif isinstance(right, str) and isinstance(left, Number):
            right = number(right)
        return test(left, right)

    return compare


def _order_texts(test: Callable[..., bool], left: str, right: str) -> bool:
    """Order numbers by size and words by the alphabet, unless either could be what is meant."""
    others = [text for text in (left, right) if as_number(text) is None]
    if not others:
        return test(number(left), number(right))
    if len(others) == 1 and not others[0][:1].isdigit():  # 2024-05 may follow 2024, but not n/a
        raise not_a_number(others[0])
    by_alphabet = test(left, right)
    if by_alphabet != test(_with_numbers(left), _with_numbers(right)):  # as for 10/10 and 3/10
        raise not_a_number(others[0])
    return by_alphabet


def _with_numbers(text: str) -> list[str | int]:
    parts = _DIGITS.split(text)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


# By the names that Jinja's parser gives them.
COMPARISONS: dict[str, Comparison] = {
    "eq": equal,
    "ne": lambda left, right: not equal(left, right),
    "lt": _ordering(operator.lt),
    "lteq": _ordering(operator.le),
    "gt": _ordering(operator.gt),
    "gteq": _ordering(operator.ge),
    "in": is_in,
    "notin": lambda value, items: not is_in(value, items),
}
# The tests that make the same comparisons, as in `select("ge", 4)`.
TESTS = {
    test: COMPARISONS[name]
    for name, tests in {
        "eq": ("==", "eq", "equalto"),
        "ne": ("!=", "ne"),
        "lt": ("<", "lt", "lessthan"),
        "lteq": ("<=", "le"),
        "gt": (">", "gt", "greaterthan"),
        "gteq": (">=", "ge"),
        "in": ("in",),
    }.items()
    for test in tests
}


def compare(operands: Sequence[object], names: Sequence[str]) -> bool:
    """Evaluate a chain of comparisons, such as `1 < a <= b`."""
    for name, (left, right) in zip(names, pairwise(operands), strict=True):
        if not COMPARISONS[name](left, right):
            return False
    return True


def calculate(left: object, symbol: str, right: object) -> object:
    if symbol == "%" and isinstance(left, bytes):
        left = printable(left)
    if symbol == "%" and isinstance(left, str) and "%" in left:
        values = printable(sizes.bounded(right))
        sizes.check_size(forecasts.percent_format(left, values))
        return sizes.bounded_scalar(left % values)
    if is_null(left) or is_null(right):
        raise Unfit(NULL)
    if isinstance(left, str) or isinstance(right, str):
        _check_text(left, symbol, right)
    if symbol == "**":
        _check_power(left, right)
    elif symbol == "*":
        _check_repetition(left, right)
    elif symbol == "+" and isinstance(left, (list, tuple)):
        return sizes.bounded_sum(left, right)
    return sizes.bounded_scalar(SandboxedEnvironment.default_binop_table[symbol](left, right))


def _check_text(left: object, symbol: str, right: object) -> None:
    """`+` joins texts and `*` repeats one, so for `"3"` it is unclear what the job means."""
    texts = [side for side in (left, right) if isinstance(side, str)]
    are_numbers = all(as_number(text) is not None for text in texts)
    joins = symbol == "+" and len(texts) == 2
    if (joins or symbol == "*") and not are_numbers:
        return
    advice = "make it a number with | int or | float"
    if symbol == "+":
        advice += ", or join texts with ~"
    if symbol == "*":
        advice += ", or pad a text with .zfill()"
    raise Unfit(f"{texts[0]!r:.60} is text, so {symbol} cannot calculate with it; {advice}")


def _check_power(base: object, exponent: object) -> None:
    """It could take hours to work out a power that is too large."""
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        digits = exponent * Decimal(math.log10(abs(base)))  # a float could overflow
        if digits > sizes.MAX_DIGITS:
            raise sizes.too_many_digits()


def _check_repetition(left: object, right: object) -> None:
    for items, times in (left, right), (right, left):
        if isinstance(times, int) and isinstance(items, str | bytes | list | tuple):
            sizes.check_size(sizes.measure(items) * times)
