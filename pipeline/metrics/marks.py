"""Which of the marks in the index count.

Several rows may hold a mark for the same thing: the members of a vote, or a loop's rounds.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import chain, groupby
from operator import itemgetter

from pipeline.records.rows import Mark
from pipeline.store import Store

_Best = dict[tuple[str, bytes], list[tuple[int, Mark]]]  # by step and unit


def counted_marks(
    index: Store, unfinished: Collection[int], share: float
) -> Iterator[tuple[int, Mark]]:
    """Each with its input row's position, from a `share` of rows."""
    # Until a step with `by` has seen every row, only failures have a mark from there on.
    waiting = [count.step for count in index.outcomes.tally() if count.status == "pending"]
    horizon = min(waiting, default=math.inf) - 1
    of_groups: _Best = {}  # under `by`, whose members may be anywhere in the input
    for position, exports in groupby(index.outcomes.exports(share), itemgetter(0)):
        if position in unfinished:
            continue
        of_row: _Best = {}
        for mark in (mark for _, export in exports for mark in export.get("marks", ())):
            if mark["at"] < horizon:
                _enter(of_row if origin(mark) == position else of_groups, position, mark)
        yield from chain.from_iterable(of_row.values())
    yield from chain.from_iterable(of_groups.values())


def origin(mark: Mark) -> int:
    """What an interval resamples: the position of the input row, or a hash of the `by` group."""
    return int.from_bytes(mark["unit"][:8])


def _enter(best: _Best, position: int, mark: Mark) -> None:
    """A unit is several rows if a request had its own `n`, or if `when` left a split open."""
    held = best.setdefault((mark["step"], mark["unit"]), [])
    if not held or _rank(mark) > _rank(held[0][1]):
        held[:] = [(position, mark)]
    elif _rank(mark) == _rank(held[0][1]) and not mark["is_proxy"]:
        held.append((position, mark))


def _rank(mark: Mark) -> tuple[int, bool]:
    return mark["at"], not mark["is_proxy"]
