"""From the readers' entries to rows, failed rows and notices, for one file after another."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, file_line
from pipeline.inputs import files
from pipeline.inputs.reading import Guess, Options, Unreadable
from pipeline.records import Row
from pipeline.records.values import Columns
from pipeline.system.extras import MissingExtra, install_command

_BESIDE_TEXT = Guess(
    "read too, so the folder gains rows beyond those of its text files; "
    "for those alone, end `input` in *.md or *.txt"
)
_NO_EXTRA = Guess(
    f"skipped, for lack of the `documents` extra; `{install_command('documents')}` adds it"
)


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
            yield f"{_place(file, line, text)}.{others}"


def file_rows(
    listed: dict[str, files.File], options: Options, guesses: Guesses, alone: bool = True
) -> Iterator[Row]:
    """If files are `alone`, an unreadable one stops the job."""
    with options.extractions.one_pass(sum(files.is_extracted(f.path) for f in listed.values())):
        for label, file in listed.items():
            try:
                for line, content in file.entries(options):
                    if isinstance(content, Guess):
                        guesses.add(content, label, line)
                    else:
                        yield row_of(content, label, line)
            except Unreadable as error:
                row = Row({}, label, error.line, str(error))
                if alone:
                    raise JobError(failure_of(row)) from None
                yield row
            except MissingExtra:
                if not file.is_beside_text:
                    raise
                # The text files are a job in themselves, which needs no extra.
                guesses.add(_NO_EXTRA, label, 0)
            else:
                if file.is_beside_text:
                    guesses.add(_BESIDE_TEXT, label, 0)


def row_of(content: Columns | str, file: str, line: int) -> Row:
    return Row({}, file, line, content) if isinstance(content, str) else Row(content, file, line)


def _place(file: str, line: int, text: str) -> str:
    return f"{file_line(file, line)}: {text}"


def failure_of(row: Row) -> str:
    return _place(row.file, row.line, str(row.error))
