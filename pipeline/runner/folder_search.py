"""Where a job's earlier run folders may be.

A bookmark in the state folder finds one anywhere on this machine. A search near the job finds one
that has no bookmark: it came with the project from elsewhere, or an earlier release made it.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pipeline.job import Job
from pipeline.records import keys
from pipeline.runner.folder_label import Identity
from pipeline.system.atomic import atomic_file
from pipeline.system.folders import state_folder
from pipeline.system.permissions import make_private

_FOLDERS = 2000  # that one search lists, nearest first
_FOLDERS_ABOVE = 50  # where nothing shows that they are part of the project
_ENTRIES = 100_000  # that it reads in all
_ENTRIES_OF_ONE = 2000  # so that a folder of documents does not use them up
_SKIPPED = {"node_modules", "site-packages", "__pycache__"}
# macOS asks the user before a program may look into these.
_GUARDED = {"Desktop", "Documents", "Downloads", "Library", "Movies", "Music", "Pictures"}


def candidates(job: Job) -> list[Path]:
    """Run folders, which may be anyone's."""
    found = list(_bookmarked(job))
    with suppress(OSError):
        found += sorted(job.output.path.parent.glob("*.run"))
    for root, limit in _roots(job).items():
        found += _search(root, limit)
    return list(dict.fromkeys(found))


def bookmark(job: Job, folder: Path) -> None:
    with suppress(OSError):  # a home that cannot be written
        for path in _bookmarks(job):
            make_private(path.parent)
            with atomic_file(path, durable=False) as file:
                file.write(bytes(folder))


def _bookmarked(job: Job) -> Iterator[Path]:
    for path in _bookmarks(job):
        with suppress(OSError):
            yield Path(os.fsdecode(path.read_bytes()))


def _bookmarks(job: Job) -> list[Path]:
    """One outlasts an edit of the job file, and the other a move."""
    content = Identity(job).content
    place = os.fsencode(job.file or job.folder / content)
    return [state_folder() / "run-folders" / name for name in (keys.digest(place.hex()), content)]


def _roots(job: Job) -> dict[Path, int]:
    """The folders to search, and how far. The job's paths show how far up its project reaches."""
    roots = {job.folder.parent: _FOLDERS_ABOVE} if job.file else {}
    for path in (job.output.path, *job.input.path[:1]):
        roots[Path(os.path.commonpath([job.folder, job.folder / path]))] = _FOLDERS
    below_home = {root: n for root, n in roots.items() if not Path.home().is_relative_to(root)}
    return below_home | {job.folder: _FOLDERS}


def _search(root: Path, limit: int) -> Iterator[Path]:
    waiting = deque([root])
    entries_left = _ENTRIES
    for _ in range(limit):
        if not waiting or entries_left <= 0:
            return
        folder = waiting.popleft()
        entries = _entries(folder)
        entries_left -= len(entries)
        for name in sorted(entry.name for entry in entries if _is_folder(entry)):
            if name.endswith(".run"):
                yield folder / name
            elif len(waiting) < limit and not _is_skipped(folder, name):
                waiting.append(folder / name)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _ENTRIES_OF_ONE))
    return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a link that loops
        return entry.is_dir()
    return False


def _is_skipped(parent: Path, name: str) -> bool:
    is_guarded = name in _GUARDED and parent == Path.home()
    return is_guarded or name in _SKIPPED or name.startswith(".")
