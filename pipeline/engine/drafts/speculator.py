"""Gathers each step's drafts: what a grammar forces, then what a proposer guesses."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from pipeline.answers.reasoning import Phase
from pipeline.engine.drafts.audit import DraftAudit
from pipeline.engine.drafts.governor import Governor
from pipeline.engine.drafts.jump import JumpForward
from pipeline.engine.kv.layout import LONGEST_DRAFT, Layout, placeholder, read_tokens
from pipeline.engine.schedule.sequence import Scheduled, Sequence

_DRAFTED = Phase.ANSWER, Phase.REASONING  # the others last only a few tokens


class Proposal(NamedTuple):
    """Each sequence's draft. It may be placeholders for the tokens of `unread`."""

    tokens: list[list[int]]
    unread: mx.array | None = None

    @classmethod
    def on_device(
        cls, asked: list[Sequence], drafted: list[Sequence], unread: mx.array
    ) -> "Proposal":
        """`unread` has as many tokens for each of `drafted`, one sequence after another."""
        size = len(unread) // len(drafted)
        own = {
            s: [placeholder(row * size + i) for i in range(size)] for row, s in enumerate(drafted)
        }
        return cls([own.get(sequence, []) for sequence in asked], unread)


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence], fed: int, ending: bool) -> Proposal:
        """For a step that already feeds `fed` tokens. `ending` if no other rows are waiting."""

    def forget(self, sequence: Sequence) -> None: ...


@dataclass
class Speculator:
    layout: Layout
    stop_tokens: frozenset[int]
    max_draft_tokens: int  # in a step, since each needs logits
    governor: Governor
    governed: bool  # whether the governor may stop all drafting
    jump: JumpForward | None = None
    proposer: Proposer | None = None
    auditor: DraftAudit | None = None  # for a draft model
    device_drafts: mx.array | None = None  # a draft model's, for this step
    _ending: bool = False
    _prefill: bool = False  # whether this step has some, which decides its account

    def propose(self, decoding: list[Scheduled], fed: int, ending: bool) -> None:
        self.device_drafts = None
        self._ending = ending
        self._prefill = fed > len(decoding)
        if not self.jump:  # every kind of speculation includes it
            return
        allowed = not self.governed or self.governor.allows(self._prefill)
        if not allowed and not (self._prefill and self.governor.dwarfs_overhead(fed)):
            return
        entries = [
            entry
            for entry in decoding
            if entry.end > entry.sequence.prompt_length and entry.sequence.phase in _DRAFTED
        ]
        budget = self.max_draft_tokens
        constrained = [entry for entry in entries if entry.sequence.grammar]
        if constrained:
            least = self.governor.least_chance(fed)
            for entry in constrained:
                budget -= self._offer(entry, self.jump.propose(entry.sequence, least), budget)
        entries = [entry for entry in entries if not entry.draft]
        if allowed and self.proposer and entries:
            sequences = [entry.sequence for entry in entries]
            guesses, self.device_drafts = self.proposer.propose(
                sequences, fed + self.max_draft_tokens - budget, ending
            )
            for entry, guess in zip(entries, guesses, strict=True):
                budget -= self._offer(entry, guess, budget)

    def _offer(self, entry: Scheduled, guess: list[int], budget: int) -> int:
        if not guess:
            return 0
        sequence = entry.sequence
        # The token after a draft is sampled anyway, so a stop token need never be fed.
        guess = guess[: next((i for i, t in enumerate(guess) if t in self.stop_tokens), None)]
        if sequence.grammar and self.device_drafts is None:
            guess = sequence.grammar.legal_part(guess)
        # If the newest token is unread, the guess begins with a guess at that one.
        draft = guess[sequence.has_unread_token :][
            : min(LONGEST_DRAFT, budget, sequence.limit - entry.end - 1)
        ]
        if draft and self.layout.reserve(
            sequence.kv, entry.start, entry.end + len(draft), drafts=1
        ):
            entry.draft = draft
        return len(entry.draft)

    def read_drafts(self, plan: list[Scheduled]) -> None:
        if self.device_drafts is not None:
            tokens = read_tokens(self.device_drafts)
            for entry in plan:
                entry.draft = [tokens[~token] if token < 0 else token for token in entry.draft]

    @property
    def uses_draft_model(self) -> bool:
        return self.auditor is not None

    def needs_result(self, plan: list[Scheduled]) -> bool:
        """A draft model starts from the host's tokens, so none of them may be unread."""
        return self.uses_draft_model or any(entry.draft for entry in plan)

    def observe(self, plan: list[Scheduled], seconds: float) -> None:
        fed = sum(entry.end - entry.start for entry in plan)
        drafted = sum(len(e.draft) for e in plan)
        accepted = np.array([e.accepted for e in plan])
        if self.auditor:
            if drafted:
                drafting = [entry.sequence for entry in plan if entry.draft]
                self.auditor.observe(drafting, fed, int(accepted.sum()), seconds)
            return
        gained = float(accepted.sum())
        if gained and self._ending:
            remaining = np.array([entry.sequence.tokens_to_go for entry in plan]) + accepted
            gained = self.governor.tail_gain(fed, remaining.clip(1), accepted)
        self.governor.observe(fed, drafted, gained, seconds, self._prefill)

    def time_plain_step_if_due(self) -> bool:
        return self.auditor is not None and self.auditor.run()

    def forget(self, sequence: Sequence) -> None:
        for proposer in self.jump, self.proposer:
            if proposer:
                proposer.forget(sequence)
