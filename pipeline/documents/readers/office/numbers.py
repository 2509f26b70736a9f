"""Excel's numbers as text. Only its format says that a number is a date, a time or a code."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

_CODE = re.compile(r"0+(?:\\?-0+)*")  # such as 00000 or 000-0000
_LITERAL = re.compile(r'"[^"]*"|\[(?![hms]+\])[^]]*\]|[\\_*].', re.IGNORECASE)
# A place for a digit, as in `0.0 m`, or General in another language, such as Standard.
_NOT_A_DATE = re.compile(r"#|^[^dmhys]*0|st[aá]nd|l", re.IGNORECASE)


def number_text(saved: str, number_format: str, counts_from_1904: bool) -> str:
    """Gives the value, whatever the locale and the format in which it is shown."""
    try:
        value = int(saved) if saved.lstrip("-").isdecimal() else float(saved)
    except ValueError:  # such as #N/A
        return saved
    if _is_date(number_format):
        epoch = MAC_EPOCH if counts_from_1904 else WINDOWS_EPOCH
        with suppress(OverflowError, ValueError):  # a number that no date has stays a number
            moment = from_excel(value, epoch, is_timedelta_format(number_format))
            return date_text(moment, number_format)
    if _CODE.fullmatch(number_format) and value % 1 == 0:
        return _code_text(int(value), number_format.replace("\\", ""))
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision, so that 0.1 + 0.2 is 0.3
    return str(value)


def date_text(value: date | time | timedelta, number_format: str) -> str:
    match value:
        case datetime() if value.time() == time() and "h" not in number_format.lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case _:
            return str(value)


@lru_cache
def _is_date(number_format: str) -> bool:
    """openpyxl takes any d, m, h, y or s for a part of one."""
    codes = _LITERAL.sub("", number_format).partition(";")[0]
    return is_date_format(number_format) and not _NOT_A_DATE.search(codes)


def _code_text(value: int, pattern: str) -> str:
    """A postcode keeps its zeros and its hyphen."""
    places = pattern.count("0")
    digits = f"{value:0{places}d}"
    if len(digits) > places or value < 0:
        return digits
    return pattern.replace("0", "{}").format(*digits)
