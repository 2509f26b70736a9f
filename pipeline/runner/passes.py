"""A step with `by` decides nothing until all rows have reached it, which takes a pass."""

from __future__ import annotations

from collections.abc import Iterable

from pipeline.runner.gates import Gate, Named
from pipeline.store import Store


def scored_step(gates: Iterable[Gate], index: Store) -> int | None:
    """At the end of a pass, the step that another one can now get past."""
    gate = next((gate for gate in gates if isinstance(gate, Named) and not gate.is_scored), None)
    tally = index.outcomes.tally() if gate else []
    waiting_at = {count.step for count in tally if count.status == "pending"}
    return gate.step if gate and waiting_at == {gate.step} else None


def queue_again(index: Store, scored: int) -> None:
    with index.all_or_nothing():
        index.facts.set(scored=scored)
        index.outcomes.clear()
        index.spool.enqueue()
