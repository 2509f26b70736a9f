"""What every format needs of a row: the columns that it writes, their check, and its split."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from pipeline.job import Output
from pipeline.records import Message
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps import truncation
from pipeline.steps.base import Context, Failed, Step, storable
from pipeline.steps.exports.splits import Splitter
from pipeline.steps.exports.turns import check_turns
from pipeline.steps.item import Item
from pipeline.templates import Expression, Template, expression_or_template

T = TypeVar("T")

# A column that shows a reader which rows are truncated.
_MARK = re.compile(r"[\s{]*_meta(\S*finish_reason\S*)?[\s}]*")


class Export(Step):
    """Sets `item.export`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, ("output",), "output")
        self.spec: Output = context.job.output
        self._splitter = Splitter(self)
        self._computed = {
            name: self.compile(expression_or_template, source, "columns", name)
            for name, source in self.spec.computed_columns.items()
        }
        self._takes_truncated = self.spec.keep_truncated or _marks_truncated(self.spec)

    def apply(self, item: Item) -> None:
        split = self._splitter.place(item)
        truncation.note_in_meta(item)
        parts = self.whole(item, self.parts)
        columns = self.whole(item, self._chosen_columns)
        for messages in self.conversations(parts):
            check_turns(messages)
        if self._splitter.needs_claims(item):
            self._splitter.claim(item, split, self.lines(item, parts, columns))
        item.export = {"split": split, "parts": parts}
        if self._computed:
            item.export["columns"] = storable(columns)

    def parts(self, item: Item) -> Parts:
        return {}

    def conversations(self, parts: Parts) -> list[list[Message]]:
        """Those that a trainer will read."""
        return []

    def lines(self, item: Item, parts: Parts, columns: Columns) -> list[Value]:
        """What a model would learn from each line of the row. An id is no part of that."""
        written = columns if self.spec.columns is not None else item.inherited | item.added
        names = ["_meta", "id", "custom_id", self.context.job.input.id or "id"]
        labels = {find_column(written, name) for name in names}
        content = {name: value for name, value in written.items() if name not in labels}
        return [content] if content else []

    def whole(self, item: Item, render: Callable[[Item], T]) -> T:
        """What `render` gives. Raises `Failed` if that has truncated text that nothing marks."""
        written = render(item)
        if not self._takes_truncated:
            for reason in truncation.trace(item, written, render).values():
                raise Failed(f"{reason}. To write such rows, set output.keep_truncated")
        return written

    def _chosen_columns(self, item: Item) -> Columns:
        if not isinstance(self.spec.columns, list):
            return {name: _column(each, item) for name, each in self._computed.items()}
        columns = item.columns
        return {name: columns.get(find_column(columns, name) or name) for name in self.spec.columns}


def _marks_truncated(spec: Output) -> bool:
    """A trainer reads nothing but the messages, so no column marks those."""
    if spec.format in ("chat", "preference"):
        return False
    if spec.format == "openai-batch" or spec.columns is None:
        return True
    return any(map(_MARK.fullmatch, spec.computed_columns.values() or spec.columns))


def _column(written: Expression | Template, item: Item) -> Value:
    """A column that is only renamed is null where a row lacks it, as it is in a list of names."""
    is_renamed = isinstance(written, Expression) and written.reads == [written.source]
    if is_renamed and not find_column([*item.columns, *item.tables, "row"], written.reads[0]):
        return None
    return written.evaluate(item)
