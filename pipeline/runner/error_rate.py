"""Stops a job that is failing wholesale, and never one that is only unlucky."""

from __future__ import annotations

import math

from pipeline.feedback.errors import RunError
from pipeline.runner.counts import causes, row_counts
from pipeline.runner.walk import Walk

LEAST_ROWS = 20  # under the default rate, a smaller job always finishes


def check_error_rate(walk: Walk) -> None:
    """Rows that fail at once cost nothing, so they stop a job only when the whole of it is sure to
    be over the rate. Those that took generation stop it as soon as their share is past doubt."""
    run, rows = walk.plan.context.job.run, row_counts(walk)
    rate, failed, total = run.max_error_rate, rows["failed"], sum(rows.values())
    if not failed:
        return
    total += sum(each.rows for each in walk.index.outcomes.tally() if each.status == "merged")
    least = 1 if "max_error_rate" in run.model_fields_set else LEAST_ROWS
    total_is_known = walk.plan.final_weights or not rows["pending"]
    if not total_is_known or total < least or failed <= rate * total:
        total = walk.recorder.attempted + sum(item.attempted for item in walk.window.items())
        failed = walk.recorder.attempted_failures
        three_sigma = 3 * math.sqrt(total * rate * (1 - rate))
        if walk.done or total < LEAST_ROWS or failed <= rate * total + three_sigma:
            return
    raise RunError(
        f"{failed:,} of {total:,} rows failed, which is above run.max_error_rate ({rate:g}).\n"
        f"The commonest cause, first seen at {causes(walk.index)[0][1]}"
    )
