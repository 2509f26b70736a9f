"""Folders that can spoil a night: those that macOS guards, and those that a service syncs."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.job import Job
from pipeline.system.folders import cache_folder

_ICLOUD_DRIVE = "~/Library/Mobile Documents"
_OTHER_CLOUDS = "~/Library/CloudStorage"  # Dropbox, Google Drive and OneDrive
_MAYBE_IN_ICLOUD = ["~/Desktop", "~/Documents"]
_PROTECTED = [*_MAYBE_IN_ICLOUD, "~/Downloads", _ICLOUD_DRIVE, _OTHER_CLOUDS, "/Volumes"]
_SYNCED = "com.apple.file-provider-domain-id"  # an attribute of a synced tree's top folder
_NAME_KEYS = ("name", "dataset")  # each may hold a folder in place of a Hub id


def on_protected_folders(job: Job, program: Path) -> Iterator[str]:
    """What macOS would keep from a run that this program starts in the background."""
    needed = _needed_by(job)
    for folder in _PROTECTED:
        held = [what for what, paths in needed.items() if _holds(folder, *paths)]
        if held:
            yield (
                f"macOS keeps background programs out of {folder}, which holds "
                f"{' and '.join(held)}. Use another folder, or give Full Disk Access to {program} "
                "in System Settings."
            )


def on_synced_checkpoint(run_folder: Path) -> Iterator[str]:
    folder = _synced_folder(run_folder.resolve())
    if folder:
        yield (
            f"The checkpoint is in {folder}, which is synced. A sync service uploads it again and "
            "again, and can damage it or take it off the disk. Set output to a place that is not "
            "synced, and move the dataset and its .run folder there."
        )


def _synced_folder(path: Path) -> str | None:
    folders = [_OTHER_CLOUDS, "~/Dropbox"]
    if not any(part.endswith(".nosync") for part in path.parts):  # iCloud passes these over
        folders.append(_ICLOUD_DRIVE)
        folders += [each for each in _MAYBE_IN_ICLOUD if _holds(each, path) and _is_synced(each)]
    return next((folder for folder in folders if _holds(folder, path)), None)


def _is_synced(folder: str) -> bool:
    if sys.platform == "darwin":  # where Python itself reads no extended attributes
        with suppress(OSError):
            command = ["xattr", "-p", _SYNCED, str(Path(folder).expanduser())]
            return subprocess.run(command, capture_output=True).returncode == 0
    return False


def _needed_by(job: Job) -> dict[str, list[Path]]:
    from huggingface_hub.constants import HF_HUB_CACHE

    given = job.model_dump(exclude_unset=True, warnings=False)
    return {
        "the job": [job.file or job.folder],
        "the folder that it runs in": [Path.cwd()],
        "files that the job names": list(_paths_in(given)),
        "this program": [Path(__file__), Path(sys.prefix), Path(sys.executable)],
        "a cache": [Path(HF_HUB_CACHE), cache_folder()],
    }


def _paths_in(value: object, key: str = "") -> Iterator[Path]:
    match value:
        case dict():
            for name, each in value.items():
                yield from _paths_in(each, name)
        case list():
            for each in value:
                yield from _paths_in(each, key)
        case Path():
            yield value
        case str() if key in _NAME_KEYS and Path(value).is_absolute():
            yield Path(value)


def _holds(folder: str, *paths: Path) -> bool:
    tops = _spellings(os.path.expanduser(folder))  # noqa: PTH111  (Path raises if there is no home)
    places = [place for path in paths for place in _spellings(str(path))]
    return any(place.is_relative_to(top) for place in places for top in tops)


def _spellings(path: str) -> list[Path]:
    """As it is given and with its links followed, and in one case, since a Mac ignores case."""
    return [Path(each.casefold()) for each in (path, os.path.realpath(path))]
