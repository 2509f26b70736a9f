"""Whether replacing a dataset would lose anything."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pipeline.feedback.wording import count
from pipeline.outputs.authors import Author
from pipeline.outputs.card import CARD
from pipeline.outputs.manifest import Version, digest

_NO_BYTES = hashlib.sha256().hexdigest()
_CHUNK = 2**20


@dataclass(frozen=True, slots=True)
class Loss:
    files: dict[str, str]  # the dataset's digests as it is now
    reason: str  # follows the dataset's name in a sentence


def find_loss(
    path: Path, written: list[Version], draft: Path, new: Version, author: Author
) -> Loss | None:
    """What would be lost if `draft` took the place of `path`, where `written` went before."""
    names = {name for version in written for name in version.files}
    files = {name: digest(path / name) for name in names if (path / name).is_file()}
    if _filled(files) in ({}, _filled(new.files)):
        return None
    if other := author.another_among(name for version in written for name in version.authors):
        return Loss(files, f"was written by {other}")
    same = (each.rows for each in written if _filled(each.files) == _filled(files))
    if (rows := next(same, None)) is not None:
        return _if_larger(files, rows, new)
    rows = sum(_rows(path / name) for name in files if name != CARD)
    if any(version.rows is None for version in written):  # known only by name
        if not rows or all(_begins_with(draft / name, path / name) for name in files):
            return None
        return _if_larger(files, rows, new) or Loss(files, "may hold changes made by hand")
    cards = {None, _NO_BYTES, *(version.files.get(CARD) for version in written)}
    if not rows and files.get(CARD) in cards:  # emptied, and no notes of the user's
        return None
    return Loss(files, "was changed after this job wrote it")


def _if_larger(files: dict[str, str], rows: int, new: Version) -> Loss | None:
    if rows <= (new.rows or 0):
        return None
    return Loss(files, f"had {count(rows, 'row')} to this run's {new.rows:,}")


def _filled(files: dict[str, str]) -> dict[str, str]:
    return {name: each for name, each in files.items() if each != _NO_BYTES}


def _rows(path: Path) -> int:
    with path.open("rb") as file:
        if not file.peek().startswith(b"PAR1"):
            return sum(not line.isspace() for line in file)
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            return pq.read_metadata(file).num_rows
        except (pa.ArrowException, OSError):
            return 1  # damaged, which is not empty


def _begins_with(path: Path, start: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as whole, start.open("rb") as part:
        return all(
            whole.read(len(chunk)) == chunk for chunk in iter(lambda: part.read(_CHUNK), b"")
        )
