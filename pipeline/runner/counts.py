"""From the index's tally to the counts that a user reads."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice

from pipeline.feedback.summary import Summary
from pipeline.feedback.wording import file_line
from pipeline.runner.funnel import funnel
from pipeline.runner.walk import Walk
from pipeline.store import Store


def row_counts(walk: Walk) -> dict[str, int]:
    walk.recorder.save()
    rows = {"kept": 0, "filtered": 0, "failed": 0, "pending": walk.window.unfinished}
    for count in walk.index.outcomes.tally():
        weight = walk.plan.weights[count.step] if count.status == "pending" else 1
        if count.status in rows:
            rows[count.status] += count.rows * weight
    return rows


def count_rows(summary: Summary, walk: Walk) -> None:
    """Fill in what covers the whole job."""
    summary["rows"], tally = row_counts(walk), walk.index.outcomes.tally()
    summary["requests"]["reused"] = walk.recorder.reused
    summary["funnel"] = funnel(walk.plan.steps, tally)
    summary["truncated"] = sum(count.truncated for count in tally if count.status == "kept")
    summary["target"] = walk.plan.context.job.target


def causes(index: Store, limit: int = 2000) -> list[tuple[int, str]]:
    """The commonest causes among the first failures: how many of each, and an example."""
    steps = index.facts.steps
    places = index.facts.places
    counts: Counter[tuple[int, str]] = Counter()
    examples: dict[tuple[int, str], str] = {}
    for failure in islice(index.outcomes.read("failed"), limit):
        reason, source = failure.reason or "", failure.meta["source"]
        cause = failure.step, re.sub(r"\d+", "", reason.partition(": ")[0])
        counts[cause] += 1
        place = file_line(places.get(source["file"], source["file"]), source["line"])
        examples.setdefault(cause, f"{place}, at {steps[failure.step]}: {reason}")
    return [(count, examples[cause]) for cause, count in counts.most_common()]
