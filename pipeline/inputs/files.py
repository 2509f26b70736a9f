"""Which files a path, folder or glob stands for, which reader takes each, and what each is called.

Rows get published, so they name no folder from outside the job's.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.documents.formats import READERS
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import public_name
from pipeline.images.kinds import SUFFIXES, has_image_suffix
from pipeline.inputs import csv_rows, extracted_rows, json_rows, picture_rows, reading
from pipeline.inputs.reading import COMPRESSED, Empty, Entry, Options, Unreadable, path_as_text
from pipeline.job.output import IMAGES, PARQUET_COPY
from pipeline.records.values import Value

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.job import Input

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    ".json": "json",
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".arrow"], "arrow"),
    **dict.fromkeys([".txt", ".md", ".markdown"], "text"),
}
_TABLES = {"jsonl", "json", "csv", "arrow"}
# Documents and tables that nothing here reads. Each is a failed row, where other files are skipped.
_TO_CONVERT = {
    **dict.fromkeys([".doc", ".docm", ".odt", ".rtf", ".pages", ".epub"], ".docx or .pdf"),
    **dict.fromkeys([".ppt", ".pptm", ".odp"], ".pptx"),
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], ".xlsx or .csv"),
    **dict.fromkeys([".rst", ".adoc", ".tex", ".eml", ".msg"], ".txt or .md"),
    **dict.fromkeys([".xhtml", ".mhtml", ".mht"], ".html"),
    **dict.fromkeys([".feather", ".avro", ".orc"], ".parquet"),
    **dict.fromkeys([".bz2", ".xz"], ".gz or .zst"),
}
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # of a folder of pictures
_WILDCARD = re.compile(r"[*?[]")
# Hidden files, Office's lock files, archive and Spark leftovers, and this program's run folders
# and kept datasets.
_CLUTTER = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|_SUCCESS|Thumbs\.db|desktop\.ini"
    r"|.*\.(run|kept|reviews\.jsonl)"
)
KNOWN = (
    f"{', '.join(_FORMATS)}, each also as .gz or .zst where it is text, "
    f"and {', '.join([*READERS, *SUFFIXES])}"
)


def file_format(path: Path) -> str | None:
    name = path.name.strip().lower()
    return _FORMATS.get(_suffix(COMPRESSED.sub("", name))) or READERS.get(_suffix(name))


def _suffix(name: str) -> str:
    """Making a `Path` would be most of the work of listing a folder."""
    return os.path.splitext(name)[1]  # noqa: PTH122


def is_table(path: Path) -> bool:
    return file_format(path) in _TABLES


def is_extracted(path: Path) -> bool:
    return file_format(path) in READERS.values()


def is_document(path: Path) -> bool:
    """Whether its rows hold Markdown that was extracted from it."""
    return is_extracted(path) and file_format(path) != "workbook"


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    root: Path  # a text file's `path` column is relative to this
    lists_pictures: bool = False  # whether it is the metadata of a folder of them

    @property
    def name(self) -> str:
        return path_as_text(self.path.relative_to(self.root))

    @property
    def holds_records(self) -> bool:
        """Whether it is a table of any number of rows, and not one document."""
        return is_table(self.path) or file_format(self.path) == "workbook"

    def entries(self, options: Options) -> Iterator[Entry]:
        entries = self._entries(options)
        return map(picture_rows.with_image_column, entries) if self.lists_pictures else entries

    def _entries(self, options: Options) -> Iterator[Entry]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise Unreadable("not a regular file, so it could not be read again to resume")
            match file_format(self.path):
                case "jsonl":
                    yield from json_rows.read_lines(self.path, options)
                case "json":
                    yield from json_rows.read_document(self.path, options)
                case "csv":
                    yield from csv_rows.read(self.path, options)
                case "arrow":
                    from pipeline.inputs import arrow_rows

                    yield from arrow_rows.read(self.path)
                case "workbook":
                    yield from extracted_rows.read_sheet(self.path, options)
                case str(reader) if reader in READERS.values():
                    yield from extracted_rows.read_document(self.path, reader, self.name, options)
                case None if has_image_suffix(self.path.name):
                    yield from picture_rows.read(self.path, self.name, options)
                case None:
                    known = _TO_CONVERT[self.path.suffix.lower()]
                    raise Unreadable(f"this format cannot be read; save it as {known}")
                case _:
                    text = reading.read_document(self.path, options)
                    if not text.strip():
                        raise Empty("the file is empty")
                    page = {"page": None} if options.pages else {}
                    image = {"image": None} if options.images else {}
                    yield 1, {"text": text, "path": self.name, **page, **image}
        except OSError as error:
            raise Unreadable(error.strerror or str(error)) from None

    def types(self) -> dict[str, pa.DataType] | None:
        """The Arrow types that the file declares, or None if its format declares none."""
        if file_format(self.path) != "arrow":
            return None
        from pipeline.inputs import arrow_rows

        try:
            return arrow_rows.types(self.path)
        except (Unreadable, OSError):
            return {}  # it gives no rows


@dataclass(frozen=True, slots=True)
class Listing:
    files: list[File]
    unknown: list[Path] = field(default_factory=list)  # of a format that is not read
    passed_over: list[Path] = field(default_factory=list)  # pictures, or the documents beside them


def find(pattern: Path, spec: Input | None = None) -> Listing:
    if pattern.exists() and not pattern.is_dir():
        if not file_format(pattern) and not has_image_suffix(pattern.name):
            raise JobError(f"{pattern}: the name does not tell the format. Use one of {KNOWN}")
        return Listing([File(pattern, pattern.parent)])
    root, wildcards = _anchor(pattern)
    if not wildcards:
        saved = _saved_dataset(root, spec.split if spec else None)
        if saved:
            return Listing([File(path, root) for path in saved])
    # A pattern such as `**/*` matches both a folder and the files in it.
    found = list({path: None for match in _matches(root, wildcards) for path in _walk(match)})
    found = [path for path in found if not _is_part_of_web_page(path, root)]
    found = _without_copies(found)
    pictures = [path for path in found if has_image_suffix(path.name)]
    if not pictures and not any(map(file_format, found)):
        raise JobError(_nothing_found(pattern, root, wildcards, found))
    others = [path for path in _without_cards(found) if not has_image_suffix(path.name)]
    listing = Listing(
        [File(path, root) for path in others if _holds_rows(path)],
        [path for path in others if not _holds_rows(path)],
    )
    return _with_pictures(listing, [File(path, root) for path in pictures], spec)


def _with_pictures(listing: Listing, pictures: list[File], spec: Input | None) -> Listing:
    """Pictures beside documents are mostly their figures, and beside a table its rows' images."""
    if not pictures:
        return listing
    files = listing.files
    paths = [file.path for file in pictures]
    has_tables = any(file.holds_records for file in files)
    if not any(file_format(file.path) for file in files):
        return replace(listing, files=[*files, *pictures])
    if not spec or not (spec.images or spec.is_image_shown):
        return listing if has_tables else replace(listing, passed_over=paths)
    metadata = [file for file in files if file.path.name.lower() in _METADATA]
    if metadata:
        return replace(listing, files=[replace(file, lists_pictures=True) for file in metadata])
    if spec.images:
        documents = [file for file in files if file.path.name.lower() != "readme.md"]
        return replace(listing, files=[*documents, *pictures])
    if has_tables:
        return replace(listing, passed_over=paths)
    return replace(listing, files=pictures, passed_over=[file.path for file in files])


def _holds_rows(path: Path) -> bool:
    return bool(file_format(path)) or path.suffix.lower() in _TO_CONVERT


def _without_cards(found: list[Path]) -> list[Path]:
    """A README beside nothing but tables is their dataset card."""
    others = [path for path in found if path.name.lower() != "readme.md"]
    formats = set(map(file_format, others)) - {None}
    return others if formats and formats <= _TABLES else found


def _without_copies(found: list[Path]) -> list[Path]:
    """A job's JSONL dataset with images has those as files, and each row again as parquet."""
    folders = {path.parent for path in found if path.suffix == ".jsonl"}
    datasets = [folder for folder in folders if (folder / PARQUET_COPY).is_dir()]
    copies = {folder / name for folder in datasets for name in (PARQUET_COPY, IMAGES)}
    return [path for path in found if copies.isdisjoint(path.parents[:2])] if copies else found


def _is_part_of_web_page(path: Path, root: Path) -> bool:
    """A browser saves the frames and advertisements of `page.html` in `page_files`."""
    return (
        path.parent.name.endswith("_files")
        and path.parent != root
        and file_format(path) == "web"
        and any(
            Path(str(path.parent).removesuffix("_files") + suffix).exists()
            for suffix in (".html", ".htm")
        )
    )


def would_find(pattern: Path, path: Path) -> bool:
    """Whether `find` would list this file, or files in this folder, once it is written."""
    root, wildcards = _anchor(pattern)
    root = root.resolve()
    path = path.resolve()
    if not path.is_relative_to(root):
        return root.is_relative_to(path)
    inside = path.relative_to(root).parts
    if "**" in wildcards:
        return not path.suffix or wildcards[-1] == "**" or path.match(wildcards[-1])
    return all(Path(a.lower()).match(b.lower()) for a, b in zip(inside, wildcards, strict=False))


def _anchor(pattern: Path) -> tuple[Path, tuple[str, ...]]:
    """Split off the part that is literal. A folder may really be called "notes [old]"."""
    for root in (pattern, *pattern.parents):
        if root.exists():
            return root, pattern.relative_to(root).parts
    return Path(), pattern.parts


def _matches(root: Path, wildcards: tuple[str, ...]) -> list[Path]:
    if not wildcards:
        return [root]
    *folders, name = wildcards
    stem, dot, extension = name.rpartition(".")
    if dot and extension.isalnum() and _WILDCARD.search(stem):  # *.csv finds DATA.CSV too
        name = stem + dot + "".join(f"[{c.lower()}{c.upper()}]" for c in extension)
    names = glob.glob("/".join([*folders, name]), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / each for each in names if not any(map(_CLUTTER.fullmatch, Path(each).parts))]


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    real = path.resolve()
    if real not in above:  # links may form a loop
        try:
            children = [child for child in path.iterdir() if not _CLUTTER.fullmatch(child.name)]
        except OSError as error:
            raise JobError(f"{path_as_text(path)}: {error.strerror}") from None
        for child in children:
            yield from _walk(child, above | {real})


def _saved_dataset(folder: Path, split: str | None) -> list[Path]:
    """The Arrow files of a folder that `save_to_disk` wrote, if it is one."""
    try:
        index = folder / "dataset_dict.json"
        if index.is_file():
            folder /= choose_split(json.loads(index.read_bytes())["splits"], split, str(folder))
        elif not (folder / "dataset_info.json").is_file() or not (folder / "state.json").is_file():
            return []
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / each["filename"] for each in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(f"{folder}: this saved dataset is damaged ({error})") from None


def choose_split(splits: list[str], asked: str | None, dataset: str) -> str:
    split = asked or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise JobError(f"{dataset} has no split {split!r}. Set `input.split` to one of {splits}")
    return split


def _nothing_found(pattern: Path, root: Path, wildcards: tuple[str, ...], found: list[Path]) -> str:
    if found or not wildcards:
        return f"{pattern} holds no files that can be read. The formats are {KNOWN}"
    if _WILDCARD.search("".join(wildcards)):
        return f"no file matches {pattern}"
    near = get_close_matches(wildcards[0], [path.name for path in root.glob("*")], 1)
    return f"{pattern} does not exist" + (f". Did you mean {near[0]}?" if near else "")


def place_of(path: Path, base: Path) -> str:
    """Where a file is, for a message: from `base`, unless that is a long way round."""
    is_near = path.absolute().parts[:2] == base.absolute().parts[:2]
    return path_as_text(os.path.relpath(path, base) if is_near else path)


def names_of(places: dict[Path, str]) -> dict[Path, str]:
    """The place of a file in the job's folder, and the name of any other. A repeat is numbered."""
    inside_first = sorted(places, key=lambda path: public_name(places[path]) != places[path])
    counts: Counter[str] = Counter()
    names = {}
    for path in inside_first:
        name = public_name(places[path])
        counts[name] += 1
        names[path] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names


def with_public_sources(meta: Value) -> Value:
    """The `_meta` of another job's row, which an earlier release wrote with a file's whole path."""
    if not isinstance(meta, dict):
        return meta
    meta = dict(meta)
    source = meta.get("source")
    if isinstance(source, dict) and isinstance(source.get("file"), str):
        meta["source"] = source | {"file": public_name(source["file"])}
    if "input" in meta:
        meta["input"] = with_public_sources(meta["input"])
    return meta
