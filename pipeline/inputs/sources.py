"""A job's input as one stream of rows, whether it comes from files, the hub or a grid."""

from __future__ import annotations

import codecs
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipeline.feedback.errors import JobError, RunError
from pipeline.feedback.wording import count
from pipeline.inputs import files
from pipeline.inputs.hub_dataset import HubDataset
from pipeline.inputs.reading import Guess, Options, Unreadable
from pipeline.records import Row, values
from pipeline.records.values import Columns, Value

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.job import Input

MAX_TABLE_ROWS = 1_000_000


class Guesses:
    """What the readers guessed: each kind once, with its first place and how many more it has."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, int]] = {}

    def add(self, guess: Guess, file: str, line: int) -> None:
        self._places.setdefault(guess.text, {}).setdefault(file, line)

    def __iter__(self) -> Iterator[str]:
        for text, lines in self._places.items():
            file, line = next(iter(lines.items()))
            others = (
                f" Likewise in {count(len(lines) - 1, 'other file')}." if len(lines) > 1 else ""
            )
            yield f"{file}:{line}: {text}.{others}"


def open_input(spec: Input, base: Path) -> Source:
    """List the input without reading it. Rows name their file relative to `base`."""
    if spec.dataset and not (base / Path(spec.dataset).expanduser()).exists():
        return _Hub(spec)
    paths = [Path(spec.dataset).expanduser()] if spec.dataset else spec.path
    return _Files(spec, [base / path for path in paths], base) if paths else _Grid(spec)


def read_table(path: Path, guesses: Guesses, encoding: str | None = None) -> list[Columns]:
    """A small input, whole. Any broken row refuses it, since templates may draw any row."""
    _check_encoding(encoding)
    table, options = [], Options(encoding, in_tables=True)
    for file in sorted(files.find(path)[0], key=lambda file: file.path):
        for row in _file_rows(file, str(file.path), options, guesses):
            if row.error:
                raise JobError(_place(row))
            table.append(row.columns)
            if len(table) > MAX_TABLE_ROWS:
                raise JobError(f"{path}: a table holds at most {MAX_TABLE_ROWS:,} rows")
    if not table:
        raise JobError(f"{path} holds no rows")
    return table


class Source(ABC):
    """Can be read any number of times, with the same rows while `fingerprint` is the same."""

    def __init__(self, spec: Input, name: str, identity: object) -> None:
        self.files: list[Path] = []
        self._guesses = Guesses()
        self._remarks: list[str] = []
        self._name, self._limit, self._repeat = name, spec.limit, spec.repeat
        self.fingerprint = hashlib.sha256(
            values.dumps([identity, self._limit, self._repeat])
        ).hexdigest()

    @property
    def notices(self) -> list[str]:
        """Complete once the rows have been read."""
        return [*self._remarks, *self._guesses]

    def rows(self) -> Iterator[Row]:
        """Raises JobError if the input as a whole is unreadable or empty."""
        return islice(self._rounds(), self._limit)

    def schema(self) -> dict[str, pa.DataType]:
        """The Arrow type of each column for which the whole input declares one."""
        return {}

    def structs(self) -> dict[str, list[str]]:
        """The columns that hold Arrow structs, by the file that rows name."""
        return {self._name: _structs(self.schema())}

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise RunError if the rows may differ from those at the start."""

    def would_read(self, path: Path) -> bool:
        """Whether an output written there would be, or become, part of this input."""
        return False

    @abstractmethod
    def _read(self) -> Iterator[Row]: ...

    def _rounds(self) -> Iterator[Row]:
        # Whole rounds, so that a job stopped early has covered its input evenly.
        readable, broken = False, None
        for row in self._read():
            readable, broken = readable or not row.error, broken or (row if row.error else None)
            yield row
        if not readable:
            cause = f" that can be read. {_place(broken)}" if broken else ""
            raise JobError(f"{self._name} holds no rows{cause}")
        for _ in range(self._repeat - 1):
            yield from (row for row in self._read() if not row.error)


class _Files(Source):
    def __init__(self, spec: Input, patterns: Sequence[Path], base: Path) -> None:
        _check_encoding(spec.encoding)
        found = [files.find(pattern, spec.split) for pattern in patterns]
        by_path = {file.path: file for listed, _ in found for file in listed}
        self._listed = {_label(path, base): by_path[path] for path in sorted(by_path)}
        self._stamps = {label: _stamp(file.path) for label, file in self._listed.items()}
        self._patterns, self._options = patterns, Options(spec.encoding, spec.header)
        names = [_label(pattern, base) for pattern in patterns]
        super().__init__(spec, ", ".join(names), [names, self._stamps, spec.encoding, spec.header])
        self.files = sorted(by_path)
        if spec.header is not None and "csv" not in map(files.file_format, self.files):
            self._remarks.append("`input.header` has no effect, since no input is CSV or TSV.")
        if skipped := sorted(path for _, unknown in found for path in unknown):
            self._remarks.append(
                f"Skipped {len(skipped):,} input file(s) of unknown format, "
                f"such as {_label(skipped[0], base)}."
            )

    def schema(self) -> dict[str, pa.DataType]:
        declared: dict[str, list[pa.DataType]] = {}
        for file in self._listed.values():
            if (types := file.types()) is None:
                return {}
            for name, kind in types.items():
                declared.setdefault(name, []).append(kind)
        agreed = {name: {k for k in kinds if k != "null"} for name, kinds in declared.items()}
        return {name: kinds.pop() for name, kinds in agreed.items() if len(kinds) == 1}

    def structs(self) -> dict[str, list[str]]:
        return {label: _structs(file.types() or {}) for label, file in self._listed.items()}

    def check_unchanged(self) -> None:
        for label, file in self._listed.items():
            if (stamp := _stamp(file.path)) != self._stamps[label]:
                raise RunError(
                    f"The input {label} {'changed' if stamp else 'vanished'} during the run. "
                    "Finished rows are safe: run the same command again to go on."
                )

    def would_read(self, path: Path) -> bool:
        target = path.resolve()
        return any(files.would_find(pattern, path) for pattern in self._patterns) or any(
            file.resolve() == target for file in self.files
        )

    def _read(self) -> Iterator[Row]:
        for label, file in self._listed.items():
            yield from _file_rows(file, label, self._options, self._guesses, len(self._listed) == 1)


class _Grid(Source):
    """Every combination of some values. With none, that is one empty row."""

    def __init__(self, spec: Input) -> None:
        self._grid = cast(dict[str, list[Value]], spec.grid)
        super().__init__(spec, "grid" if self._grid else "repeat", self._grid)

    def _read(self) -> Iterator[Row]:
        for number, cells in enumerate(product(*self._grid.values()), 1):
            yield Row(dict(zip(self._grid, cells, strict=True)), self._name, number)


class _Hub(Source):
    def __init__(self, spec: Input) -> None:
        self._dataset = HubDataset(str(spec.dataset), spec.config, spec.split)
        identity = [spec.dataset, spec.config, spec.split, self._dataset.revision]
        super().__init__(spec, str(spec.dataset), identity)

    def schema(self) -> dict[str, pa.DataType]:
        return self._dataset.types()

    def _read(self) -> Iterator[Row]:
        return (_row(content, self._name, line) for line, content in self._dataset.entries())


def _file_rows(
    file: files.File, label: str, options: Options, guesses: Guesses, alone: bool = True
) -> Iterator[Row]:
    try:
        for line, content in file.entries(options):
            if isinstance(content, Guess):
                guesses.add(content, label, line)
            else:
                yield _row(content, label, line)
    except Unreadable as error:
        row = Row({}, label, error.line, str(error))
        if alone:
            raise JobError(_place(row)) from None
        yield row


def _structs(types: dict[str, pa.DataType]) -> list[str]:
    return [name for name, kind in types.items() if "struct<" in str(kind)]


def _row(content: Columns | str, file: str, line: int) -> Row:
    return Row({}, file, line, content) if isinstance(content, str) else Row(content, file, line)


def _place(row: Row) -> str:
    return f"{row.file}:{row.line}: {row.error}" if row.line else f"{row.file}: {row.error}"


def _label(path: Path, base: Path) -> str:
    near = path.absolute().parts[:2] == base.absolute().parts[:2]
    return files.printable(os.path.relpath(path, base) if near else path)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except (LookupError, ValueError):
        raise JobError(
            f"`input.encoding` {encoding!r} is unknown. Try utf-8, cp1252, mac-roman or shift-jis"
        ) from None
