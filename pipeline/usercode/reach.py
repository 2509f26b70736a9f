"""What a function of the user's may run and refer to, found without calling it."""

from __future__ import annotations

import dis
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from pipeline.usercode import modules
from pipeline.usercode.asking import Ask

_ORIGIN_WORDS = {"id", "source", "file", "line", "input"}


def origin_words(function: object) -> list[str]:
    """Which of the keys of `_meta` that say where a row comes from its code names, if any."""
    start = [function, getattr(function, "__code__", None)]  # a library's is not looked into
    things = (each for thing in start for each in used_by(thing, parts_of, set()))
    words = set()
    for thing in filter(is_constant, things):
        words.update(re.findall(r"\w+", repr(thing)))
    return sorted(words & _ORIGIN_WORDS) if "_meta" in words else []


def may_ask(function: object) -> bool:
    """Whether any code that it may run names `Ask`, or it is a generator."""
    things = list(used_by(function, parts_of, set()))
    codes = (each for each in things if isinstance(each, CodeType))
    names_ask = any("Ask" in code.co_names for code in codes) or any(t is Ask for t in things)
    return names_ask or inspect.isgeneratorfunction(function)


def used_by(
    thing: object, parts: Callable[[object], list[object]], seen: set[int]
) -> Iterator[object]:
    """The user's code that a thing may run, with the constants and modules that it refers to."""
    if is_constant(thing):
        yield thing
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield thing
        for part in parts(thing):
            yield from used_by(part, parts, seen)


def parts_of(thing: object) -> list[object]:
    if isinstance(thing, CodeType):
        return list(thing.co_consts)
    if isinstance(thing, frozenset):
        return [*sorted(map(repr, thing))]
    if isinstance(thing, functools.partial):
        return [thing.func]
    names = ("__func__", "__wrapped__")
    wrapped = [inspect.getattr_static(thing, name, None) and getattr(thing, name) for name in names]
    parts: list[object] = [each for each in wrapped if each]
    if isinstance(thing, FunctionType) and modules.is_users(_file_of(thing)):
        parts += [thing.__code__, thing.__defaults__, sys.modules.get(thing.__module__)]
        parts += _globals_read(thing)
        with suppress(ValueError):  # a cell that is still empty
            parts += filter(callable, (cell.cell_contents for cell in thing.__closure__ or ()))
    elif isinstance(thing, type):
        if _is_users_module(module := sys.modules.get(thing.__module__)):
            members = (each for each in vars(thing).values() if inspect.isroutine(each))
            parts += [module, *members, *thing.__bases__]
    elif not isinstance(thing, ModuleType):
        parts.append(type(thing))
    return parts


def _globals_read(function: FunctionType) -> list[object]:
    """Those that it names: in its own module, and in any of the user's that it reaches."""
    instructions = list(instructions_of(function.__code__))
    written = {each.argval for each in instructions if each.opname == "STORE_GLOBAL"}
    names = dict.fromkeys(each.argval for each in instructions if each.opcode in dis.hasname)
    found: list[object] = []
    for each in instructions:
        if each.opname == "IMPORT_NAME":
            with suppress(Exception):  # the call itself will report it
                spec = importlib.util.find_spec(each.argval.partition(".")[0])
                if spec and spec.has_location and modules.is_users(spec.origin or "<"):
                    found.append(importlib.import_module(each.argval))
    found += [function.__globals__.get(name) for name in names if name not in written]
    searched: set[int] = set()
    for module in found:  # grows, so that `package.module.name` is followed
        if _is_users_module(module) and id(module) not in searched:
            searched.add(id(module))
            found += [vars(module).get(name) for name in names if name not in written]
    return found


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_of(constant)


def _file_of(function: FunctionType) -> str:
    """A notebook's functions have no file, and are the user's."""
    return function.__globals__.get("__file__") or "notebook"


def _is_users_module(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    return module.__name__ == "__main__" or modules.is_users(vars(module).get("__file__") or "<")


def is_constant(value: object) -> bool:
    """A list or a dict is left out, since it is as often a cache or a log."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, bytes)
