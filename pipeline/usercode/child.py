"""A worker process for one step's code. It answers each call, and says which files it read."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from pipeline.feedback.errors import JobError
from pipeline.records import values
from pipeline.records.calls import merged
from pipeline.system.children import connect_to_parent
from pipeline.usercode import modules
from pipeline.usercode.calling import CallReply, Target
from pipeline.usercode.file_watch import FileWatch, unwatched


def main() -> None:
    connection = connect_to_parent()
    folder, output, sys.path[:], sys.argv[:] = connection.recv()
    sys.path.append(str(folder))  # last, so that a file named json.py shadows nothing
    watch = FileWatch(folder, output)
    sys.addaudithook(watch.audit)
    _report_imports(watch)
    _report_stats(watch)
    targets: dict[str, Target] = {}
    layers: list[values.Columns] = []
    with suppress(EOFError):
        while True:
            action, reference, source, same, others, stretch = values.loads(connection.recv())
            layers[same:] = others
            try:
                if action == "load":
                    with unwatched():  # the module's own source is in each result's key
                        file = modules.beside(reference.partition(":")[0], folder)
                    code = modules.load(reference, folder, file, source)
                    options = merged(layers)
                    watch.note_names_in(options)
                    targets.setdefault(reference, Target(code, reference, options, folder))
                reply = targets[reference].perform(action, merged(layers), stretch)
            except JobError as error:
                reply = CallReply(error=str(error))
            connection.send((reply, watch.take_news()))


def _report_imports(watch: FileWatch) -> None:
    """The user's modules are compiled afresh, since bytecode misses an edit in the same second."""
    get_library_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not modules.is_users(loader.path):
            return get_library_code(loader, name)
        file = Path(loader.path).absolute()
        watch.audit("pipeline.import", (file,))
        return compile(file.read_bytes(), file, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _report_stats(watch: FileWatch) -> None:
    """Code that asks whether a file exists rests on the answer, though it opens nothing."""
    plain_stat = os.stat

    @functools.wraps(plain_stat)
    def stat(
        path: int | str | Path, *, dir_fd: int | None = None, follow_symlinks: bool = True
    ) -> os.stat_result:
        if dir_fd is None:
            watch.audit("pipeline.stat", (path,))
        return plain_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    for functions in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
        functions.add(stat)  # shutil looks it up in these
    os.stat = stat  # type: ignore[assignment]
