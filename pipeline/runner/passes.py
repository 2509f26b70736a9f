"""When all rows are walked again, with their answers stored.

A step with `by` decides nothing until all rows have reached it, which takes a pass. The output
needs another if a line turns up in two splits, and the later of its rows has been kept already.
"""

from __future__ import annotations

from collections.abc import Iterable

from pipeline.runner.gates import Gate, GroupByGate
from pipeline.store import Store


def first_incomplete_step(gates: Iterable[Gate]) -> int | None:
    """The step that no row gets past in this pass."""
    return next(
        (g.step for g in gates if isinstance(g, GroupByGate) and not g.has_all_members), None
    )


def step_for_next_pass(gates: Iterable[Gate], last_step: int, index: Store) -> int | None:
    """At the end of a pass, the step that another would get past, if one is needed and can."""
    waiting_at = [count.step for count in index.outcomes.tally() if count.status == "pending"]
    step = first_incomplete_step(gates)
    if step is not None:
        return step if waiting_at and min(waiting_at) >= step else None
    have_all_arrived = min(waiting_at, default=last_step) == last_step
    return last_step if index.facts.walk_again and have_all_arrived else None


def queue_again(index: Store, step: int) -> None:
    with index.transaction():
        index.facts.scored = step
        index.facts.walk_again = False
        index.outcomes.clear()
        index.spool.enqueue()
