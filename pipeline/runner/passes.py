"""A step with `by` decides nothing until all rows have reached it, which takes a pass."""

from __future__ import annotations

from collections.abc import Iterable

from pipeline.runner.gates import Gate, GroupByGate
from pipeline.store import Store


def first_incomplete_step(gates: Iterable[Gate]) -> int | None:
    """The step that no row gets past in this pass."""
    return next(
        (g.step for g in gates if isinstance(g, GroupByGate) and not g.has_all_members), None
    )


def all_rows_reached(step: int, index: Store) -> bool:
    """At the end of a pass, whether another can now get past that step."""
    waiting_at = [count.step for count in index.outcomes.tally() if count.status == "pending"]
    return bool(waiting_at) and min(waiting_at) >= step


def queue_again(index: Store, step: int) -> None:
    with index.transaction():
        index.facts.scored = step
        index.outcomes.clear()
        index.spool.enqueue()
