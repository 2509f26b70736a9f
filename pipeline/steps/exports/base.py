"""What every format needs of a row: the columns that it writes, their check, and its split."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pipeline.job import Output
from pipeline.records import Message
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps import truncation
from pipeline.steps.base import Context, Ended, Failed, Step, storable
from pipeline.steps.exports.splits import Splitter
from pipeline.steps.exports.turns import check_turns
from pipeline.steps.item import Cuts, Item
from pipeline.templates import Expression, RenderError, Template, expression_or_template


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
        self._labels = ["_meta", "id", "custom_id", context.job.input.id or "id"]
        self._labels += [name for name, each in self._computed.items() if self._is_label(each)]

    def apply(self, item: Item) -> None:
        self.refuse_truncated(item)
        split = self._splitter.assign(item)
        item.meta = truncation.marked(item.meta, item.cuts)
        parts = self.parts(item)
        columns = self._chosen_columns(item)
        for messages in self.conversations(parts):
            check_turns(messages)
        if self._splitter.needs_claims(item):
            self._splitter.claim(item, split, self.lines(item, parts, columns))
        item.export = {"split": split, "parts": parts}
        if self._computed:
            item.export["columns"] = storable(self._with_own_marks(item, columns))

    def parts(self, item: Item) -> Parts:
        return {}

    def texts(self, item: Item) -> object:
        """All that the format itself would write of the row."""
        return self.parts(item)

    def conversations(self, parts: Parts) -> list[list[Message]]:
        """Those that a trainer will read."""
        return []

    def lines(self, item: Item, parts: Parts, columns: Columns) -> list[Value]:
        """What a model would learn from each line of the row. An id is no part of that."""
        written = columns if self.spec.columns is not None else item.inherited | item.added
        labels = {find_column(written, name) for name in self._labels}
        content = {name: value for name, value in written.items() if name not in labels}
        return [content] if content else []

    def refuse_truncated(self, item: Item) -> None:
        """Raises `Failed` if the row would write truncated text, and nothing would mark it."""
        if self.spec.keep_truncated or not truncation.is_affected(item):
            return
        cuts: Cuts = {}
        with suppress(RenderError, Ended):  # it has yet to get a column, or will end for this
            if not self._shows_mark(item):
                cuts = truncation.trace(item, self._written(item), self._written)
        for cause in cuts.values():
            raise Failed(f"{cause}. To write such rows, set output.keep_truncated")

    def _shows_mark(self, item: Item) -> bool:
        """Whether a reader could tell. A trainer reads only messages, so no column tells it."""
        if self.spec.format in ("chat", "preference"):
            return False
        if self.spec.format == "openai-batch" or self.spec.columns is None:
            return True
        marked = replace(item, meta=truncation.marked(item.meta, item.cuts))
        unmarked = replace(item, meta=truncation.unmarked(item.meta))
        return self._of_meta(marked) != self._of_meta(unmarked)

    def _of_meta(self, item: Item) -> Columns:
        """The written columns that only tell of `_meta`."""
        columns = self._chosen_columns(item)
        telling = [name for name, each in self._computed.items() if set(each.reads) == {"_meta"}]
        return {name: columns[name] for name in ("_meta", *telling) if name in columns}

    def _written(self, item: Item) -> list[object]:
        return [self.texts(item), self._chosen_columns(item)]

    def _chosen_columns(self, item: Item) -> Columns:
        if not isinstance(self.spec.columns, list):
            return {name: _column(each, item) for name, each in self._computed.items()}
        columns = item.columns
        return {name: columns.get(find_column(columns, name) or name) for name in self.spec.columns}

    def _with_own_marks(self, item: Item, columns: Columns) -> Columns:
        """A later job knows the columns by their new names."""
        if not (item.cuts and isinstance(meta := columns.get("_meta"), dict)):
            return columns
        cuts = truncation.trace(item, columns, self._chosen_columns)
        return columns | {"_meta": truncation.marked(meta, cuts)}

    def _is_label(self, column: Expression | Template) -> bool:
        return bool(column.reads) and all(find_column(self._labels, name) for name in column.reads)


def _column(written: Expression | Template, item: Item) -> Value:
    """A column that is only renamed is null where a row lacks it, as it is in a list of names."""
    is_renamed = isinstance(written, Expression) and written.reads == [written.source]
    if is_renamed and not find_column(
        [*item.columns, *item.origin.tables, "row"], written.reads[0]
    ):
        return None
    return written.evaluate(item)
