"""What one line of each output format holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pipeline.outputs import batch_results, pairs
from pipeline.outputs.contents import DatasetInfo, Record
from pipeline.records import Message
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, find_column

if TYPE_CHECKING:
    from pipeline.job import Output


def lines(
    spec: Output, records: Iterable[Record], facts: DatasetInfo
) -> Iterator[tuple[str, Columns]]:
    """Each line of the dataset, with its group."""
    if spec.format == "openai-batch":
        yield from batch_results.results(records, facts)
        return
    for record in records:
        if record.error:
            continue
        if spec.format == "chat":
            line = _chat(record.parts, spec) | _tools(record.parts)
        elif spec.format == "preference" and facts.conversational:
            line = pairs.as_messages(record.parts) | _tools(record.parts)
        elif spec.format == "preference":
            line = pairs.as_texts(record.parts, spec)
        else:
            line = record.columns if spec.columns is None else {}
        for name in spec.columns or ():
            key = find_column(record.columns, name)
            line.setdefault(name, record.columns[key] if key else None)
        yield record.group, line


def _chat(parts: Parts, spec: Output) -> Columns:
    messages: list[Message] = list(parts["messages"])
    if spec.reasoning and (reasoning := parts.get("reasoning")):
        last = messages[-1]
        if spec.reasoning_field == "inline":
            content = f"<think>\n{reasoning}\n</think>\n\n{last['content']}"
            messages[-1] = {**last, "content": content}
        else:
            messages[-1] = {**last, spec.reasoning_field: reasoning}
    return {"messages": messages}


def _tools(parts: Parts) -> Columns:
    return {"tools": parts["tools"]} if parts.get("tools") else {}
