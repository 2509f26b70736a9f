"""What one line of each output format holds."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Final, TypedDict, cast

from pipeline.records import Message, Model
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, Value, find_column, to_json

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.job import Output


class _StepMeta(TypedDict, total=False):
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str
    logprobs: Value


@dataclass(frozen=True, slots=True)
class Record:
    """A finished row, or for `preference` a pair."""

    columns: Columns  # with `_meta`
    group: str  # records of one group share a split
    parts: Parts = field(default_factory=Parts)
    error: str | None = None  # only `openai-batch` writes failed rows


@dataclass(frozen=True, slots=True)
class DatasetInfo:
    """What is known about a dataset before its rows are seen."""

    job: dict[str, Value] = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    input_types: dict[str, pa.DataType] = field(default_factory=dict)
    step_schemas: Mapping[str, object] = field(default_factory=dict)  # JSON Schemas
    answer: str = "response"  # the last generating step
    created: float = 0.0


def lines(
    spec: Output, records: Iterable[Record], facts: DatasetInfo
) -> Iterator[tuple[str, Columns]]:
    """Each line of the dataset, with its group."""
    if spec.format == "openai-batch":
        for _, samples in groupby(records, lambda record: _meta(record.columns)["id"]):
            same_request = list(samples)
            yield same_request[0].group, _batch_result(same_request, facts)
        return
    for record in records:
        if record.error:
            continue
        if spec.format == "chat":
            line = _chat(record.parts, spec)
        elif spec.format == "preference":
            line = _preference(record.parts)
        else:
            line = record.columns if spec.columns is None else {}
        for name in spec.columns or ():
            key = find_column(record.columns, name)
            line.setdefault(name, record.columns[key] if key else None)
        yield record.group, line


def _meta(columns: Columns) -> Columns:
    return cast(Columns, columns["_meta"])


def _step_meta(columns: Columns, step: str) -> _StepMeta:
    return cast(_StepMeta, _meta(columns).get(step, {}))


def _as_text(value: Value) -> str:
    return value if isinstance(value, str) else to_json(value)


def _chat(parts: Parts, spec: Output) -> Columns:
    messages: list[Message] = list(parts["messages"])
    if spec.reasoning and (reasoning := parts.get("reasoning")):
        last = messages[-1]
        if spec.reasoning_field == "inline":
            content = f"<think>\n{reasoning}\n</think>\n\n{last['content']}"
            messages[-1] = {**last, "content": content}
        else:
            messages[-1] = {**last, spec.reasoning_field: reasoning}
    return {"messages": messages} | ({"tools": parts["tools"]} if parts.get("tools") else {})


def _preference(parts: Parts) -> Columns:
    keys: Final = ("system", "prompt", "chosen", "rejected")
    return {key: parts[key] for key in keys if parts.get(key) is not None}


def _batch_result(samples: list[Record], facts: DatasetInfo) -> Columns:
    """One line of an OpenAI Batch results file. A request's samples are its choices."""
    columns = samples[0].columns
    identity = str(_meta(columns)["id"])
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:24]
    key = find_column(columns, "custom_id")
    line: Columns = {
        "id": f"batch_req_{digest}",
        "custom_id": str(columns[key]) if key else identity,
    }
    answers = [sample.columns for sample in samples if not sample.error]
    if not answers:
        error = {"code": "request_failed", "message": samples[0].error}
        return line | {"response": None, "error": error}
    metas = [_step_meta(answer, facts.answer) for answer in answers]
    prompt = metas[0].get("prompt_tokens", 0)
    completion = sum(meta.get("completion_tokens", 0) for meta in metas)
    body: Columns = {
        "id": f"chatcmpl-{digest}",
        "object": "chat.completion",
        "created": int(facts.created),
        "model": facts.models[-1].name if facts.models else "",
        "choices": [_choice(index, row, facts.answer) for index, row in enumerate(answers)],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        },
    }
    response: Columns = {"status_code": 200, "request_id": f"req_{digest}", "body": body}
    return line | {"response": response, "error": None}


def _choice(index: int, row: Columns, step: str) -> Columns:
    meta = _step_meta(row, step)
    message: Columns = {"role": "assistant", "content": _as_text(row.get(step)), "refusal": None}
    if reasoning := row.get(f"{step}_reasoning"):
        message["reasoning_content"] = reasoning
    logprobs = meta.get("logprobs") and _with_bytes(meta["logprobs"])
    return {
        "index": index,
        "message": message,
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": meta.get("finish_reason", "stop"),
    }


def _with_bytes(logprobs: Value) -> Value:
    """The format requires `bytes` beside each token, and lets it be null."""
    if isinstance(logprobs, list):
        return [_with_bytes(each) for each in logprobs]
    if not isinstance(logprobs, dict):
        return logprobs
    inner = {key: _with_bytes(each) for key, each in logprobs.items() if key == "top_logprobs"}
    return logprobs | inner | {"bytes": None}
