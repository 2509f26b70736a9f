"""The worker process. It answers each task with batches of parts, and then None or an error."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType

from pipeline.documents.parts import NO_TEXT, Omission, Page, Part, Rejected, Task
from pipeline.system.children import connect_to_parent
from pipeline.system.extras import MissingExtra, install_command

_BATCH_SECONDS = 0.1


def main() -> None:
    connection = connect_to_parent()
    sys.setrecursionlimit(10_000)  # in an old web page, every unclosed <font> nests the rest
    with suppress(EOFError):
        while True:
            task, batch, sent = connection.recv(), [], time.monotonic()
            try:
                for part in parts(task):
                    batch.append(part)
                    if time.monotonic() - sent > _BATCH_SECONDS:
                        connection.send(batch)
                        batch, sent = [], time.monotonic()
            except (Rejected, MissingExtra) as error:
                connection.send(error)
            else:
                connection.send(batch)
                connection.send(None)


def parts(task: Task) -> Iterator[Part]:
    reader, is_empty = _reader(task), True
    try:
        if not task.path.stat().st_size:
            raise Rejected("the file is empty")
        for part in reader.read(task):
            is_empty &= isinstance(part, Omission) or (isinstance(part, Page) and not part.text)
            yield part
    except Rejected:
        raise
    except RecursionError:
        raise Rejected("it is nested too deeply to extract") from None
    except Exception as error:  # each library raises its own kinds, and Python's too
        cause = " ".join(str(error).replace(str(task.path), task.path.name).split())[:200]
        raise Rejected(
            f"damaged, or not a {task.path.suffix} file: {cause or type(error).__name__}"
        ) from None
    if is_empty:
        raise Rejected(NO_TEXT)


def _reader(task: Task) -> ModuleType:
    try:
        return importlib.import_module(f"pipeline.documents.readers.{task.reader}")
    except ImportError as error:
        raise MissingExtra(
            f"Reading {task.path.name} needs the `documents` extra ({error}). "
            f"Run: {install_command('documents')}"
        ) from None
