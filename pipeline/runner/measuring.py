"""The summary's `metrics`, from the marks that a walk has left in its index."""

from __future__ import annotations

import math

from pipeline.feedback.summary import Metrics, Summary
from pipeline.metrics.predictions import Predictions, counted_marks
from pipeline.runner.walk import Walk


def gather(walk: Walk, share: float = 1) -> dict[str, Predictions]:
    """For each step with a `gold`, from that share of the finished input rows."""
    found = {gold.step.label: Predictions() for gold in walk.plan.golds}
    if found:
        unfinished = walk.window.rows
        for position, mark in counted_marks(walk.index, unfinished, share):
            found[mark["step"]].add(position, mark)
    return found


def count_metrics(summary: Summary, walk: Walk, most: float = math.inf) -> None:
    """Compares about `most` values at most, so that a large job is no slower to stop."""
    outcomes = sum(count.rows for count in walk.index.outcomes.tally())
    values = outcomes * max(_width(summary["metrics"]), 1)
    share = most / values if values > most else 1
    summary["metrics"] = describe(walk, gather(walk, share))
    for each in summary["metrics"].values() if share < 1 else ():
        each["sampled"] = share


def _width(metrics: dict[str, Metrics]) -> int:
    """How many steps and fields a row has been found to have."""
    return sum(1 + _width(each.get("fields", {})) for each in metrics.values())


def describe(walk: Walk, gathered: dict[str, Predictions]) -> dict[str, Metrics]:
    if not gathered:
        return {}
    from pipeline.metrics.statistics import metrics_of  # seconds, which other jobs are spared

    return {step: metrics_of(each, walk.index.spool) for step, each in gathered.items()}
