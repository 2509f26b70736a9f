"""Which of `train`, `valid` and `test` a row goes to, such that nothing held out is trained on."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from os.path import commonpath
from pathlib import Path

from pipeline.images.held import with_images
from pipeline.images.kinds import has_image_suffix
from pipeline.inputs.files import file_format, is_table
from pipeline.job.output import Output, Split
from pipeline.outputs import MANIFEST, written_outputs
from pipeline.records import values
from pipeline.records.values import Columns, Value
from pipeline.steps.base import Filtered, Pending, Step
from pipeline.steps.item import Item
from pipeline.templates import expression_or_template

# In `_meta`, for a later job. Each is written only where that job could not tell it otherwise.
GROUP_KEY = "split_group"
HELD_OUT_KEY = "held_out"

_PIECE = re.compile(r"(/\d+)+$")  # as in the id a1/0
_COPY = re.compile(r"#\d+$")  # as in a1#2
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "eval"], "valid"),
    "test": "test",
}


class Splitter:
    def __init__(self, export: Step, output: Output) -> None:
        self._export = export
        self._is_folder = output.is_folder
        self._is_split = bool(output.split)
        self._shares = output.split or Split()
        by = self._shares.by
        self._by = export.compile(expression_or_template, by, "split", "by") if by else None

    def assign(self, item: Item) -> str:
        """Choose the row's split, and note in `_meta` what a later job needs to keep it."""
        group = _group(self._by.evaluate(item)) if self._by else item.origin.group
        if group != group_of(item.meta):
            item.meta[GROUP_KEY] = group
        held_out = self._held_out(item)
        if not self._is_folder:
            if held_out:
                item.meta[HELD_OUT_KEY] = held_out
            return "train"
        if held_out:
            return held_out
        split = split_of(group, self._shares)
        if split != "train" and split in self._input_splits:
            self._export.warn(f"the input has its own {split} split, which is kept", "split")
            return "train"
        return split

    def needs_claims(self, item: Item) -> bool:
        """Whether the dataset may have several splits, and so a line could be in two."""
        may_be_split = self._is_split or self._input_splits or "input" in item.meta
        return bool(self._is_folder and may_be_split)

    def claim(self, item: Item, split: str, lines: Iterable[Value]) -> None:
        """Filter the row if an earlier one has any of its lines in another split of this output.

        Rows finish in any order, so that the engine can group them by prefix. When one turns out
        to be earlier than a row that is kept already, all rows are decided again in a second pass.
        """
        index = self._export.context.index
        hashes = [_hash(line, self._export.number) for line in lines]
        firsts = [index.seen.claim(each, item.sort_key, split) for each in hashes]
        rivals = [(sort_key, other) for sort_key, other in firsts if other != split]
        if any(sort_key > item.sort_key for sort_key, _ in rivals):
            index.facts.walk_again = True
            raise Pending
        if rivals:
            raise Filtered(f"an earlier row has the same line in {rivals[0][1]}")

    def _held_out(self, item: Item) -> str | None:
        """The split in which the input holds the row out."""
        earlier = item.meta.get("input")
        split = earlier.get(HELD_OUT_KEY) if isinstance(earlier, dict) else None
        return str(split) if split in ("valid", "test") else self._held_out_files.get(item.file)

    @cached_property
    def _held_out_files(self) -> Mapping[str, str]:
        return self._export.context.index.facts.held_out

    @cached_property
    def _input_splits(self) -> set[str]:
        return set(self._held_out_files.values())


def split_of(group: str, shares: Split) -> str:
    """By the group's hash alone, so that adding rows moves no other row to another split."""
    name = values.composed(group).encode(errors="surrogatepass")
    digest = hashlib.blake2b(name, digest_size=8).digest()
    point = int.from_bytes(digest) / 2**64
    # From opposite ends, so that changing one share leaves the other split as it was.
    if point < shares.valid:
        return "valid"
    return "test" if 1 - point < shares.test else "train"


def group_of(meta: Columns) -> str | None:
    """The group of a row that a job wrote: that of its source row, through any earlier jobs.

    Where the id would mislead, as `HumanEval/7` does, that job has written the group.
    """
    if isinstance(group := meta.get(GROUP_KEY), str):
        return group
    earlier = meta.get("input")
    if isinstance(earlier, dict) and (group := group_of(earlier)):
        return group
    name = meta.get("id")
    source = meta.get("source")
    if not (isinstance(name, str) and isinstance(source, dict) and "file" in source):
        return None
    name = _PIECE.sub("", name)
    return name if source["file"] in ("grid", "repeat") else _COPY.sub("", name)


def group_by_prompt(columns: Columns) -> str | None:
    """Where a job wrote no `_meta`, the samples of one source row are known by their prompt."""
    prompt = columns.get("prompt") or columns.get("messages")
    if isinstance(prompt, list):
        asked = (each for each in prompt if isinstance(each, dict) and each.get("role") == "user")
        prompt = next(asked, {}).get("content")
    if prompt and columns.get("images"):  # many images are asked about in the same words
        prompt = [prompt, columns["images"]]
    return _group(prompt) if prompt else None


def _group(value: Value) -> str:
    """An image's is that of its copies, whatever they are called."""
    return values.to_json(with_images(value, lambda image: image.id))


def job_outputs(files: Mapping[str, Path]) -> list[str]:
    """The names of the input's files that a job wrote, as its run folder beside them shows."""

    @cache
    def written_in(folder: Path) -> set[str]:
        """A run folder is named for only one of its job's outputs."""
        return {name for each in folder.glob("*.run") for name in written_outputs(each)}

    def has_run_folder(output: Path) -> bool:
        names = (output.name, output.stem)
        is_named = any((output.parent / f"{name}.run" / MANIFEST).is_file() for name in names)
        return is_named or output.name in written_in(output.parent)

    tables = {name: file for name, file in files.items() if is_table(file)}
    # The output is the file, its folder, or the folder above its shards.
    return [n for n, file in tables.items() if any(map(has_run_folder, [file, *file.parents[:2]]))]


def held_out_files(files: Mapping[str, Path]) -> dict[str, str]:
    """The split of each, in an input that is a whole dataset. A `test.jsonl` alone is not one."""
    splits = {name: _split_named(file) for name, file in files.items()} | _of_pictures(files)
    if "train" not in splits.values():
        return {}
    return {name: split for name, split in splits.items() if split and split != "train"}


def _split_named(file: Path) -> str | None:
    """As in `test.jsonl`, `gsm_test-00000.parquet` and `test/a.jsonl`."""
    if not is_table(file) and file_format(file) != "workbook":
        return None
    words = re.findall("[a-z]+", file.name.lower())
    named = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return named.pop() if len(named) == 1 else _SPLIT_WORDS.get(file.parent.name.lower())


def _of_pictures(files: Mapping[str, Path]) -> dict[str, str | None]:
    """As in `test/cat/1.jpg`. The first folder tells, since a class may be called `train` too."""
    pictures = {name: file for name, file in files.items() if has_image_suffix(file.name)}
    if len(pictures) < 2:
        return {}
    depth = len(Path(commonpath(list(pictures.values()))).parts)
    return {name: _SPLIT_WORDS.get(file.parts[depth].lower()) for name, file in pictures.items()}


def _hash(line: Value, step: int) -> int:
    content = values.canonical(["line", step, values.comparable(line)])
    digest = hashlib.blake2b(content, digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
