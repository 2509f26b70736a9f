"""The names under which pieces and steps keep their answers. `row_names.py` has the rows'.

A sampled answer's key holds the name of its row, so that equal prompts get different draws. That
name is the row's first id. If the id changes, as when `input.id` is set or a paragraph moves the
pieces after it, the row is known again by its content. No two that are present share a name, and
names are only ever added, so an input that comes back gets the names that it had.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby

from pipeline.records import keys
from pipeline.records.values import Value
from pipeline.store.answers import Answers, Piece

Origin = tuple[str, str]  # the name of what is split, and the column that takes its pieces


def of_steps(answers: Answers, signatures: dict[str, str]) -> dict[str, str]:
    """By their labels. A step is known by its signature, or after an edit by its label."""
    by_label_key = keys.digest(["steps", answers.author])
    by_label: dict[str, str] = answers.note(by_label_key).get("names", {})
    names: dict[str, str] = {}
    unknown = {}
    for label, signature in signatures.items():
        key = keys.digest(["step", signature])
        if name := answers.note(key).get("name"):
            names[label] = signature if name in names.values() else name
        else:
            unknown[label] = key
    for label, key in unknown.items():
        choices = by_label.get(label, label), label, signatures[label]
        names[label] = next(name for name in choices if name not in names.values())
        answers.put_note(key, {"name": names[label]})
    if any(by_label.get(label, label) != name for label, name in names.items()):
        answers.put_note(by_label_key, {"names": by_label | names})
    return names


def of_pieces(
    answers: Answers, split: object, row: str, pieces: Iterable[Value], origin: Origin | None
) -> list[str]:
    """What each piece adds to its parent's name: its number, the first time that the row is split.

    A piece that comes later gets a name that none has had, unless all the pieces are new.
    """
    key = keys.digest(["pieces", split])
    known: dict[str, list[str]] = answers.note(key).get("names", {})
    contents = [_content(piece) for piece in pieces]
    is_first = not known
    if is_first and origin:
        known = _names_in_format_2(answers, origin, contents)
    earlier = {content: iter(names) for content, names in known.items()}
    taken: set[str] = set()
    found: dict[int, str] = {}
    for number, content in enumerate(contents):
        for name in earlier.get(content, ()):
            if name not in taken:
                taken.add(name)
                found[number] = name
                break
    unknown = [number for number in range(len(contents)) if number not in found]
    ever_used = {name for names in known.values() for name in names}
    for number in unknown:
        name = str(number)
        while name in taken or (len(unknown) < len(contents) and name in ever_used):
            name = keys.row_id({name: contents[number]})
        taken.add(name)
        found[number] = name
        known.setdefault(contents[number], []).append(name)
    if unknown or is_first:
        answers.put_note(key, {"names": known, "row": row})
    return [found[number] for number in range(len(contents))]


def note_numbers(answers: Answers, pieces: Iterable[Piece], tick: Callable[[], object]) -> None:
    """Format 2 named a piece by its number, and noted none."""
    for _, in_row in groupby(pieces, lambda piece: piece.position):
        tick()
        numbers = defaultdict[Origin, dict[int, str]](dict)
        for piece in in_row:
            for column, value in piece.columns.items():
                if isinstance(value, str):
                    numbers[piece.whole, column][piece.number] = _content(value)
        for origin, contents in numbers.items():
            answers.put_note(keys.digest(["numbers", origin]), {"pieces": sorted(contents.items())})


def _names_in_format_2(
    answers: Answers, origin: Origin, contents: list[str]
) -> dict[str, list[str]]:
    """A piece that was unfinished is taken to have moved with the one before it."""
    earlier = defaultdict[str, list[int]](list)
    for number, content in answers.note(keys.digest(["numbers", origin])).get("pieces", ()):
        earlier[content].append(number)
    # Of equal pieces, which is which is known only if all are there.
    copies = Counter(contents)
    sure = {each: iter(earlier[each]) for each in copies if len(earlier[each]) == copies[each]}
    taken = {number for each in sure for number in earlier[each]}
    names: dict[str, list[str]] = {}
    number = -1
    for content in contents:
        number = next(sure[content]) if content in sure else number + 1
        if content in sure or number not in taken:
            names.setdefault(content, []).append(str(number))
    return names


def _content(piece: Value) -> str:
    return keys.row_id({"": piece})
