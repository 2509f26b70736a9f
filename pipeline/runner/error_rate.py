"""Stops a job that is failing wholesale, and never one that is only unlucky."""

from __future__ import annotations

import math

from pipeline.feedback.errors import RunError
from pipeline.runner.counts import causes
from pipeline.runner.walk import Walk

LEAST_ROWS = 20  # under the default rate, a smaller job always finishes
HEAD_ROWS = 1000  # failures at the head of a file are weighed against this many rows


def check_error_rate(walk: Walk) -> None:
    """Rows that cannot be rendered fail at once and good ones take time, so the share among
    finished rows says nothing. Two shares do: of all rows begun, and of those just generated."""
    run, index = walk.plan.context.job.run, walk.plan.context.index
    rate, tally = run.max_error_rate, index.outcomes.tally()
    failed = sum(count.rows for count in tally if count.status == "failed")
    if not failed:
        return
    begun = sum(count.rows for count in tally) + len(walk.items)
    weighed = begun if walk.done else max(begun, min(len(index.spool), HEAD_ROWS))
    least = 1 if "max_error_rate" in run.model_fields_set else LEAST_ROWS
    if weighed < least or failed <= rate * weighed:
        begun = walk.generated_items + sum(item.generated for item in walk.items)
        failed = walk.generated_failures
        luck = 3 * math.sqrt(begun * rate * (1 - rate))
        if begun < LEAST_ROWS or failed <= rate * begun + luck:
            return
    raise RunError(
        f"{failed:,} of {begun:,} rows failed, which is above run.max_error_rate ({rate:g}).\n"
        f"The commonest cause, first seen at {causes(index)[0][1]}"
    )
