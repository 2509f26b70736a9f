"""A preference pair in TRL's two shapes: conversational, and standard, which is text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pipeline.feedback.wording import count
from pipeline.outputs.contents import OutputRow
from pipeline.records.messages import as_objects
from pipeline.records.rows import Parts
from pipeline.records.values import Columns

if TYPE_CHECKING:
    from pipeline.job import Output


def on_pairs_as_text(spec: Output, records: Iterable[OutputRow]) -> Iterator[str]:
    """Says what a job that asks for text loses by it."""
    if spec.conversational is not False:
        return
    losses = Counter(loss for record in records for loss in _lost_as_text(record.parts))
    if lost := [f"{what} of {count(rows, 'pair')}" for what, rows in losses.items()]:
        yield (
            f"With output.conversational: false, a trainer does not get {', or '.join(lost)}. "
            "Take that key out to keep them."
        )


def as_messages(parts: Parts) -> Columns:
    return {name: as_objects(parts[name]) for name in ("prompt", "chosen", "rejected")}


def as_texts(parts: Parts, spec: Output) -> Columns:
    last = {each["role"]: each["content"] for each in (*parts["prompt"], *parts["chosen"])}
    has_system = "system" in last or spec.system is not None
    system: Columns = {"system": last.get("system", "")} if has_system else {}
    return system | {
        "prompt": last.get("user", ""),
        "chosen": last["assistant"],
        "rejected": parts["rejected"][-1]["content"],
    }


def _lost_as_text(parts: Parts) -> Iterator[str]:
    roles = [message["role"] for message in (*parts["prompt"], *parts["chosen"])]
    if "system" in roles:  # it gets a column, which TRL does not read
        yield "the system message"
    if sum(role != "system" for role in roles) > 2:
        yield "the earlier turns"
    if parts.get("tools"):
        yield "the tools"
