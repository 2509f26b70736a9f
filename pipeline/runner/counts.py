"""From the index's tally to the counts that a user reads."""

from __future__ import annotations

import re
from collections import Counter
from itertools import groupby, islice

from pipeline.executor.model import ModelBackend
from pipeline.feedback.summary import Stage, Summary
from pipeline.runner.walk import Walk
from pipeline.store import Count, Store


def row_counts(walk: Walk) -> dict[str, int]:
    walk.recorder.save()
    rows = {"kept": 0, "filtered": 0, "failed": 0, "pending": walk.window.unfinished}
    for count in walk.index.outcomes.tally():
        weight = walk.plan.weights[count.step] if count.status == "pending" else 1
        rows[count.status] += count.rows * weight
    return rows


def count_rows(summary: Summary, walk: Walk) -> None:
    """Fill in what covers the whole job."""
    summary["rows"], tally = row_counts(walk), walk.index.outcomes.tally()
    summary["requests"]["reused"] = walk.recorder.reused
    summary["funnel"] = funnel([step.name for step in walk.plan.steps], tally)
    summary["truncated"] = sum(count.truncated for count in tally if count.status == "kept")
    summary["target"] = walk.plan.context.job.target


def count_work(summary: Summary, model: ModelBackend) -> None:
    """Fill in what the model has done in this run."""
    usage, (load, generate) = model.usage, model.seconds()
    summary["requests"]["generated"] = model.generated
    summary["tokens"] = {name: getattr(usage, name) for name in summary["tokens"]}
    summary["peak_memory_bytes"] = usage.peak_memory_bytes
    summary["seconds"] |= {"load": round(load, 3), "generate": round(generate, 3)}


def funnel(steps: list[str], tally: list[Count]) -> list[Stage]:
    def entered(step: int) -> int:
        return sum(count.rows for count in tally if count.first_step <= step <= count.step)

    def lost(status: str, numbers: list[int]) -> int:
        return sum(c.rows for c in tally if c.status == status and c.step in numbers)

    stages: list[Stage] = []
    # Making a step's samples and answering them are one stage. The two ends are their own.
    ends = (0, len(steps) - 1)
    for (name, _), same in groupby(range(len(steps)), lambda n: (steps[n], n in ends)):
        numbers = list(same)
        stage: Stage = {
            "step": name,
            "in": entered(numbers[0]),
            "out": entered(numbers[-1] + 1),
            "filtered": lost("filtered", numbers),
            "failed": lost("failed", numbers),
        }
        if numbers[0] not in ends or stage["filtered"] or stage["failed"]:
            stages.append(stage)
    return stages


def causes(index: Store, limit: int = 2000) -> list[tuple[int, str]]:
    """The commonest causes among the first failures: how many of each, and an example."""
    steps = index.facts.get("steps")
    counts: Counter[tuple[int, str]] = Counter()
    examples: dict[tuple[int, str], str] = {}
    for failure in islice(index.outcomes.read("failed"), limit):
        reason, source = failure.reason or "", failure.meta["source"]
        cause = failure.step, re.sub(r"\d+", "", reason.partition(": ")[0])
        counts[cause] += 1
        place = f"{source['file']}:{source['line']}"
        examples.setdefault(cause, f"{place}, at {steps[failure.step]}: {reason}")
    return [(count, examples[cause]) for cause, count in counts.most_common()]
