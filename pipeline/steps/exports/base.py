"""What every format needs of a row: its split, and the columns that the output computes."""

from __future__ import annotations

from pipeline.job import Output
from pipeline.records import values
from pipeline.records.rows import Parts
from pipeline.records.values import Value, find_column
from pipeline.steps.base import Context, Step, storable
from pipeline.steps.item import Item
from pipeline.templates import Expression, Template, expression_or_template


class Export(Step):
    """Sets `item.export`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, ("output",), "output")
        self.spec: Output = context.job.output
        by = self.spec.split and self.spec.split.by
        self._split_by = self.compile(expression_or_template, by, "split", "by") if by else None
        self._columns = {
            name: self.compile(expression_or_template, source, "columns", name)
            for name, source in self.spec.computed_columns.items()
        }

    def apply(self, item: Item) -> None:
        group = values.to_json(self._split_by.evaluate(item)) if self._split_by else item.group
        item.export = {"group": group, "parts": self.parts(item)}
        if self._columns:
            computed = {name: _column(each, item) for name, each in self._columns.items()}
            item.export["columns"] = storable(computed)

    def parts(self, item: Item) -> Parts:
        return {}


def _column(written: Expression | Template, item: Item) -> Value:
    """A column that is only renamed is null where a row lacks it, as it is in a list of names."""
    is_renamed = isinstance(written, Expression) and written.reads == [written.source]
    if is_renamed and not find_column([*item.columns, *item.tables, "row"], written.reads[0]):
        return None
    return written.evaluate(item)
