"""What a dataset is written from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.records import Model
from pipeline.records.rows import DuplicateCheck, Parts
from pipeline.records.values import Columns

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, slots=True)
class OutputRow:
    """A finished row, or for `preference` a pair."""

    columns: Columns  # with `_meta`
    split: str = "train"
    parts: Parts = field(default_factory=Parts)
    error: str | None = None  # only `openai-batch` writes failed rows
    computed: Columns = field(default_factory=dict)  # by a mapping in `output.columns`


@dataclass(frozen=True, slots=True)
class DatasetInfo:
    """What is known about a dataset before its rows are written."""

    job: Mapping[str, object] = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    input_types: dict[str, pa.DataType] = field(default_factory=dict)
    step_schemas: Mapping[str, object] = field(default_factory=dict)  # JSON Schemas
    checks: Sequence[tuple[DuplicateCheck, int]] = ()  # with the rows that each dropped
    answers: tuple[str, ...] = ("response",)  # the generating steps whose columns rows end with
    created: float = 0.0
    conversational: bool = False  # whether preference pairs are lists of messages
    examples: frozenset[bytes] = frozenset()  # digests of the openings that get no line
