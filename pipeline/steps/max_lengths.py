"""Guesses which strings `maxLength` cut, in an answer whose logits nobody saw.

A server's grammar ends a string at its limit too. Prose that has exactly that length, and no end of
a sentence, is taken to be cut. A code, a date or a hash may well fill its limit, and is left alone.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pipeline.records.requests import FieldPath
from pipeline.records.values import Value
from pipeline.steps.sentences import ends_a_sentence

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

_UNSPACED_WORDS = re.compile(r"[^\W\x00-\x7f]{4}")
_FORM_KEYWORDS = {"enum", "const", "pattern", "format"}


def likely_cut(value: Value, validator: Validator) -> list[FieldPath]:
    """The validator knows which limits apply where, so it is shown each suspect a letter longer."""
    too_long = []
    has_form = []
    for error in _with_causes(validator.iter_errors(_lengthened(value))):
        path = list(error.absolute_path)
        if error.validator in _FORM_KEYWORDS:
            has_form.append(path)
        elif error.validator == "maxLength" and _was_full(error) and path not in too_long:
            too_long.append(path)
    return [path for path in too_long if path not in has_form]


def _is_unfinished_prose(text: str) -> bool:
    has_words = " " in text and text.upper() != text
    return bool(has_words or _UNSPACED_WORDS.search(text)) and not ends_a_sentence(text)


def _lengthened(value: Value) -> Value:
    if isinstance(value, dict):
        return {name: _lengthened(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_lengthened(item) for item in value]
    if isinstance(value, str) and _is_unfinished_prose(value):
        return value + "\0"
    return value


def _was_full(error: ValidationError) -> bool:
    """Whether the string had just the most characters, where nothing else said how many."""
    text = str(error.instance)
    limit = error.validator_value
    schema = error.schema if isinstance(error.schema, dict) else {}
    is_free = schema.get("minLength") != limit and _FORM_KEYWORDS.isdisjoint(schema)
    return is_free and text.endswith("\0") and len(text) - 1 == limit


def _with_causes(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    """An error of `anyOf` or `oneOf` holds those of its options."""
    for error in errors:
        yield error
        yield from _with_causes(error.context or ())
