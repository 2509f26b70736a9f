"""The file of a user's verdicts: one line for each row, with its columns as they were shown.

It is an ordinary input too, so a verdict that is changed or undone leaves no line behind.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import file_line, listing
from pipeline.images.held import by_content, images_in, labels_of
from pipeline.inputs.json_rows import read_lines, row_of_line
from pipeline.inputs.reading import MAX_ROW_SIZE, NOT_TEXT, TOO_LONG, Guess, Options, Unreadable
from pipeline.records import Image, keys, values
from pipeline.records.values import Columns
from pipeline.system.atomic import atomic_file, sync

Verdict = Literal["accept", "reject", "edit"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

REJECTED = "rejected in review"  # the reason for which such a row is filtered
INVALID_EDIT = "its edit is not valid"  # the start of the reason for which such a row fails

_DETAILS = "_review"  # the key of a line that holds all but the row and its verdict
_LEFT_OUT = "shared_columns"  # in the `_meta` of a line
_DIGESTS = "image_digests"  # there too, by the names that its columns have for the images
_LONGEST_LABEL = 32  # in characters
_PIECES = re.compile(r"(/\d+)+$")  # at the end of an id
_COPY = re.compile(r"#\d+")  # in the id of an input row that repeats an earlier one


@dataclass(frozen=True, eq=False)
class Review:
    row: Columns  # as it was generated, with its `_meta`, in JSON's types
    verdict: Verdict
    edits: Columns = field(default_factory=dict)  # the new value of each edited column
    regenerate: bool = False
    sampled: bool = False  # whether the row came up in the random sample
    marked: str = ""  # when `regenerate` was asked for, which tells one mark from the next

    @staticmethod
    def of_line(line: Columns) -> Review:
        """Raises ValueError."""
        row = dict(line)
        verdict = str(row.pop("verdict", "")).strip().lower()
        details = row.pop(_DETAILS, None) or {}
        if verdict not in VERDICTS:
            raise ValueError(f"its verdict must be one of {listing(VERDICTS)}")
        if not isinstance(details, dict) or not isinstance(details.get("edits") or {}, dict):
            raise ValueError(f"{_DETAILS} and its edits must be objects")
        if "verdict" in details:
            row["verdict"] = details["verdict"]
        edits = details.get("edits") or {}
        if not _names(row):
            raise ValueError("it has no columns, by which to find its row")
        if unknown := [name for name in edits if name not in _names(row)]:
            raise ValueError(f"it edits {unknown[0]}, which is not one of its columns")
        if (verdict == "edit") != bool(edits):
            raise ValueError(f"the verdict edit goes with new values under {_DETAILS}.edits")
        flags = bool(details.get("regenerate")), bool(details.get("sampled"))
        return Review(row, verdict, edits, *flags, str(details.get("marked") or ""))

    @property
    def mark_key(self) -> str:
        """Of the checkpoint's note that a run has generated the row again."""
        return keys.digest(["regenerated", self.row, self.marked])

    @property
    def line(self) -> Columns:
        given: Columns = {
            "edits": self.edits,
            "regenerate": self.regenerate,
            "sampled": self.sampled,
            "marked": self.marked,
        }
        details: Columns = {key: value for key, value in given.items() if value}
        if "verdict" in self.row:  # a judge's, which must not pass for the user's
            details["verdict"] = self.row["verdict"]
        # A row that was read from such a file has the details of another verdict.
        row = {name: value for name, value in self.row.items() if name != _DETAILS}
        return row | {"verdict": self.verdict} | ({_DETAILS: details} if details else {})


class Reviews:
    """Call `refresh` to read the file, and again to see what another process has written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: tuple[int, ...] | None = None
        self._may_append = False  # another program may have saved it in another encoding
        self._index([])

    def __iter__(self) -> Iterator[Review]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def version(self) -> str:
        return keys.digest([each.line for each in self])

    def of(self, row: Columns, seen: Iterable[Image] = ()) -> Review | None:
        """The latest verdict on this content. `seen` are the images that a model was shown."""
        row = _with_digests(row, seen)
        return max(self._all_of(row), key=self._numbers.__getitem__, default=None)

    def of_earlier(self, row: Columns) -> Review | None:
        """For a row that has no verdict: the latest on what it held before."""
        return self._by_id.get(_identity(row))

    def refresh(self) -> None:
        """Raises `JobError`."""
        if self._stamp != _stamp(self.path):
            with self._locked():
                pass

    def put(self, review: Review) -> None:
        """In place of any verdict on the same content. It is on the disk when this returns."""
        _check_readable(review)
        with self._locked():
            replaced = self._all_of(review.row)
            if replaced or not self._may_append:
                self._rewrite([*(each for each in self if each not in replaced), review])
            else:
                self._append(review)

    def remove(self, row: Columns) -> None:
        with self._locked():
            if removed := self._all_of(row):
                self._rewrite([each for each in self if each not in removed])

    def _all_of(self, row: Columns) -> list[Review]:
        found = []
        for (names, has_digests), reviews in self._by_columns.items():
            if all(name in row for name in names):
                # A line that was written by hand knows an image only by its name.
                content = _content(row, names, _digests(row) if has_digests else {})
                found += [each for each in reviews.get(content, ()) if _is_same_copy(each.row, row)]
        found = [each for each in found if _has_same_images(each.row, row)]
        return [each for each in found if not _has_new_text(each.row, row)]

    def _index(self, reviews: Iterable[Review]) -> None:
        self._numbers: dict[Review, int] = {}
        self._by_columns: dict[tuple[tuple[str, ...], bool], dict[str, list[Review]]] = {}
        self._by_id: dict[tuple[str, str] | None, Review] = {}
        for review in reviews:
            self._add(review)

    def _add(self, review: Review) -> None:
        self._numbers[review] = len(self._numbers)
        names = _names(review.row)
        digests = _digests(review.row)
        reviews = self._by_columns.setdefault((names, bool(digests)), {})
        reviews.setdefault(_content(review.row, names, digests), []).append(review)
        if identity := _identity(review.row):
            self._by_id[identity] = review

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """With the file as it is now. The lock is on its folder, since the file is replaced."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path.resolve().parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                if self._stamp != _stamp(self.path):
                    self._index(list(self._read()))
                    self._may_append = False
                    self._stamp = _stamp(self.path)
                yield
            finally:
                os.close(folder)
        except OSError as error:
            raise JobError(f"{self.path}: {error.strerror}") from None

    def _read(self) -> Iterator[Review]:
        """A line that cannot be read stops the job, since the row that it rejects would be kept."""
        number = 0
        try:
            for number, line in read_lines(self.path, Options()) if self.path.exists() else ():  # noqa: B007
                if line == NOT_TEXT:  # whose advice is for an input
                    raise ValueError("not UTF-8; save the file with that encoding")
                if isinstance(line, str):
                    raise ValueError(line)
                if not isinstance(line, Guess):
                    yield Review.of_line(line)
        except Unreadable as error:
            raise JobError(f"{file_line(str(self.path), error.line)}: {error}") from None
        except ValueError as error:
            raise JobError(f"{file_line(str(self.path), number)}: {error}") from None

    def _append(self, review: Review) -> None:
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            line = _encoded(review)
            if file.write(line) < len(line):
                file.truncate(size)
                raise JobError(f"{self.path}: the disk is full")
        sync(self.path)
        self._add(review)
        self._stamp = _stamp(self.path)

    def _rewrite(self, reviews: list[Review]) -> None:
        with atomic_file(self.path.resolve()) as file:
            file.writelines(map(_encoded, reviews))
        self._index(reviews)
        self._may_append = True
        self._stamp = _stamp(self.path)


def read_reviews(path: Path | None) -> Reviews:
    """A job with no file for them has none. Raises `JobError`."""
    reviews = Reviews(path or Path(os.devnull))
    if path:
        reviews.refresh()
    return reviews


def is_lost_to_verdict(reason: str | None) -> bool:
    return bool(reason and reason.startswith((REJECTED, INVALID_EDIT)))


def as_shown(row: Columns, shared: Collection[str], seen: Iterable[Image] = ()) -> Columns:
    """What a line holds of a row. Each piece would repeat the large columns that are `shared`."""
    row = _with_digests(row, seen)
    own: Columns = values.plain({name: row[name] for name in row if name not in shared})
    return own | {"_meta": _meta(own) | {_LEFT_OUT: list(shared)}} if shared else own


def _check_readable(review: Review) -> None:
    """A line that could not be read back would stop every run, and the review too."""
    line = values.to_json(review.line)
    read = TOO_LONG if len(line) >= MAX_ROW_SIZE else row_of_line(line, "utf-8")
    if isinstance(read, str):
        raise JobError(f"This verdict could not be read back: {read}.")


def _encoded(review: Review) -> bytes:
    return f"{values.to_json(review.line)}\n".encode()


def _stamp(path: Path) -> tuple[int, ...] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _names(row: Columns) -> tuple[str, ...]:
    return tuple(sorted(row.keys() - {"_meta", _DETAILS}))


def _content(row: Columns, names: tuple[str, ...], digests: dict[str, str]) -> str:
    shown = by_content(values.plain([row[name] for name in names]), digests)
    return keys.digest(values.canonical(values.comparable(shown)))


def _with_digests(row: Columns, seen: Iterable[Image]) -> Columns:
    """A line has only the names of a row's images, which say nothing of what they show."""
    digests = labels_of([*images_in(row), *seen])
    return row | {"_meta": _meta(row) | {_DIGESTS: digests}} if digests else row


def _digests(row: Columns) -> dict[str, str]:
    digests = _meta(row).get(_DIGESTS)
    return {name: str(each) for name, each in digests.items()} if isinstance(digests, dict) else {}


def _has_same_images(shown: Columns, row: Columns) -> bool:
    """No column need name one, as when an expression makes its path."""
    return set(_digests(shown).values()) <= set(_digests(row).values())


def _meta(row: Columns) -> Columns:
    meta = row.get("_meta")
    return meta if isinstance(meta, dict) else {}


def _identity(row: Columns) -> tuple[str, str] | None:
    meta = _meta(row)
    if "id" not in meta:
        return None
    sample = values.comparable(meta.get("sample", 0))  # another program may have saved it as 0.0
    return str(meta["id"]), str(sample)


def _has_new_text(shown: Columns, row: Columns) -> bool:
    """Whether a model has since written more than a label, which the user cannot have judged."""
    if not _identity(shown):  # the line was written by hand, and may leave out any column
        return False
    new_steps = (_meta(row).keys() - _meta(shown).keys()) & row.keys()
    return any(len(values.to_json(row[step])) > _LONGEST_LABEL for step in new_steps - shown.keys())


def _is_same_copy(shown: Columns, row: Columns) -> bool:
    """Of equal rows, one may be rejected as a duplicate. The rest of an id may have changed."""
    ours = _identity(shown)
    if not ours:
        return True
    theirs = _identity(row)
    if not theirs or _LEFT_OUT in _meta(shown):  # only the id tells which document it was of
        return ours == theirs
    if _PIECES.sub("", ours[0]) == _PIECES.sub("", theirs[0]):  # they are of one input row
        return ours == theirs
    return ours[1] == theirs[1] and _COPY.findall(ours[0]) == _COPY.findall(theirs[0])
