"""A row of the input."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.records.values import Columns


@dataclass(frozen=True, slots=True)
class Row:
    """One input row, or the place of one that could not be read."""

    columns: Columns
    file: str
    line: int
    error: str | None = None
