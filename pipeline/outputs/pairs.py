"""A preference pair in TRL's two shapes: standard, which is text, and conversational."""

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


def choose_shape(spec: Output, records: Iterable[OutputRow]) -> tuple[bool, list[str]]:
    """Whether the dataset is conversational, and notices. TRL judges all rows by the first."""
    if spec.format != "preference" or spec.conversational:
        return bool(spec.conversational), []
    losses = (loss for record in records for loss in _lost_as_text(record.parts))
    if spec.conversational is None:
        return any(losses), []
    lost = [f"{what} of {count(rows, 'pair')}" for what, rows in Counter(losses).items()]
    notice = (
        f"With output.conversational: false, a trainer does not get {', or '.join(lost)}. "
        "Take that key out to keep them."
    )
    return False, [notice] if lost else []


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
