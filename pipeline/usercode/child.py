"""A worker process for one step's code. It answers each call, and says which files it imported."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from pipeline.feedback.errors import JobError
from pipeline.records import values
from pipeline.records.invocations import merged
from pipeline.system.children import connect_to_parent
from pipeline.usercode import modules
from pipeline.usercode.calling import CallReply, perform


def main() -> None:
    connection = connect_to_parent()
    folder, sys.path[:], sys.argv[:] = connection.recv()
    sys.path.append(str(folder))  # last, so that a file named json.py shadows nothing
    imported, reported = _watch_imports(folder), None
    targets, layers = dict[str, object](), list[values.Columns]()
    with suppress(EOFError):
        while True:
            action, reference, source, same, others = values.loads(connection.recv_bytes())
            layers[same:] = others
            try:
                if action == "load":
                    targets[reference] = modules.load(reference, folder, source)
                reply = perform(targets[reference], reference, action, merged(layers))
            except JobError as error:
                reply = CallReply(error=str(error))
            connection.send((reply, None if imported == reported else imported))
            reported = dict(imported)


def _watch_imports(folder: Path) -> dict[str, str]:
    """The hash of each of the user's files, as it is imported from now on.

    They are compiled afresh, since cached bytecode misses an edit within the same second.
    """
    imported: dict[str, str] = {}
    get_library_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not modules.is_users(loader.path):
            return get_library_code(loader, name)
        file = Path(loader.path).absolute()
        source = file.read_bytes()
        place = file.relative_to(folder) if file.is_relative_to(folder) else file
        imported[str(place)] = modules.source_hash(source)
        return compile(source, file, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    return imported
