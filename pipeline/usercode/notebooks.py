"""What a notebook's function or class rests on. No file holds it, so no file's hash covers it."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum

_CHANGING_METHODS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove"}
    | {"setdefault", "update"}
)
_ADDRESSES = ("ref", "schema_ref", "metadata")  # in a core schema, these differ in each process


def data_read(instructions: list[dis.Instruction], variables: Mapping[str, object]) -> list[object]:
    """The global tables and patterns that a function reads. One that it changes is a log or a
    cache, and is left out."""
    loads = [each for each in instructions if each.opname == "LOAD_GLOBAL"]
    # In `seen[key] = 1` and `seen.add(key)`, the change begins at the same column as the name.
    changes = {_start(each) for each in instructions if _is_change(each)}
    changed = {each.argval for each in loads if _start(each) in changes}
    changed |= {each.argval for each in instructions if each.opname == "STORE_GLOBAL"}
    names = dict.fromkeys(each.argval for each in loads if each.argval not in changed)
    return [value for name in names if _is_data(value := variables.get(name))]


def class_parts(kind: type) -> Iterator[object]:
    """Its constants, or for a pydantic class each field's type, limits, default and validators."""
    if schema := vars(kind).get("__pydantic_core_schema__"):
        return _leaves(schema)
    return _leaves({name: each for name, each in vars(kind).items() if not name.startswith("_")})


def _leaves(value: object) -> Iterator[object]:
    parts: Iterable[object] = ()
    if isinstance(value, dict):
        parts = (pair for pair in value.items() if pair[0] not in _ADDRESSES)
    elif isinstance(value, list | tuple):
        parts = value
    else:
        yield value.value if isinstance(value, Enum) else value
    for part in parts:
        yield from _leaves(part)


def _is_change(instruction: dis.Instruction) -> bool:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.argval in _CHANGING_METHODS
    return instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    place = instruction.positions or dis.Positions()
    return place.lineno, place.col_offset


def _is_data(value: object) -> bool:
    is_array = hasattr(type(value), "__array__")  # as a pandas frame is too
    return is_array or isinstance(value, list | tuple | dict | set | frozenset | re.Pattern)
