"""From the readers' entries to rows, failed rows and notices, for one file after another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, file_line
from pipeline.inputs import files
from pipeline.inputs.reading import Empty, Guess, Options, Unreadable
from pipeline.records import Row
from pipeline.records.values import Columns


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
            yield f"{_at(file, line, text)}.{others}"


def file_rows(
    listed: dict[str, files.File],
    options: Options,
    guesses: Guesses,
    places: Mapping[str, str],
    alone: bool = True,
) -> Iterator[Row]:
    """`listed` is by the name that rows give, and `places` has any other that a message should.

    An unreadable document is one failed row, unless files are `alone` or it has given rows already.
    An unreadable table stops the job, since one failed row would stand for any number of lost ones.
    """
    with options.extractions.one_pass(sum(files.is_extracted(f.path) for f in listed.values())):
        for name, file in listed.items():
            place = places.get(name, name)
            has_rows = False
            try:
                for line, content in file.entries(options):
                    if isinstance(content, Guess):
                        guesses.add(content, place, line)
                    else:
                        has_rows = True
                        yield row_of(content, name, line)
            except Unreadable as error:
                loses_rows = file.holds_records and not isinstance(error, Empty)
                if alone or has_rows or loses_rows:
                    raise JobError(_at(place, error.line, str(error))) from None
                yield Row({}, name, error.line, str(error))


def row_of(content: Columns | str, file: str, line: int) -> Row:
    return Row({}, file, line, content) if isinstance(content, str) else Row(content, file, line)


def _at(file: str, line: int, text: str) -> str:
    return f"{file_line(file, line)}: {text}"


def failure_of(row: Row, places: Mapping[str, str]) -> str:
    return _at(places.get(row.file, row.file), row.line, str(row.error))
