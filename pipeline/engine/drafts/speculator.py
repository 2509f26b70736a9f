"""Gathers each step's drafts: what a grammar forces, then what a proposer guesses."""

from typing import Protocol

from pipeline.engine.drafts.governor import Governor
from pipeline.engine.drafts.jump import JumpForward
from pipeline.engine.kv.layout import Feed
from pipeline.engine.schedule.scheduler import Scheduler
from pipeline.engine.schedule.sequence import Generation
from pipeline.engine.text.thinking import Phase

LONGEST_DRAFT = 31  # with the token before it, the least that a sliding window can take back
_DRAFTED = Phase.ANSWER, Phase.REASONING  # the others last only a few tokens


class Proposer(Protocol):
    def propose(self, rows: list[Generation], fed: int) -> list[list[int]]:
        """A draft for each row, in a step that already feeds `fed` tokens."""

    def forget(self, row: Generation) -> None: ...


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        stop_tokens: frozenset[int],
        governor: Governor,
        jump: JumpForward | None,
        proposer: Proposer | None,
    ) -> None:
        self._scheduler, self._stop_tokens, self._governor = scheduler, stop_tokens, governor
        self._jump, self._proposer = jump, proposer

    def propose(self, plan: list[tuple[Generation, int]]) -> None:
        """Set the `draft` of rows that are decoding."""
        if not self._jump and not self._proposer:
            return
        rows = [
            row
            for row, size in plan
            if size == 1 and row.sampled and row.sequence.length + 1 == len(row.tokens)
            if row.phase in _DRAFTED
        ]
        room = self._governor.most_drafted
        if self._jump:
            for row in rows:
                if row.constrained:
                    room -= self._offer(row, self._jump.propose(row)[:room])
        fed = sum(size + len(row.draft) for row, size in plan)
        if self._proposer and (rows := [row for row in rows if not row.draft]):
            for row, draft in zip(rows, self._proposer.propose(rows, fed), strict=True):
                room -= self._offer(row, draft[:room])

    def _offer(self, row: Generation, draft: list[int]) -> int:
        if not draft:
            return 0
        draft = draft[: min(LONGEST_DRAFT, row.limit - len(row.tokens) - 1)]
        # The token after a draft is sampled anyway, so a stop token need never be fed.
        draft = draft[: next((i for i, t in enumerate(draft) if t in self._stop_tokens), None)]
        if row.constrained and row.grammars:
            draft = row.grammars.legal_part(row.matcher, draft)
        if self._scheduler.make_room(row, len(row.tokens) + len(draft)):
            row.draft = draft
        return len(row.draft)

    def timed(self, feeds: list[Feed], seconds: float) -> None:
        if self._proposer and all(feed.logits == len(feed.tokens) for feed in feeds):
            self._governor.timed(sum(feed.logits for feed in feeds), seconds)

    def forget(self, row: Generation) -> None:
        for proposer in self._jump, self._proposer:
            if proposer:
                proposer.forget(row)
