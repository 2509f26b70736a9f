"""How many rows went into each step and out of it, from the index's tally."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from pipeline.feedback.summary import Stage
from pipeline.steps import Step
from pipeline.steps.flow import LoopEnd, RoundEnd, RoundStart, When
from pipeline.store import Count


def funnel(steps: list[Step], tally: list[Count]) -> list[Stage]:
    """A stage sums all that one step of the job was compiled to, over every round."""
    changes, ended = [0] * (len(steps) + 2), Counter[tuple[int, str]]()
    for count in tally:
        changes[count.first_step] += count.rows
        changes[count.step + 1] -= count.rows
        ended[count.step, count.status] += count.rows
    entered = list(accumulate(changes))

    stages: dict[object, Stage] = {}
    places = [step.location for step in steps]
    for number, step in enumerate(steps):
        blank: Stage = {"step": step.label, "in": 0, "out": 0, "filtered": 0, "failed": 0}
        stage = stages.setdefault(step.location, blank)
        is_inside = isinstance(step, RoundStart | RoundEnd)
        if places[number - 1] != step.location and not (is_inside or isinstance(step, LoopEnd)):
            stage["in"] += entered[number]
        if places[number + 1 : number + 2] != [step.location] and not is_inside:
            stage["out"] += entered[number + 1]
        stage["filtered"] += ended[number, "filtered"]
        stage["failed"] += ended[number, "failed"]
        if isinstance(step, When):
            stage["skipped"] = stage.get("skipped", 0) + ended[number, "skipped"]
        elif isinstance(step, RoundStart):
            rounds = stage.setdefault("rounds", [])
            if began := entered[number + 1]:
                rounds += [0] * (step.number - len(rounds))
                rounds[step.number - 1] += began
    # Reading and writing are shown only if they lost rows.
    ends = (places[0], places[-1])
    return [s for at, s in stages.items() if at not in ends or s["filtered"] or s["failed"]]
