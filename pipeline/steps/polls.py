"""Counts a vote's first members as they come in, to know when the rest cannot change it."""

from __future__ import annotations

import math
from collections import Counter


class Poll:
    """The `Demand` of one group. It counts by number and never by arrival, so that which members
    settle it does not depend on timing."""

    reason = "the first members of its group have settled the vote"

    def __init__(self, step: int, size: int) -> None:
        self.step = step
        self.unheard = size
        self._size = size
        self._counted = 0
        self._early: dict[int, str | None] = {}  # ballots that wait for an earlier member's
        self._votes = Counter[str]()
        self._firsts: dict[str, int] = {}
        self._leaders: list[str] = []  # the best two
        self._needed = self._fewest_to_settle()

    def missing(self, sort_key: bytes) -> int:
        return self._needed and max(self._needed - len(self._early), 1)

    def note(self, number: int, ballot: str | None) -> None:
        """None is for a member that does not vote."""
        self._early[number] = ballot
        while self._needed and self._counted in self._early:
            self._count(self._early.pop(self._counted))
            self._counted += 1
            self._needed = self._fewest_to_settle()

    def _count(self, ballot: str | None) -> None:
        if ballot is None:
            return
        self._votes[ballot] += 1
        self._firsts.setdefault(ballot, self._counted)
        self._leaders = sorted({*self._leaders, ballot}, key=self._rank)[:2]

    def _rank(self, ballot: str) -> tuple[int, int]:
        return -self._votes[ballot], self._firsts[ballot]

    def _fewest_to_settle(self) -> int:
        """How many more must vote for the leader, before all the rest could not help its rival."""
        votes = [self._votes[each] for each in self._leaders]
        leader, rival, *_ = [*votes, 0, 0]
        firsts = [self._firsts[each] for each in self._leaders]
        loses_a_tie = firsts != sorted(firsts)
        gap = rival + (self._size - self._counted) + loses_a_tie - leader
        return max(math.ceil(gap / 2), 0)
