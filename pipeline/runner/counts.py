"""From the index's tally to the counts that a user reads."""

from __future__ import annotations

import re
from collections import Counter
from itertools import groupby, islice

from pipeline.feedback.summary import Stage, Summary
from pipeline.runner.walk import Walk
from pipeline.store import Count, Store


def count_rows(summary: Summary, walk: Walk) -> None:
    """Fill in what covers the whole job."""
    walk.save()
    plan = walk.plan
    tally = plan.context.index.outcomes.tally()
    rows = {"kept": 0, "filtered": 0, "failed": 0, "pending": walk.unfinished}
    for count in tally:
        weight = plan.weights[count.step] if count.status == "pending" else 1
        rows[count.status] += count.rows * weight
    summary["rows"] = rows
    summary["requests"]["reused"] = max(walk.reused, 0)
    summary["funnel"] = funnel([step.name for step in plan.steps], tally)
    summary["truncated"] = sum(count.truncated for count in tally if count.status == "kept")
    summary["target"] = plan.context.job.target


def funnel(steps: list[str], tally: list[Count]) -> list[Stage]:
    def entered(step: int) -> int:
        return sum(count.rows for count in tally if count.born <= step <= count.step)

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
        reason, source = failure.reason or "", failure.columns["_meta"]["source"]
        cause = failure.step, re.sub(r"\d+", "", reason.partition(": ")[0])
        counts[cause] += 1
        place = f"{source['file']}:{source['line']}"
        examples.setdefault(cause, f"{place}, at {steps[failure.step]}: {reason}")
    return [(count, examples[cause]) for cause, count in counts.most_common()]
