"""The column types of a JSONL dataset, for its card.

Without them `datasets` guesses from the first rows, and fails on a column that appears later.
"""

from __future__ import annotations

from collections import defaultdict

from pipeline.records.values import Columns, Value

_BATCH_BYTES = 2**20


class Features:
    def __init__(self) -> None:
        from pipeline.outputs.arrow_types import Column

        self._columns: dict[str, Column] = defaultdict(Column)
        self._rows: list[Columns] = []
        self._size = 0

    def add(self, row: Columns, size: int) -> None:
        self._rows.append(row)
        self._size += size
        if self._size >= _BATCH_BYTES:
            self._see()

    def declared(self) -> list[dict[str, Value]]:
        self._see()
        return [{"name": name, **column.feature()} for name, column in self._columns.items()]

    def _see(self) -> None:
        for name in dict.fromkeys(name for row in self._rows for name in row):
            self._columns[name].see([row.get(name) for row in self._rows])
        self._rows, self._size = [], 0
