"""Writing a job's dataset from its finished rows."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError, RunError
from pipeline.outputs import shapes
from pipeline.outputs.card import card
from pipeline.outputs.destination import Destination
from pipeline.outputs.features import Features
from pipeline.outputs.shapes import DatasetInfo, Record
from pipeline.outputs.writers import Shards, write_jsonl, write_parquet

if TYPE_CHECKING:
    from pipeline.job import Output


@dataclass(frozen=True, slots=True)
class Written:
    rows: dict[str, int]  # by split
    files: list[Path]
    notices: list[str]


def check_output(spec: Output, run_folder: Path) -> None:
    """Raise JobError now for what would stop `write_output` at the end."""
    destination = Destination(spec.path, run_folder)
    splits = ("train", "valid", "test") if spec.split else ("train",)
    names = ["README.md", *(split + _suffix(spec) for split in splits)] if spec.is_folder else [""]
    destination.check([destination.path / name for name in names], spec.is_folder)


def write_output(
    spec: Output, records: Iterable[Record], facts: DatasetInfo, run_folder: Path
) -> Written:
    """Replace the dataset, whole or not at all. `records` is read once."""
    destination = Destination(spec.path, run_folder)
    try:
        with destination.draft() as draft:
            # Trainers look for train.jsonl by that name.
            numbered = spec.is_folder and spec.format not in ("chat", "preference")
            shards = Shards(draft, _suffix(spec), numbered)
            features = Features() if spec.is_folder and spec.format != "parquet" else None
            notices = _write_shards(spec, records, facts, shards, features)
            if spec.is_folder:
                text = card(spec.path.name, spec.format, shards, facts, features)
                (draft / "README.md").write_bytes(text.encode(errors="replace"))
                destination.publish_folder()
                drafted = [file for files in shards.files.values() for file in files]
                files = [spec.path / file.relative_to(draft) for file in drafted]
            else:
                (only := draft / f"train{shards.suffix}").touch()
                destination.publish_file(only)
                files = [spec.path]
    except (OSError, JobError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise RunError(
            f"Could not write {spec.path}: {cause}. Finished rows are safe: "
            "put that right and run the same command again."
        ) from None
    return Written(dict(shards.rows), files, notices)


def _write_shards(
    spec: Output,
    records: Iterable[Record],
    facts: DatasetInfo,
    shards: Shards,
    features: Features | None,
) -> list[str]:
    lines = ((_split(spec, group), line) for group, line in shapes.lines(spec, records, facts))
    notices = []
    if spec.format == "parquet":
        names = spec.columns or [*facts.input_types, *facts.step_schemas, "_meta"]
        if mixed := write_parquet(lines, shards, facts, names):
            notices.append(
                f"Values with no common parquet type were written as text in: {', '.join(mixed)}."
            )
    else:
        write_jsonl(lines, shards, features)
    shards.settle()
    if spec.format == "chat" and {"prompt", "completion"} <= set(spec.columns or ()):
        notices.append("mlx_lm.lora will train on the columns prompt and completion, not messages.")
    if spec.split and shards.rows:
        shares = {"train": 1.0, "valid": spec.split.valid, "test": spec.split.test}
        for split in (name for name, share in shares.items() if share and not shards.rows[name]):
            notices.append(f"No row fell into the {split} split, so it has no file.")
    return notices


def _split(spec: Output, group: str) -> str:
    """By the group's hash alone, so that no row moves when others are added."""
    if not spec.split:
        return "train"
    digest = hashlib.blake2b(group.encode(errors="surrogatepass"), digest_size=8).digest()
    point = int.from_bytes(digest) / 2**64
    # From opposite ends, so that changing one share leaves the other split as it was.
    if point < spec.split.valid:
        return "valid"
    return "test" if 1 - point < spec.split.test else "train"


def _suffix(spec: Output) -> str:
    return ".parquet" if spec.format == "parquet" else ".jsonl"
