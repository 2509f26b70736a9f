"""How a value is read as a number, or as true or false. Nothing is guessed."""

from __future__ import annotations

import math
import re
from decimal import Decimal

Number = int | float | Decimal

_WHOLE = re.compile(r"[+-]?\d{1,4000}")  # Python refuses to read many more digits
_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_NO = re.compile(r"""[*"'`]*(no|false)[*"'`.!]*""", re.IGNORECASE)  # also `No.` and `**No**`


def is_null(value: object) -> bool:
    """Whether the value is null, or the NaN that stands for null in a column of floats."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_number(value: object) -> Number | None:
    """The finite number that a value plainly is, such as 9 for `" 9 "`, or else None."""
    if isinstance(value, str):
        text = value.strip()
        if _WHOLE.fullmatch(text):
            return int(text)
        if not _DECIMAL.fullmatch(text):
            return None
        value = float(text)
    if isinstance(value, float | Decimal):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def is_true(value: object) -> bool:
    """Whether `keep`, `when` or `while` takes the value for true."""
    if not isinstance(value, str):
        return not is_null(value) and bool(value)
    text = value.strip()
    return bool(text) and not _NO.fullmatch(text) and as_number(text) != 0
