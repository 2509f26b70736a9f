"""Writes the dataset and rejected.jsonl from the index."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline import inputs, outputs
from pipeline.feedback.summary import Summary
from pipeline.job import Job
from pipeline.records import values
from pipeline.steps.plan import Plan
from pipeline.store import Outcome, Store
from pipeline.system.atomic import atomic_file

REJECTED = "rejected.jsonl"


def publish(
    plan: Plan,
    index: Store,
    folder: Path,
    source: inputs.Source,
    summary: Summary,
    created: float,
    limited: bool,
) -> list[str]:
    """Returns what the user should be told."""
    job = plan.context.job
    write_rejected(folder, index)
    notices = list(outputs.on_pairs_as_text(job.output, _records(job, index)))
    schemas = plan.schemas(index.facts.columns)
    lasting = [step for step in plan.generating if step.name in schemas]
    answering = [step for step in lasting if step.converses] or lasting
    dropped = {stage["step"]: stage["filtered"] for stage in summary["funnel"]}
    info = outputs.DatasetInfo(
        job=outputs.public_job(job),
        models=list(dict.fromkeys(step.model for step in plan.model_steps)),
        counts=_counts(plan, summary),
        input_types={name: kind for name, kind in source.schema().items() if name not in schemas},
        step_schemas=schemas,
        checks=[(each, dropped.get(each["step"], 0)) for each in index.facts.checks],
        answers=tuple(step.name for step in answering),
        created=created or time.time(),
        conversational=_is_conversational(plan),
        examples=outputs.find_examples(job.output, _records(job, index)),
    )
    written = outputs.write_output(
        job.output, _records(job, index), info, folder, limited, job.file
    )
    summary["output"] = str(written.path)
    return notices + written.notices


def _counts(plan: Plan, summary: Summary) -> dict[str, int]:
    """For the card. Where work is skipped, how many rows were lost depends on how much was."""
    rows = summary["rows"]
    return {name: rows[name] for name in ("kept", "pending")} if plan.savings else rows


def write_rejected(folder: Path, index: Store) -> None:
    with atomic_file(folder / REJECTED) as file:
        for line in rejected(index):
            file.write(f"{values.to_json(line)}\n".encode())


def rejected(index: Store) -> Iterator[dict[str, object]]:
    """The lines of rejected.jsonl."""
    steps = index.facts.steps
    places = index.facts.places
    for outcome in index.outcomes.read("failed", "filtered"):
        file = outcome.meta["source"]["file"]
        yield rejection(outcome, steps) | {"file": places.get(file, file)}


def rejection(outcome: Outcome, steps: Sequence[str]) -> dict[str, object]:
    meta = outcome.meta
    answer = {"answer": outcome.export["answer"]} if "answer" in outcome.export else {}
    return {
        "status": outcome.status,
        "step": steps[outcome.step],
        "reason": outcome.reason,
        **meta["source"],
        "id": meta["id"],
        "sample": meta["sample"],
        **answer,
        "row": outcome.brief_columns,
    }


def _is_conversational(plan: Plan) -> bool:
    """TRL applies a chat template only to messages, so only raw prompts make pairs of text."""
    asked = plan.context.job.output.conversational
    if asked is not None:
        return asked
    return not plan.generating or any(s.model.chat_template is not False for s in plan.generating)


def _records(job: Job, index: Store) -> Iterator[outputs.OutputRow]:
    with_errors = job.output.format == "openai-batch"
    for each in (
        index.outcomes.read("kept", "failed") if with_errors else index.outcomes.read("kept")
    ):
        split = each.export.get("split", "train")
        parts = each.export.get("parts", {})
        computed = each.export.get("columns", {})
        yield outputs.OutputRow(each.columns, split, parts, each.reason, computed)
