"""Putting a new file or folder in an old one's place, so that a reader sees one or the other."""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.system.permissions import copy_permissions

_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write a file that appears only when it is complete, and if `durable`, on the disk.

    It keeps the permissions of the file that it replaces.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if path.exists():
            partial.touch(0o600)
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                copy_permissions(path, partial)
            yield file
        if durable:
            replace_file(partial, path)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_file(file: Path, copy: Path) -> None:
    """A copy with the same permissions and dates, which appears only when it is complete."""
    with file.open("rb") as source, atomic_file(copy) as target:
        copy_permissions(file, Path(target.name))
        shutil.copyfileobj(source, target)
    status = file.stat()
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def link_or_copy(file: Path, copy: Path) -> None:
    """Give a file a second name, which takes no room. On another disk it has to be a copy."""
    try:
        os.link(file.resolve(), copy)
    except OSError:
        copy_file(file, copy)


def replace_file(new: Path, target: Path) -> None:
    sync(new)
    new.replace(target)
    sync(target.parent)


def replace_folder(new: Path, target: Path, old: Path) -> None:
    """Put `new` at `target`, and leave what was there at `old`."""
    for path in (*new.rglob("*"), new):
        sync(path)
    if target.exists():
        new.rename(old)
        if not _exchange(old, target):  # network and FAT file systems cannot
            old.rename(new)
            target.rename(old)
    if new.exists():
        new.rename(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # its fsync leaves the data in the drive's cache
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some file systems cannot sync a folder
                raise
    finally:
        os.close(descriptor)


def _exchange(one: Path, other: Path) -> bool:
    libc, a, b = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(libc, "renamex_np"):
        return bool(libc.renamex_np(a, b, _EXCHANGE) == 0)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return False
