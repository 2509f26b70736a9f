"""A job's input as one stream of rows, whether it comes from files, the hub or a grid."""

from __future__ import annotations

import codecs
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipeline.documents import formats
from pipeline.documents.extractions import Extractions
from pipeline.feedback.errors import JobError, RunError
from pipeline.feedback.wording import count
from pipeline.images.finding import Surroundings
from pipeline.images.kinds import has_image_suffix
from pipeline.inputs import files
from pipeline.inputs.file_rows import Guesses, failure_of, file_rows, row_of
from pipeline.inputs.hub_dataset import HubDataset
from pipeline.inputs.reading import Options, path_as_text
from pipeline.inputs.shuffling import Tick, shuffled
from pipeline.records import Row, values
from pipeline.records.values import Columns, Value
from pipeline.system.stamps import stamp_of

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.job import Input

MAX_TABLE_ROWS = 1_000_000


def open_input(spec: Input, base: Path) -> Source:
    """List the input without reading it. `base` is the job's folder."""
    if spec.dataset and not (base / Path(spec.dataset).expanduser()).exists():
        return _Hub(spec)
    paths = [Path(spec.dataset).expanduser()] if spec.dataset else spec.path
    return _Files(spec, [base / path for path in paths], base) if paths else _Grid(spec)


def read_table(
    path: Path,
    guesses: Guesses,
    encoding: str | None = None,
    extractions: Extractions | None = None,
) -> list[Columns]:
    """A small input, whole. Any broken row refuses it, since templates may draw any row."""
    _check_encoding(encoding)
    table = []
    options = Options(encoding, in_tables=True, extractions=extractions or Extractions())
    found = files.find(path).files
    found.sort(key=lambda file: file.path)
    listed = {path_as_text(file.path): file for file in found}
    for row in file_rows(listed, options, guesses, {}):
        if row.error:
            raise JobError(failure_of(row, {}))
        table.append(row.columns)
        if len(table) > MAX_TABLE_ROWS:
            raise JobError(f"{path}: a table holds at most {MAX_TABLE_ROWS:,} rows")
    if not table:
        raise JobError(f"{path} holds no rows")
    return table


class Source(ABC):
    """Can be read any number of times, with the same rows while `fingerprint` is the same."""

    def __init__(self, spec: Input, name: str, identity: object) -> None:
        if spec.image_folder and not spec.image_folder.is_dir():
            raise JobError(f"`input.image_folder`: {spec.image_folder} is not a folder")
        self.files: dict[str, Path] = {}  # by the name that their rows have for them
        self.places: dict[str, str] = {}  # of the files that rows do not name by their path
        self._image_folder = spec.image_folder
        self._guesses = Guesses()
        self._remarks: list[str] = []
        self._name = name
        self._limit = spec.limit
        self._repeat = spec.repeat
        self._seed = spec.seed
        self._id_column = spec.id
        hashed = [identity, self._limit, self._repeat]
        if self._seed is not None:
            hashed += [self._seed, self._id_column]
        if spec.image_folder:
            hashed.append(str(spec.image_folder))
        self.fingerprint = hashlib.sha256(values.dumps(hashed)).hexdigest()

    @property
    def notices(self) -> list[str]:
        """Complete once the rows have been read."""
        return [*self._remarks, *self._guesses]

    @property
    def documents(self) -> set[str]:
        """The names of the files that are text, or that a reader extracts."""
        return {
            name
            for name, path in self.files.items()
            if not (files.is_table(path) or has_image_suffix(path.name))
        }

    @cached_property
    def real_files(self) -> set[Path]:
        """Its files, wherever links lead."""
        return {file.resolve() for file in self.files.values()}

    def rows(
        self, extractions: Extractions | None = None, tick: Tick | None = None
    ) -> Iterator[Row]:
        """Raises JobError if the input as a whole is unreadable or empty.

        A shuffle reads every row before it gives the first, and calls `tick` meanwhile.
        """
        return islice(self._rounds(extractions or Extractions(), tick), self._limit)

    def schema(self) -> dict[str, pa.DataType]:
        """The Arrow type of each column for which the whole input declares one."""
        return {}

    def structs(self) -> dict[str, list[str]]:
        """The columns that hold Arrow structs, by the file that rows name."""
        return {self._name: _structs(self.schema())}

    def surroundings(self, file: str) -> Surroundings:
        """Where the paths in that file's rows lead. A dataset on the hub has no folder."""
        return self._surroundings([], [])

    def _surroundings(
        self, starts: list[Path], bounds: list[Path], named: Collection[str] = ()
    ) -> Surroundings:
        given = [self._image_folder] if self._image_folder else []
        real = [folder.resolve() for folder in (*given, *bounds)]
        return Surroundings((*given, *starts), tuple(real), named)

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise RunError if the rows may differ from those at the start."""

    def would_read(self, path: Path) -> bool:
        """Whether an output written there would be, or become, part of this input."""
        return False

    @abstractmethod
    def _read(self, extractions: Extractions) -> Iterator[Row]: ...

    def _round(self, extractions: Extractions, tick: Tick | None) -> Iterator[Row]:
        rows = self._read(extractions)
        return rows if self._seed is None else shuffled(rows, self._seed, self._id_column, tick)

    def _rounds(self, extractions: Extractions, tick: Tick | None) -> Iterator[Row]:
        # Whole rounds, so that a job stopped early has covered its input evenly.
        readable = False
        broken = None
        for row in self._round(extractions, tick):
            if row.error:
                broken = broken or row
            else:
                readable = True
            yield row
        if not readable:
            cause = f" that can be read. {failure_of(broken, self.places)}" if broken else ""
            raise JobError(f"{self._name} holds no rows{cause}")
        for _ in range(self._repeat - 1):
            yield from (row for row in self._round(extractions, tick) if not row.error)


class _Files(Source):
    def __init__(self, spec: Input, patterns: Sequence[Path], base: Path) -> None:
        _check_encoding(spec.encoding)
        found = [files.find(pattern, spec) for pattern in patterns]
        by_path = {file.path: file for listing in found for file in listing.files}
        paths = sorted(by_path)
        place_by_path = {path: files.place_of(path, base) for path in paths}
        names = files.names_of(place_by_path)
        self._listed = {names[path]: by_path[path] for path in paths}
        self._stamps = {name: stamp_of(file.path) for name, file in self._listed.items()}
        places = {name: place_by_path[path] for path, name in names.items()}
        self._patterns = patterns
        self._options = Options(
            spec.encoding,
            spec.header,
            pages=spec.pages,
            images=spec.images,
            sheet=spec.sheet,
            timeout=spec.timeout,
        )
        given = [files.place_of(pattern, base) for pattern in patterns]
        identity: list[object] = [given, places, self._stamps, spec.encoding, spec.header]
        readers = {str(files.file_format(path)) for path in by_path if files.is_extracted(path)}
        if spec.pages or readers:
            # A file that lacked its library, or ran out of time, may give rows now.
            identity += [spec.pages, spec.sheet, str(spec.timeout), formats.installed_libraries()]
            identity += sorted(map(formats.revision_of, readers))
        if spec.images or any(file.lists_pictures for file in by_path.values()):
            identity += ["images", spec.images]
        super().__init__(spec, ", ".join(given), identity)
        self.files = {name: file.path for name, file in self._listed.items()}
        self.places = {name: place for name, place in places.items() if name != place}
        self._remarks += [*_on_unused_keys(spec, paths), *_on_skipped(found, base)]

    def schema(self) -> dict[str, pa.DataType]:
        declared: dict[str, list[pa.DataType]] = {}
        for file in self._listed.values():
            types = file.types()
            if types is None:
                return {}
            for name, kind in types.items():
                declared.setdefault(name, []).append(kind)
        agreed = {name: {k for k in kinds if k != "null"} for name, kinds in declared.items()}
        return {name: kinds.pop() for name, kinds in agreed.items() if len(kinds) == 1}

    def structs(self) -> dict[str, list[str]]:
        return {name: _structs(file.types() or {}) for name, file in self._listed.items()}

    def surroundings(self, file: str) -> Surroundings:
        listed = self._listed.get(file)
        if not listed:  # it has left the input since a run that is being reviewed
            return super().surroundings(file)
        start = listed.path.parent if listed.holds_records else listed.root  # as `path` has it
        return self._surroundings([start], [listed.root])

    def check_unchanged(self) -> None:
        for name, file in self._listed.items():
            stamp = stamp_of(file.path)
            if stamp != self._stamps[name]:
                place = self.places.get(name, name)
                raise RunError(
                    f"The input {place} {'changed' if stamp else 'vanished'} during the run. "
                    "Finished rows are safe: run the same command again to go on."
                )

    def would_read(self, path: Path) -> bool:
        is_listed = path.resolve() in self.real_files
        return is_listed or any(files.would_find(pattern, path) for pattern in self._patterns)

    def _read(self, extractions: Extractions) -> Iterator[Row]:
        options = replace(self._options, extractions=extractions)
        return file_rows(self._listed, options, self._guesses, self.places, len(self._listed) == 1)


class _Grid(Source):
    """Every combination of some values. With none, that is one empty row."""

    def __init__(self, spec: Input) -> None:
        self._grid = cast(dict[str, list[Value]], spec.grid)
        super().__init__(spec, "grid" if self._grid else "repeat", self._grid)
        self._folder = spec.folder

    def surroundings(self, file: str) -> Surroundings:
        cells = (cell for axis in self._grid.values() for cell in axis)
        named = {cell for cell in cells if isinstance(cell, str)}
        return self._surroundings([self._folder], [self._folder], named)

    def _read(self, extractions: Extractions) -> Iterator[Row]:
        for number, cells in enumerate(product(*self._grid.values()), 1):
            yield Row(dict(zip(self._grid, cells, strict=True)), self._name, number)


class _Hub(Source):
    def __init__(self, spec: Input) -> None:
        self._dataset = HubDataset(str(spec.dataset), spec.config, spec.split)
        identity = [spec.dataset, spec.config, spec.split, self._dataset.revision]
        super().__init__(spec, str(spec.dataset), identity)

    def schema(self) -> dict[str, pa.DataType]:
        return self._dataset.types()

    def _read(self, extractions: Extractions) -> Iterator[Row]:
        return (row_of(content, self._name, line) for line, content in self._dataset.entries())


def _on_unused_keys(spec: Input, paths: list[Path]) -> Iterator[str]:
    kinds = set(map(files.file_format, paths))
    if spec.header is not None and kinds.isdisjoint(["csv", "workbook"]):
        yield "`input.header` has no effect, since no input is CSV, TSV or a workbook."
    if spec.sheet and "workbook" not in kinds:
        yield "`input.sheet` has no effect, since no input is a workbook."
    if spec.pages and "text" not in kinds and not any(map(files.is_document, paths)):
        yield "`input.pages` has no effect, since no input is a document."
    if spec.images and "pdf" in kinds and not spec.pages:
        yield "`input.images` gives a PDF no images without `input.pages`."


def _on_skipped(found: list[files.Listing], base: Path) -> Iterator[str]:
    unknown = sorted(path for listing in found for path in listing.unknown)
    if unknown:
        yield (
            f"Skipped {len(unknown):,} input file(s) of unknown format, "
            f"such as {files.place_of(unknown[0], base)}."
        )
    passed_over = sorted(path for listing in found for path in listing.passed_over)
    pictures = [path for path in passed_over if has_image_suffix(path.name)]
    documents = [path for path in passed_over if not has_image_suffix(path.name)]
    if pictures:
        yield (
            f"Found {count(len(pictures), 'picture')} beside other input files, such as "
            f"{files.place_of(pictures[0], base)}. To make a row of each, set `input.images`, "
            f"or name them with a pattern such as *{pictures[0].suffix}."
        )
    if documents:
        yield (
            f"Skipped {count(len(documents), 'document')} beside the pictures, such as "
            f"{files.place_of(documents[0], base)}. To read those too, set `input.images`."
        )


def _structs(types: dict[str, pa.DataType]) -> list[str]:
    return [name for name, kind in types.items() if "struct<" in str(kind)]


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except (LookupError, ValueError):
        raise JobError(
            f"`input.encoding` {encoding!r} is unknown. Try utf-8, cp1252, mac-roman or shift-jis"
        ) from None
