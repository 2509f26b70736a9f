"""Checks a step's `with` against its function's signature, and converts it by the type hints."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints

from pipeline.records.values import Columns, Value


def as_hinted(function: Callable[..., object], options: Columns, folder: Path) -> dict[str, object]:
    """The keyword arguments. Raises `ValueError` if the function would not take them."""
    try:
        # A decorator may supply some of the arguments, or pass them all on.
        outer = inspect.signature(function, follow_wrapped=False)
        inner = inspect.signature(function)
    except (TypeError, ValueError):  # some builtins have none
        return dict(options)
    signature = inner if _takes_any(outer) else outer
    known = list(signature.parameters)[1:]
    for name in options:
        if name not in known and not _takes_any(signature):
            others = f"it takes {', '.join(known)}" if known else "it takes only the row"
            raise ValueError(f"has no option {name}; {others}")
    try:
        outer.bind({}, **options)
    except TypeError as error:
        raise ValueError(f"cannot be called with a row and its options: {error}") from None

    module = sys.modules.get(underlying(function).__module__)
    arguments = {}
    for name, value in options.items():
        hint = signature.parameters[name].annotation if name in known else inspect.Parameter.empty
        arguments[name] = _from_folder(_converted(name, value, hint, module), folder)
    return arguments


def underlying(function: Callable[..., object]) -> Callable[..., object]:
    """Without its decorators and partials."""
    function = inspect.unwrap(function)
    return underlying(function.func) if isinstance(function, functools.partial) else function


def _takes_any(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _converted(name: str, value: Value, hint: object, module: object) -> object:
    if hint is inspect.Parameter.empty:
        return value
    from pydantic import TypeAdapter, ValidationError  # slow to import

    try:
        # One hint at a time, since another may name what is imported only for a type checker.
        holder = SimpleNamespace(__annotations__={name: hint})
        hints = get_type_hints(holder, getattr(module, "__dict__", {}), include_extras=True)
        adapter = TypeAdapter(hints[name])
    except Exception:  # it is nothing that pydantic can check
        return value
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0]
        raise ValueError(f"option {name}: {wanted} (got {value!r:.60})") from None


def _from_folder(value: object, folder: Path) -> object:
    """A path starts beside the job, as its others do."""
    if isinstance(value, list):
        return [_from_folder(each, folder) for each in value]
    return folder / value.expanduser() if isinstance(value, Path) else value
