"""The user's own Python, named as `module:attribute` and found from the job file."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.feedback.errors import JobError
from pipeline.records import keys


def version(reference: str, folder: Path) -> str:
    """A hash of the module's source, found without running it."""
    name, _, attribute = reference.partition(":")
    source: bytes | str = ""
    with suppress(ImportError, AttributeError, OSError, TypeError, ValueError):
        if file := _beside(name, folder):
            source = file.read_bytes()
        elif name in sys.modules and not hasattr(sys.modules[name], "__file__"):  # a notebook
            source = inspect.getsource(_attribute(sys.modules[name], attribute))
        else:
            spec = None if name in sys.modules else importlib.util.find_spec(name)
            origin = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
            source = Path(origin).read_bytes() if origin else ""
    return keys.digest([reference, source])


def load(reference: str, folder: Path, where: str) -> Any:
    name, _, attribute = reference.partition(":")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a file named json.py shadows nothing
    file = _beside(name, folder)
    try:
        if file is None or getattr(sys.modules.get(name), "__file__", None) == str(file):
            module = importlib.import_module(name)
        else:
            module = _execute(file, file.read_bytes(), name)
    except (Exception, SystemExit) as error:
        if file is None and isinstance(error, ImportError | TypeError):
            raise JobError(f"{where}: no module {name}, in {folder} or installed") from None
        raise JobError(f"{where}: importing {name} raised {describe(error)}") from None
    try:
        return _attribute(module, attribute)
    except AttributeError:
        raise JobError(f"{where}: {name} has no {attribute}") from None


def describe(error: BaseException) -> str:
    """An exception of the user's code, with the last line that it reached outside libraries."""
    package = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, sys.prefix, sys.base_prefix + "/lib", "<"))
    ]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _beside(name: str, folder: Path) -> Path | None:
    stem = name if name.endswith(".py") or "/" in name else name.replace(".", "/")
    files = (folder / f"{stem.removesuffix('.py')}.py", folder / stem / "__init__.py")
    return next((file for file in files if file.is_file()), None)


def _attribute(module: ModuleType, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), module)


@functools.cache
def _execute(file: Path, source: bytes, name: str) -> ModuleType:
    """Run the source under a name of its own, so that an edit or a namesake is never missed."""
    module = ModuleType(f"_job_{keys.digest([str(file), source])}")
    module.__file__ = str(file)
    module.__package__ = name if file.name == "__init__.py" else name.rpartition(".")[0]
    sys.modules[module.__name__] = module  # pydantic and dataclasses look their module up
    exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    return module
