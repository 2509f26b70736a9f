"""The names under which pieces and steps keep their answers. `row_names.py` has the rows'.

A sampled answer's key holds the name of its row, so that equal prompts get different draws. That
name is the row's first id. If the id changes, as when `input.id` is set or a paragraph moves the
pieces after it, the row is known again by its content. No two that are present share a name, and
names are only ever added, so an input that comes back gets the names that it had.
"""

from __future__ import annotations

from collections.abc import Iterable

from pipeline.records import keys
from pipeline.records.values import Value
from pipeline.store.answers import Answers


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


def of_pieces(answers: Answers, split: object, row: str, pieces: Iterable[Value]) -> list[str]:
    """What each piece adds to its parent's name: its number, the first time that the row is split.

    A piece that comes later gets a name that none has had, unless all the pieces are new.
    """
    key = keys.digest(["pieces", split])
    known: dict[str, list[str]] = answers.note(key).get("names", {})
    contents = [keys.row_id({"": piece}) for piece in pieces]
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
    if unknown:
        answers.put_note(key, {"names": known, "row": row})
    return [found[number] for number in range(len(contents))]
