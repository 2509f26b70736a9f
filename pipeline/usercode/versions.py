"""Which version of the user's code a job means, so that an edit calls it again.

A result's key has the source of the function's own module. What else it rests on is kept beside it:
the files that it read or imported, and the live objects that a function in this process uses.
"""

from __future__ import annotations

import dis
import functools
import importlib
import importlib.util
import inspect
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from pipeline.job import Job
from pipeline.job.fields import Reference
from pipeline.records import keys
from pipeline.records.invocations import Code
from pipeline.usercode import modules, notebooks


def resolve(reference: str, job: Job) -> Code:
    """Runs none of the code, unless this process has it already."""
    name, _, dotted = reference.partition(":")
    text, file = str(reference), modules.beside(name, job.folder)
    module, imported = sys.modules.get(name), None
    with suppress(AttributeError):
        imported = modules.attribute(module, dotted) if module else None
    origin = getattr(module, "__file__", None)
    if isinstance(reference, Reference):
        live = reference.target
    elif file and origin != str(file):
        live = None
    else:  # a program may have set the module up, or may be the module
        live = imported if not job.file or not origin or name == "__main__" else None
    if live is not None and live != imported:  # a closure, a lambda or a partial
        captured = _hash_or_none(live)
        version = _live_version(live, job) if captured else secrets.token_hex(16)
        key = keys.digest([text, captured])
        return Code(text, job.folder, key, None, live, version, output=job.output.path)
    source = _source(name, dotted, file)
    return Code(
        text,
        job.folder,
        keys.digest([text, source]),
        source if file and isinstance(source, bytes) else None,
        live,
        None if live is None else _live_version(live, job),
        output=job.output.path,
    )


def _source(name: str, dotted: str, file: Path | None) -> bytes | str:
    with suppress(ImportError, AttributeError, OSError, TypeError, ValueError):
        if file:
            return file.read_bytes()
        if name in sys.modules and not hasattr(sys.modules[name], "__file__"):  # a notebook
            return inspect.getsource(modules.attribute(sys.modules[name], dotted))  # type: ignore[arg-type]
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        if origin := spec.origin if spec else getattr(sys.modules.get(name), "__file__", None):
            return Path(origin).read_bytes()
    return ""


def _hash_or_none(value: object) -> str | None:
    """The same in any process, and in any cell of a notebook. None for a lock or a connection."""
    from datasets.fingerprint import Hasher

    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return str(Hasher.hash(value))
    return None


def _live_version(live: object, job: Job) -> str:
    """Files alone would not do: a module may have been edited since it was imported."""
    # Only for `generate`, since the checkpoints of other jobs have versions made without them.
    parts = _parts_and_data if job.has_given_rows else _parts
    return keys.digest(list(_used_by(live, parts, set())))


def _used_by(
    thing: object, parts: Callable[[object], list[object]], seen: set[int]
) -> Iterator[object]:
    """The user's code that a thing may run, with the constants and files that it refers to."""
    if _is_constant(thing):
        yield repr(thing)
    elif id(thing) not in seen:
        seen.add(id(thing))
        if isinstance(thing, ModuleType):
            file = getattr(thing, "__file__", None)
            yield modules.file_hash(Path(file)) if file and modules.is_users(file) else None
        elif isinstance(thing, CodeType):
            yield thing.co_code, thing.co_names
        for part in parts(thing):
            yield from _used_by(part, parts, seen)


def _parts_and_data(thing: object) -> list[object]:
    """With what an edit to another cell of a notebook may have changed."""
    parts = _parts(thing)
    if isinstance(thing, FunctionType) and thing.__module__ == "__main__":
        instructions = list(_instructions(thing.__code__))
        parts += map(_hash_or_none, notebooks.data_read(instructions, thing.__globals__))
    elif isinstance(thing, type) and thing.__module__ == "__main__":
        parts += notebooks.class_parts(thing)
    return parts


def _parts(thing: object) -> list[object]:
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
    instructions = list(_instructions(function.__code__))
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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _file_of(function: FunctionType) -> str:
    """A notebook's functions have no file, and are the user's."""
    return function.__globals__.get("__file__") or "notebook"


def _is_users_module(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    return module.__name__ == "__main__" or modules.is_users(vars(module).get("__file__") or "<")


def _is_constant(value: object) -> bool:
    """A list or a dict is left out, since it is as often a cache or a log."""
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, bytes)
