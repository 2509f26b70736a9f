"""Writing a job's dataset from its finished rows."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from pipeline.feedback.errors import JobError, RunError
from pipeline.outputs import trainers
from pipeline.outputs.authors import Author
from pipeline.outputs.card import CARD, card
from pipeline.outputs.contents import DatasetInfo, OutputRow
from pipeline.outputs.destination import Destination
from pipeline.outputs.features import Features
from pipeline.outputs.lines import lines_of
from pipeline.outputs.manifest import Version
from pipeline.outputs.writers import Shards, write_jsonl, write_parquet
from pipeline.system.permissions import make_private

if TYPE_CHECKING:
    from pipeline.job import Output


@dataclass(frozen=True, slots=True)
class Written:
    path: Path  # the output, unless a limited run had to leave that alone
    rows: dict[str, int]  # by split
    files: list[Path]
    notices: list[str]


def check_output(spec: Output, run_folder: Path, written: Iterable[Version] = ()) -> None:
    """Raise JobError now for what would stop `write_output` at the end."""
    Destination(spec, run_folder).check(file_names_of(spec), written)


def file_names_of(spec: Output) -> list[str]:
    """The names within the dataset that are known before its rows are. A lone file is "."."""
    splits = ("train", "valid", "test") if spec.split else ("train",)
    return [CARD, *(split + _suffix(spec) for split in splits)] if spec.is_folder else ["."]


def write_output(
    spec: Output,
    records: Iterable[OutputRow],
    info: DatasetInfo,
    run_folder: Path,
    limited: bool = False,
    job_file: Path | None = None,
) -> Written:
    """Replace the dataset, whole or not at all. `records` is read once.

    One that is larger, was changed or is another job's is kept as a copy; or if `limited`, stays
    where it is.
    """
    author = Author(job_file, spec.path.parent)
    destination = Destination(spec, run_folder)
    kept: list[str] = []
    try:
        make_private(run_folder)
        make_private(spec.run_folder)  # two jobs with one output may have a run folder each
        with FileLock(spec.run_folder / "output.lock"), ExitStack() as stack:
            staging = stack.enter_context(destination.staging())
            dataset, shards, notices = _write_staged(spec, records, info, staging)
            version = Version.of(dataset, shards.rows.total(), author.name)
            destination.check(version.files)
            destination.pass_on_permissions(dataset)
            loss = destination.loss(dataset, version, author)
            if loss and limited:
                destination = Destination(spec, run_folder, "limited")
                notices.append(
                    f"{spec.path} {loss.reason}, so it is left as it is. "
                    f"The rows of this limited run are in {destination.path}."
                )
                staging = stack.enter_context(destination.staging())
                dataset = Path(shutil.move(dataset, staging))  # it may be on another disk
                destination.check(version.files)
                loss = destination.loss(dataset, version, author)
            if loss:
                copy = destination.back_up(loss)
                kept.append(f"The earlier {destination.path} {loss.reason}. It is kept as {copy}.")
            destination.publish(dataset, version)
    except (OSError, JobError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        failure = (
            f"Could not write {destination.path}: {cause}. Finished rows are safe: "
            "put that right and run the same command again."
        )
        raise RunError(" ".join([failure, *kept])) from None
    files = [destination.path / name for name in version.files if name != CARD]
    return Written(destination.path, dict(shards.rows), files, notices + kept)


def _write_staged(
    spec: Output, records: Iterable[OutputRow], info: DatasetInfo, staging: Path
) -> tuple[Path, Shards, list[str]]:
    """Returns the file or folder that is the dataset, its shards, and notices."""
    # Trainers look for train.jsonl by that name.
    numbered = spec.is_folder and spec.format not in ("chat", "preference")
    shards = Shards(staging / "dataset", _suffix(spec), numbered)
    shards.folder.mkdir()
    features = Features() if spec.is_folder and spec.format != "parquet" else None
    notices = _write_shards(spec, records, info, shards, features)
    if not spec.is_folder:
        (only := shards.folder / f"train{shards.suffix}").touch()
        return only, shards, notices
    text = card(spec.path.name, spec.format, shards, info, features)
    (shards.folder / CARD).write_bytes(text.encode(errors="replace"))
    return shards.folder, shards, notices


def _write_shards(
    spec: Output,
    records: Iterable[OutputRow],
    info: DatasetInfo,
    shards: Shards,
    features: Features | None,
) -> list[str]:
    lines = lines_of(spec, records, info)
    notices = []
    if spec.format == "parquet":
        names = list(spec.columns or [*info.input_types, *info.step_schemas, "_meta"])
        if mixed := write_parquet(lines, shards, _renamed(info, spec.computed_columns), names):
            notices.append(
                f"Values with no common parquet type were written as text in: {', '.join(mixed)}."
            )
    else:
        write_jsonl(lines, shards, features)
    shards.finalize_names()
    notices += [*trainers.on_columns(spec), *trainers.on_small_splits(spec, shards.rows)]
    if spec.split and shards.rows:
        shares = {"train": 1.0, "valid": spec.split.valid, "test": spec.split.test}
        for split in (name for name, share in shares.items() if share and not shards.rows[name]):
            notices.append(f"No row fell into the {split} split, so it has no file.")
    return notices


def _renamed(info: DatasetInfo, sources: dict[str, str]) -> DatasetInfo:
    """A column that is only renamed keeps its type, and any other has its values' own."""
    if not sources:
        return info
    types, schemas = info.input_types, info.step_schemas
    return replace(
        info,
        input_types={name: types[old] for name, old in sources.items() if old in types},
        step_schemas={name: schemas[old] for name, old in sources.items() if old in schemas},
    )


def _suffix(spec: Output) -> str:
    return ".parquet" if spec.format == "parquet" else ".jsonl"
