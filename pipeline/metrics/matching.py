"""When an answer is the same as its gold. Both are in JSON's types."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from pipeline import templates
from pipeline.records.values import Value, caseless

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(?![\d,])[^,]*")
_LARGEST = 1e150  # whose square is still a float
_BRACKETS = 200  # text with more could nest deeper than Python recurses


def parsed(value: Value) -> Value:
    """A CSV file can hold a list or an object only as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            if value.count("[") + value.count("{") <= _BRACKETS:
                return json.loads(value, parse_constant=str)
    return value


def is_empty(value: Value) -> bool:
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_missing(gold: Value) -> bool:
    """An object whose fields are all null is a gold: it says that nothing is there to find."""
    return not gold if isinstance(gold, dict) else is_empty(gold)


def as_number(value: Value) -> int | float | None:
    """The number that a template would read, and one such as 1,200 too. A boolean is no number.

    A whole number stays exact, since it may be a long id.
    """
    if isinstance(value, str):
        text = value.strip()
        if _THOUSANDS.fullmatch(text):
            text = text.replace(",", "")
        value = templates.as_number(text) if text.isascii() else None
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > _LARGEST:
        return None
    if isinstance(value, float) and not value.is_integer():
        value = float(f"{value:.15g}")  # so that 0.1 + 0.2 is 0.3
    return int(value) if value == int(value) else value


def normal_form(value: Value) -> str:
    """Equal for values that are the same."""
    if isinstance(value, dict):
        fields = (
            (str(name), normal_form(each)) for name, each in value.items() if each is not None
        )
        return repr(sorted(fields))
    if isinstance(value, list):
        return repr([normal_form(each) for each in value])
    number = as_number(value)
    if number is not None:
        return repr(number)
    return "" if value is None else caseless(str(value).strip())


def matches(gold: Value, answer: Value) -> bool:
    """An object needs only the fields that its gold has: it may also give its reasons, say."""
    if isinstance(gold, dict) and isinstance(answer, dict):
        return all(_field_matches(each, answer.get(name)) for name, each in gold.items())
    return answer is not None and normal_form(gold) == normal_form(answer)


def _field_matches(gold: Value, answer: Value) -> bool:
    """Where the gold's field is null or empty, a value in the answer is an invented one."""
    if is_empty(gold) and is_empty(answer):
        return True
    return not is_missing(gold) and matches(gold, answer)
