"""Writes the datasets and rejected.jsonl from the index."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import inputs, outputs
from pipeline.feedback.errors import RunError
from pipeline.feedback.summary import Dataset, Summary
from pipeline.images.files import Unusable
from pipeline.job import Job, Output
from pipeline.records import values
from pipeline.records.rows import Placement
from pipeline.runner.longest_line import MEASURED_FORMATS, longest_line
from pipeline.steps.exports import Export
from pipeline.steps.plan import Plan
from pipeline.store import Outcome, Status, Store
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
    write_rejected(folder, index, job)
    shared = _info(plan, index, source, summary, created)
    notices: list[str] = []
    datasets: list[Dataset] = []
    with _clean_images(index, folder) as images:
        for export in plan.exports:
            spec = export.spec
            records = _Records(export, index)
            counts = _counts(export, index, summary)
            info = _own_info(shared, plan, records, counts)
            losses = list(outputs.on_pairs_as_text(spec, records))
            try:
                info = replace(info, images=images and _with_copies(images, spec, records, folder))
                written = outputs.write_output(spec, records, info, folder, limited, job.file)
            except RunError as error:  # the notices say where the earlier outputs' copies are kept
                raise RunError("\n".join([str(error), *notices])) from None
            notices += map(export.about, losses + written.notices)
            dataset = Dataset(path=str(written.path), rows=counts)
            if spec.format in MEASURED_FORMATS and written.files:
                longest = longest_line(plan.context, spec.format, written.files, bool(info.images))
                dataset["longest_line"] = longest
            datasets.append(dataset)
    summary["output"] = datasets[0]["path"]
    if measured := [each["longest_line"] for each in datasets if "longest_line" in each]:
        summary["longest_line"] = measured[0]
    if not job.has_plain_output:
        summary["outputs"] = datasets
    return notices


def _clean_images(index: Store, folder: Path) -> AbstractContextManager[outputs.CleanImages | None]:
    """A job of text is spared the search for them."""
    return outputs.clean_images_in(folder) if index.facts.writes_images else nullcontext()


def _with_copies(
    images: outputs.CleanImages, spec: Output, records: _Records, folder: Path
) -> outputs.CleanImages | None:
    """The images, with a copy of each that the output holds. None if it holds none."""
    if not spec.holds_images or not any(outputs.images_written(spec, records)):
        return None
    try:
        images.reuse(outputs.unchanged_images(spec.path, folder))
        images.make(outputs.images_written(spec, records))
    except (Unusable, OSError) as error:
        raise outputs.failure(spec.path, error) from None
    return images


def _info(
    plan: Plan, index: Store, source: inputs.Source, summary: Summary, created: float
) -> outputs.DatasetInfo:
    """What holds for all the job's datasets."""
    schemas = plan.schemas(index.facts.columns)
    lasting = [step for step in plan.generating if step.name in schemas]
    answering = [step for step in lasting if step.converses] or lasting
    dropped = {stage["step"]: stage["filtered"] for stage in summary["funnel"]}
    return outputs.DatasetInfo(
        models=list(dict.fromkeys(step.model for step in plan.model_steps)),
        input_types={name: kind for name, kind in source.schema().items() if name not in schemas},
        step_schemas=schemas,
        checks=[(each, dropped.get(each["step"], 0)) for each in index.facts.checks],
        answers=tuple(step.name for step in answering),
        created=created or time.time(),
    )


def _own_info(
    shared: outputs.DatasetInfo, plan: Plan, records: _Records, counts: dict[str, int]
) -> outputs.DatasetInfo:
    """With what holds for one of them."""
    spec = records.export.spec
    return replace(
        shared,
        job=outputs.public_job(plan.context.job, spec),
        # Where work is skipped, how many rows were lost depends on how much was.
        counts={name: counts[name] for name in ("kept", "pending")} if plan.savings else counts,
        conversational=_is_conversational(plan, spec),
        examples=outputs.find_examples(spec, records),
    )


def _counts(export: Export, index: Store, summary: Summary) -> dict[str, int]:
    """The job's rows, as one output has them."""
    rows = dict(summary["rows"])
    if export.ends_rows:
        return rows
    for outcome in index.outcomes.read(*_statuses(export)):
        if placement := _placement(export, outcome):
            rows[outcome.status] -= 1
            rows[placement["refusal"]["status"] if "refusal" in placement else "kept"] += 1
    return rows


def write_rejected(folder: Path, index: Store, job: Job) -> None:
    with atomic_file(folder / REJECTED) as file:
        for line in rejected(index, job):
            file.write(f"{values.to_json(line)}\n".encode())


def rejected(index: Store, job: Job) -> Iterator[dict[str, object]]:
    """The lines of rejected.jsonl."""
    steps = index.facts.steps
    places = index.facts.places
    others: tuple[Status, ...] = () if job.has_plain_output else ("kept", "pending")
    for outcome in index.outcomes.read("failed", "filtered", *others):
        file = outcome.meta["source"]["file"]
        for line in rejections(outcome, steps):
            yield line | {"file": places.get(file, file)}


def rejections(outcome: Outcome, steps: Sequence[str]) -> Iterator[dict[str, object]]:
    meta = outcome.meta
    answer = {"answer": outcome.export["answer"]} if "answer" in outcome.export else {}
    for refusal in outcome.refusals:
        yield {
            "status": refusal["status"],
            "step": steps[refusal["step"]],
            "reason": refusal["reason"],
            **meta["source"],
            "id": meta["id"],
            "sample": meta["sample"],
            **answer,
            "row": outcome.as_written(outcome.brief_columns),
        }


def _is_conversational(plan: Plan, spec: Output) -> bool:
    """TRL applies a chat template only to messages, so only raw prompts make pairs of text."""
    if spec.conversational is not None:
        return spec.conversational
    return not plan.generating or any(s.model.chat_template is not False for s in plan.generating)


def _statuses(export: Export) -> list[Status]:
    """Those of the outcomes that an output may have something of."""
    if export.ends_rows:
        return ["kept", "failed"] if export.spec.format == "openai-batch" else ["kept"]
    # A row that waits for another output's group is ready for this one, unless it may not count.
    return ["kept", "failed"] if export.context.job.target else ["kept", "failed", "pending"]


def _placement(export: Export, outcome: Outcome) -> Placement | None:
    """None if the row ended before the outputs."""
    placements = outcome.export.get("outputs")
    return placements[export.position] if placements else None


@dataclass(frozen=True, slots=True)
class _Records:
    """An output's rows, which are read anew each time."""

    export: Export
    index: Store

    def __iter__(self) -> Iterator[outputs.OutputRow]:
        return _records(self.export, self.index)


def _records(export: Export, index: Store) -> Iterator[outputs.OutputRow]:
    with_errors = export.spec.format == "openai-batch"
    for outcome in index.outcomes.read(*_statuses(export)):
        columns = outcome.as_written(outcome.columns)
        placement = _placement(export, outcome)
        if placement and "refusal" not in placement:
            if "meta" in placement:
                columns = columns | {"_meta": placement["meta"]}
            computed = outcome.as_written(placement.get("columns", {}))
            if found := placement.get("found"):
                columns = columns | found
                computed = computed | found if computed else {}
            yield outputs.OutputRow(columns, placement["split"], placement["parts"], None, computed)
        elif with_errors:
            for lost in [placement["refusal"]] if placement else outcome.refusals:
                if lost["status"] == "failed":
                    yield outputs.OutputRow(columns, error=lost["reason"])
