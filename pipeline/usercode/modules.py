"""Finds and loads a `module:attribute`, starting from the job's folder."""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from pipeline.feedback.errors import JobError

_NOT_THE_USERS = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))


def beside(name: str, folder: Path) -> Path | None:
    stem = name if name.endswith(".py") or "/" in name else name.replace(".", "/")
    files = (folder / f"{stem.removesuffix('.py')}.py", folder / stem / "__init__.py")
    return next((file for file in files if file.is_file()), None)


def is_users(file: str) -> bool:
    """Whether a file is the user's own, and not a library's."""
    installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    return not (installed or file[0] == "<" or any(map(Path(file).is_relative_to, _NOT_THE_USERS)))


def source_hash(source: bytes) -> str:
    return hashlib.blake2b(source, digest_size=8).hexdigest()


def file_hash(file: Path) -> str | None:
    return source_hash(file.read_bytes()) if os.access(file, os.R_OK) else None


def load(reference: str, folder: Path, file: Path | None, source: bytes | None) -> object:
    """`file` and `source` are those of a module beside the job. Raises `JobError`."""
    name, _, dotted = reference.partition(":")
    try:
        if file is None or source is None:
            module = importlib.import_module(name)
        else:
            module = _execute(file, source, name)
    except BaseException as error:
        if file is None and isinstance(error, ImportError | TypeError):
            raise JobError(f"no module {name}, in {folder} or installed") from None
        raise JobError(f"importing {name} raised {describe(error)}") from None
    try:
        return attribute(module, dotted)
    except AttributeError:
        raise JobError(f"{name} has no {dotted}") from None


def attribute(module: object, dotted: str) -> object:
    return functools.reduce(getattr, dotted.split("."), module)


def describe(error: BaseException) -> str:
    """An exception of the user's code, with the last line that it reached outside libraries."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error!s:.2000}{place}"


@functools.cache  # the tools of one module share its state
def _execute(file: Path, source: bytes, name: str) -> ModuleType:
    """Run the source under a name of its own, so that a file named json.py is found too."""
    module = ModuleType(f"_job_{source_hash(source)}")
    module.__file__ = str(file)
    module.__package__ = name if file.name == "__init__.py" else name.rpartition(".")[0]
    sys.modules[module.__name__] = module  # pydantic and dataclasses look their module up
    exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    return module
