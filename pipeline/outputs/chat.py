"""A conversation as lines: one for the whole, or one for each of the assistant's turns."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from pipeline.outputs.contents import OutputRow
from pipeline.records import Message, values
from pipeline.records.rows import Meta, Parts, Turn

if TYPE_CHECKING:
    from pipeline.job import Output


def find_examples(spec: Output, records: Iterable[OutputRow]) -> frozenset[bytes]:
    """An exchange that several input rows begin with is a few-shot example, not their history."""
    first_rows: dict[bytes, int] = {}
    examples = set()
    for record in records if spec.each_turn else ():
        source = cast(Meta, record.columns["_meta"])["source"]
        row = hash((source["file"], source["line"]))
        for turn in record.parts["turns"]:
            if turn["given"]:
                opening = _digest(record.parts, turn)
                if first_rows.setdefault(opening, row) != row:
                    examples.add(opening)
    return frozenset(examples)


class ChatLines:
    def __init__(self, spec: Output, examples: Iterable[bytes]) -> None:
        self._field = spec.reasoning_field
        self._seen = set(examples)  # a row's samples all begin with its history; it is written once

    def of(self, parts: Parts) -> Iterator[list[Message]]:
        for turn in parts["turns"]:
            if turn["given"]:
                if (opening := _digest(parts, turn)) in self._seen:
                    continue
                self._seen.add(opening)
            *before, last = parts["messages"][: turn["at"] + 1]
            yield [*before, self._with_reasoning(last, turn["reasoning"])]

    def _with_reasoning(self, message: Message, reasoning: str | None) -> Message:
        if not reasoning:
            return message
        if self._field == "inline":
            return {**message, "content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}
        return cast(Message, {**message, self._field: reasoning})


def _digest(parts: Parts, turn: Turn) -> bytes:
    line = [parts["messages"][: turn["at"] + 1], parts.get("tools")]
    return hashlib.blake2b(values.dumps(line), digest_size=16).digest()
