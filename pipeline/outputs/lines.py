"""What one line of each output format holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pipeline.outputs import batch_results, pairs
from pipeline.outputs.chat import ChatLines
from pipeline.outputs.contents import DatasetInfo, OutputRow
from pipeline.records.messages import as_objects
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, find_column

if TYPE_CHECKING:
    from pipeline.job import Output


def lines_of(
    spec: Output, records: Iterable[OutputRow], info: DatasetInfo
) -> Iterator[tuple[str, Columns]]:
    """Each line of the dataset, with its split."""
    if spec.format == "openai-batch":
        yield from batch_results.results(records, info)
        return
    chat = ChatLines(spec, info.examples)
    for record in (each for each in records if not each.error):
        parts, columns = record.parts, _columns(record, spec)
        if spec.format == "chat":
            shaped: list[Columns] = [
                {"messages": as_objects(each), **_tools(parts)} for each in chat.of(parts)
            ]
        elif spec.format == "preference" and info.conversational:
            shaped = [pairs.as_messages(parts) | _tools(parts)]
        elif spec.format == "preference":
            shaped = [pairs.as_texts(parts, spec)]
        else:
            shaped = [record.columns if spec.columns is None else {}]
        for line in shaped:
            for name, value in columns.items():
                line.setdefault(name, value)
            yield record.split, line


def _columns(record: OutputRow, spec: Output) -> Columns:
    if not isinstance(spec.columns, list):
        return record.computed
    found = {name: find_column(record.columns, name) for name in spec.columns}
    return {name: record.columns[key] if key else None for name, key in found.items()}


def _tools(parts: Parts) -> Columns:
    return {"tools": parts["tools"]} if parts.get("tools") else {}
