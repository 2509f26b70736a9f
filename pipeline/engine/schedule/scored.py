"""A sequence whose answer is scored instead of sampled, and how its KV goes back to a fork."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from pipeline.answers.reasoning import Phase
from pipeline.engine.kv.layout import Layout, SnapshotHandle
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.engine.schedule.sequence import Scheduled, Sequence
from pipeline.engine.scoring.search import Search
from pipeline.engine.scoring.spellings import trie_of
from pipeline.records import Answer, Score
from pipeline.text.tokenizer import Tokenizer


class ScoredSequence(Sequence):
    """It reasons as any other does. From where its answer would begin, its tokens are those of
    one branch of a trie after another, and it is fed them as it would be a prompt."""

    def __init__(self, score: Score, prompt: list[int], tokenizer: Tokenizer) -> None:
        self.search = Search(trie_of(score, prompt, tokenizer))
        self._answer_start = 0  # none while it reasons
        super().__init__(score, prompt, tokenizer, None)
        self._begin()

    def _longest(self) -> int:
        """Its reasoning must leave room for what is scored."""
        return self._tokenizer.context - self.search.trie.longest + 1

    def _begin(self) -> None:
        if self.phase is Phase.ANSWER and not (self.finish_reason or self._answer_start):
            self._answer_start = len(self.tokens)
            self.limit = len(self.tokens)  # and it stays so, since nothing more is sampled

    def append(self, token: int) -> bool:
        goes_on = super().append(token)
        self._begin()
        return goes_on

    @property
    def has_unread_token(self) -> bool:
        return not self._answer_start and super().has_unread_token

    @property
    def needs_prefill(self) -> bool:
        if not self._answer_start:
            return super().needs_prefill
        return self.computed < len(self.tokens)

    def capacity(self, answer_length: int) -> int:
        if not self._answer_start:
            return super().capacity(answer_length)
        return self._answer_start + self.search.trie.longest

    def backtrack_points(self) -> set[int]:
        if not self._answer_start:
            return set()
        return {self._answer_start + depth for depth in self.search.forks()}

    @property
    def _next_scored(self) -> int:
        """The position whose logits the search needs next."""
        return self._answer_start + self.search.depth - 1

    def chunk(self, start: int, end: int) -> Scheduled:
        if not self._answer_start:
            return super().chunk(start, end)
        return Scheduled(
            self,
            start,
            end,
            samples=False,
            scored_from=self._next_scored,
            branch=self.search.branch,
        )

    def unscored(self, entry: Scheduled) -> range:
        """Those of a launched entry's logits that are to be scored.

        The entry was scheduled before the last step was read. Since then its token may have ended
        the reasoning, or a restart may have made it a repeat.
        """
        branch = entry.branch or self.search.trie.root
        if self.finish_reason or not self._answer_start or branch is not self.search.branch:
            return range(0)
        first = entry.end - (entry.num_logits - len(entry.draft))
        return range(max(self._next_scored - first, 0), entry.end - first)

    def take(self, positions: int, logprobs: np.ndarray) -> int:
        """Take the scores of `search.targets`. Returns how many of its tokens stay as they were."""
        before = self.search.branch
        self.search.take(positions, logprobs)
        if self.search.is_done:
            self.finish_reason = "stop"
        if self.search.branch is before:
            return len(self.tokens)
        start = self._answer_start
        branch = self.search.branch.fed
        kept = start + common_length(self.tokens[start:], branch)
        self.tokens[start:] = branch
        self.limit = len(self.tokens)
        return kept

    def unfinished(self) -> Answer:
        """Only its reasoning is worth saving."""
        end = self._answer_start or len(self.tokens)
        tokens = self.tokens[self.prompt_length : end].tolist()
        return replace(super().unfinished(), tokens=tokens, completion_tokens=len(tokens))

    def answer(self) -> Answer:
        if self.finish_reason == "error":
            return super().answer()
        if not self._answer_start:
            return replace(super().answer(), answered=False)
        del self.tokens[self._answer_start :]
        likelihoods = self.search.likelihoods()
        return replace(
            super().answer(), likelihoods=likelihoods, scored_tokens=self.search.positions
        )


class Backtracker:
    """Takes a scored sequence's KV back to where its next branch parts from the last.

    With full attention alone, the next feed just starts earlier. A window or a recurrent state
    cannot go back, so there the sequence leaves a snapshot at each fork, and opens it again.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._snapshots: dict[Sequence, dict[int, SnapshotHandle]] = defaultdict(dict)  # by length

    def wanted(self, sequence: Sequence) -> set[int]:
        """The lengths at which it is to leave a snapshot."""
        if self._layout.can_truncate:
            return set()
        return sequence.backtrack_points()

    def save(self, sequence: Sequence) -> bool:
        """Leave a snapshot, if the sequence is at a fork. False if there is no room for it."""
        length = sequence.computed
        if length not in self.wanted(sequence) or length in self._snapshots[sequence]:
            return True
        snapshot = self._layout.snapshot(sequence.kv, length)
        if snapshot is None:
            return False
        self._snapshots[sequence][length] = snapshot
        return True

    def rewind(self, sequence: Sequence, length: int) -> int | None:
        """Go back at least as far as `length`. Returns how far, or None if the KV is of no use."""
        if self._layout.can_truncate or length >= sequence.computed:
            return min(length, sequence.computed)
        self.drop(sequence, beyond=length)
        snapshots = self._snapshots.get(sequence)
        if not snapshots:
            return None
        self._layout.close(sequence.kv)
        length = max(snapshots)
        sequence.kv = self._layout.open(snapshots[length], length, sequence.capacity(0))
        return length if sequence.kv else None

    def drop(self, sequence: Sequence, beyond: int = 0) -> bool:
        """Drop its snapshots that are longer than `beyond`. Returns whether there were any."""
        snapshots = self._snapshots.pop(sequence, {})
        for length, snapshot in snapshots.items():
            if length > beyond:
                self._layout.drop(snapshot)
            else:
                self._snapshots[sequence][length] = snapshot
        return max(snapshots, default=0) > beyond
