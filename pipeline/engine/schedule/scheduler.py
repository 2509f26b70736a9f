"""Chooses what each step feeds, and applies its result. Nothing else changes a sequence's length.

A sequence waits, is admitted to the batch, and runs once it has KV. The first to reach a prefix
that others share leaves a snapshot there, and they start when it has. A step is scheduled before
the last one's tokens are known, so a sequence that has just stopped may be fed once more, in vain.
"""

import heapq
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.layout import Layout
from pipeline.engine.schedule.costs import TILE, StepCosts
from pipeline.engine.schedule.forks import Forks
from pipeline.engine.schedule.prefix_cache import PrefixCache
from pipeline.engine.schedule.scored import ScoredSequence
from pipeline.engine.schedule.sequence import Scheduled, Sequence
from pipeline.engine.schedule.slow_start import SlowStart
from pipeline.engine.schedule.tiles import fit_to_tiles
from pipeline.records import Usage

# Gives drafts to decoding entries. It is told the step's tokens, and whether none are waiting.
Propose = Callable[[list[Scheduled], int, bool], None]
Logprobs = list[list[tuple[int, float]]]

_TURN_MARGIN = 8  # tokens at a prompt's end that the next turn's template may write differently
_STEPS_PER_RANKING = 8  # a change in the batch copies recurrent state, so ranks last a while


@dataclass(frozen=True)
class Limits:
    batch_size: int
    prefill_step: int
    score_bytes: int = 1 << 60  # for the attention of a step's prefill, and of its decoding
    scored: int = 1 << 30  # positions in a step, since each has logits


class Scores(NamedTuple):
    """The log probabilities of what a sequence's search asked for at its next positions."""

    sequence: ScoredSequence
    positions: int
    logprobs: np.ndarray


class Scheduler:
    def __init__(
        self, layout: Layout, prefixes: PrefixCache, limits: Limits, costs: StepCosts, usage: Usage
    ) -> None:
        self._layout, self._prefixes, self.limits = layout, prefixes, limits
        self.costs, self._usage = costs, usage
        self._slow_start = SlowStart(costs, limits.batch_size)
        self._forks = Forks(layout)
        self._sequences: dict[str, Sequence] = {}
        self._waiting: list[tuple[tuple[object, ...], Sequence]] = []  # a heap
        self._admitted: list[Sequence] = []
        self._running: dict[Sequence, None] = {}  # oldest first
        self._arrivals, self._steps = count(), count()
        self._expected = 256.0  # the length of an answer, going by those so far
        # Memory ran short. None may start until one leaves, or they would preempt each other.
        self._full = False
        self.too_large: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def find(self, key: str) -> Sequence | None:
        return self._sequences.get(key)

    def _holds(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.request.key) is sequence

    def add(self, sequences: list[Sequence]) -> None:
        # The last token is left out of the tree: feeding it is what gives the first logits.
        for sequence in sequences:
            sequence.leaf = self._prefixes.tree.insert(sequence.tokens[:-1], live=True)
        arrival = next(self._arrivals)
        for index, sequence in enumerate(sequences):
            # Sequences of one prefix are neighbours, and longer ones come first.
            leaf = sequence.leaf
            groups = [(-node.depth, node.serial) for node in self._prefixes.shared(leaf.path(), 0)]
            request = sequence.request
            urgency = -request.priority, not request.resume, request.block, arrival
            sequence.order = (*urgency, [*groups, (-leaf.depth, -1)], index)
            self._sequences[request.key] = sequence
            heapq.heappush(self._waiting, (sequence.order, sequence))
        # Those that have not begun give way, so that a row's next step precedes a new row.
        for sequence in [s for s in self._admitted if not s.started]:
            self._admitted.remove(sequence)
            heapq.heappush(self._waiting, (sequence.order, sequence))

    def admit(self) -> list[Sequence]:
        """Fill the batch. Returns the sequences that the next step may touch."""
        size = self.limits.batch_size
        busy = sum(s.length < s.limit or s.needs_prefill for s in self._running)
        free = size - len(self._admitted) - busy
        if not self._layout.packed:  # prefill needs a pass of its own, so several enter at a time
            free = free if free >= min(size // 8, len(self._waiting)) else 0
        elif size >= TILE and len(self) < 2 * size:
            free = len(self)  # the last few take turns with the rest, or they would run on alone
        while free > 0 and self._waiting:
            _, sequence = heapq.heappop(self._waiting)
            if self._holds(sequence):
                self._admitted.append(sequence)
                free -= 1
        return [*self._running, *self._admitted]

    def schedule(self, propose: Propose) -> list[Scheduled]:
        self.admit()
        decoding = self._decode()
        self._slow_start.note_decoding(len(decoding))
        prefilling, more = self._prefill()
        # Making room for one sequence may have preempted another.
        decoding, prefilling = ([e for e in x if e.sequence.kv] for x in (decoding, prefilling))
        fed = len(decoding) + sum(entry.size for entry in prefilling)
        if more and fed > TILE:  # prefill will fill the last tile, so no draft is free
            fed -= fed % self.costs.tile
        propose(decoding, fed, not self._waiting)
        fit_to_tiles(decoding, prefilling, more, self.costs)
        return decoding + prefilling

    def _decode(self) -> list[Scheduled]:
        if next(self._steps) % _STEPS_PER_RANKING == 0:
            for sequence in self._running:
                sequence.rank = _rank(sequence)
        ready = [s for s in self._running if not s.needs_prefill and s.length < s.limit]
        ready = sorted(ready, key=lambda s: s.rank)[: self.limits.batch_size]
        ready = [sequence for sequence in ready if self._make_room(sequence, 1)]
        return [Scheduled(s, s.computed, s.computed + 1, True) for s in ready if s.kv]

    def _prefill(self) -> tuple[list[Scheduled], bool]:
        """The chunks, and whether the step's limit is what ended them."""
        chunks, tokens, scores = [], self.limits.prefill_step, self.limits.score_bytes
        logits = self.limits.scored
        for sequence in [s for s in (*self._running, *self._admitted) if s.needs_prefill]:
            if min(tokens, scores, logits) <= 0:
                break
            if not ((sequence.kv or self._start(sequence)) and self._save_fork(sequence)):
                continue
            start = sequence.computed
            size = min(self._next_stop(sequence) - start, tokens, self._layout.max_feed)
            if each := self._layout.score_bytes(size) * (start + size):
                size = min(size, max(scores // each, 1))
            if size := self._make_room(sequence, size):
                chunks.append(chunk := sequence.chunk(start, start + size))
                if not chunk.samples:
                    chunk.end -= max(chunk.logits - logits, 0)
                tokens, scores = tokens - chunk.size, scores - chunk.size * each
                logits -= chunk.logits - chunk.draws
        return chunks, min(tokens, logits) <= 0

    def _turn_stop(self, sequence: Sequence) -> int:
        """KV that cannot be trimmed is also kept a little before the prompt's end."""
        keeps = sequence.request.continues and not self._layout.trims
        return sequence.prompt_length - _TURN_MARGIN if keeps else 0

    def _next_stop(self, sequence: Sequence) -> int:
        stops = [*(n.depth for n in sequence.branches), self._turn_stop(sequence), sequence.length]
        stops += self._forks.wanted(sequence)
        return min(stop for stop in stops if stop > sequence.computed)

    def _save_fork(self, sequence: Sequence) -> bool:
        """Whether it may go on. With no room for a snapshot, all but the oldest wait for some."""
        while not self._forks.save(sequence):
            alone = len(self._running) == 1
            if self._prefixes.evict(needed_too=alone):
                continue
            if alone:  # it will compute its prompt again instead
                break
            self._full = True
            if sequence is not next(iter(self._running)):
                return False
            self._preempt(next(reversed(self._running)))
        return True

    def _start(self, sequence: Sequence) -> bool:
        if self._running and self._slow_start.is_pausing:
            return False
        path, size = sequence.leaf.path(), len(sequence.tokens)
        source, length = self._prefixes.best(path)
        if self._full or any(node.pending and node.depth > length for node in path):
            return False
        contexts = sum(len(other.tokens) for other in self._running)
        if contexts and (contexts + size) * self._layout.score_bytes(1) > self.limits.score_bytes:
            return False
        prefix = self._prefixes.fetch(source) if source else None
        if source and prefix is None:  # its file was damaged
            return self._start(sequence)
        room = sequence.room(int(self._expected))
        while not (kv := self._layout.open(prefix, length, room)):
            if self._prefixes.evict(needed_too=not self._running, spare=source):
                continue
            if self._running:
                self._full = True
                return False
            if room > size:
                room = size
            elif source:
                source, prefix, length = None, None, 0
            else:
                self._refuse(sequence)
                return False
        sequence.kv, sequence.computed, sequence.rank = kv, length, _rank(sequence)
        sequence.branches = self._prefixes.shared(path, length)
        for node in sequence.branches:
            node.pending = True
        if source and 2 * length > source.depth:  # a next turn, not just its system prompt
            self._prefixes.release(source)
        self._slow_start.note_start(size - length if sequence.request.resume else 0)
        self._admitted.remove(sequence)
        self._running[sequence] = None
        return True

    def _make_room(self, sequence: Sequence, size: int) -> int:
        """Reserve KV for up to `size` more tokens, and return for how many."""
        start = sequence.computed
        while sequence.kv and not self._layout.reserve(sequence.kv, start, start + size):
            alone = len(self._running) == 1
            if self._prefixes.evict(needed_too=alone) or (alone and self._forks.drop(sequence)):
                continue
            if size > 1:
                size //= 2
            elif not alone:  # the newest has the least to lose, and keeps its tokens
                self._preempt(next(reversed(self._running)))
                self._full = True
            elif sequence.unread:  # that token may yet end it
                return 0
            elif sequence.restarted_at < len(sequence.tokens):
                # Its pages lie where the batch left them. From an empty pool it may well fit.
                sequence.restarted_at, self._full = len(sequence.tokens), False
                self._preempt(sequence)
            else:
                self._refuse(sequence)
        return size if sequence.kv else 0

    def advance(self, plan: list[Scheduled]) -> None:
        """The plan's pass is queued. Leave the snapshots that it reaches."""
        self._usage.steps += 1
        sampled = 0
        for entry in plan:
            sequence = entry.sequence
            sequence.computed, sequence.sampled_at = entry.end, sampled
            sampled += entry.draws
            self._usage.prompt_computed += max(
                min(entry.end, sequence.prompt_length) - entry.start, 0
            )
            if sequence.branches and sequence.branches[0].depth == entry.end:
                node = sequence.branches.pop(0)
                node.pending = False
                self._prefixes.publish(node, sequence.kv, sequence.tokens)
            if self._turn_stop(sequence) == entry.end:
                self._prefixes.keep(sequence.kv, sequence.tokens[: entry.end])

    def apply(
        self, plan: list[Scheduled], tokens: list[int], logprobs: Logprobs, scores: list[Scores]
    ) -> list[Sequence]:
        """Give each sequence the tokens sampled or scored for it. Returns those that finished."""
        finished, first = [], 0
        for entry in plan:
            sequence, own = entry.sequence, slice(first, first := first + entry.draws)
            # Since it was scheduled, a sequence may have stopped, or had text written for it.
            # One that has gone on to be scored is at its limit.
            is_current = entry.end == len(sequence.tokens) < sequence.limit
            if entry.samples and is_current and self._holds(sequence):
                last = self._accept(entry, tokens[own], logprobs[own])
                if sequence.finish_reason:
                    written = len(sequence.tokens) - sequence.prompt_length
                    self._expected += (written + 16 - self._expected) / 8
                    # A stop token may be in the KV already.
                    self._finish(sequence, sequence.tokens + array("i", [last]))
                    finished.append(sequence)
        for each in scores:
            if self._holds(each.sequence) and self._score(*each):
                finished.append(each.sequence)
        return finished

    def _score(self, sequence: ScoredSequence, positions: int, logprobs: np.ndarray) -> bool:
        """Move on to its next branch, if this one is scored. Returns whether it has finished."""
        read = positions - (not sequence.search.positions)  # the first is the prompt's last
        self._usage.prompt += read + (0 if sequence.started else sequence.prompt_length)
        self._usage.prompt_computed += read
        sequence.started = True
        kept = sequence.take(positions, logprobs)
        if sequence.finish_reason:
            self._finish(sequence, sequence.tokens)
        elif sequence.kv:
            if (length := self._forks.rewind(sequence, kept)) is None:
                self._preempt(sequence)
                self._full = False
            else:
                sequence.computed, sequence.restarted_at = length, 0
        return bool(sequence.finish_reason)

    def _accept(self, entry: Scheduled, tokens: list[int], logprobs: Logprobs) -> int:
        """Append tokens up to the first that differs from the draft, and return that one."""
        sequence, usage = entry.sequence, self._usage
        usage.prompt += 0 if sequence.started else sequence.prompt_length
        sequence.started = True
        for accepted, token in enumerate(tokens):
            if logprobs:
                sequence.note_logprobs(logprobs[accepted])
            if not sequence.append(token) or [token] != entry.draft[accepted : accepted + 1]:
                break
        usage.completion += len(sequence.tokens) - entry.end + sequence.stop_token
        if entry.draft:
            entry.accepted = accepted
            sequence.computed += accepted
            usage.drafted += len(entry.draft)
            usage.draft_accepted += accepted
            usage.rounds[accepted + 1] = usage.rounds.get(accepted + 1, 0) + 1
        return token

    def _finish(self, sequence: Sequence, fed: "array[int]") -> None:
        if sequence.request.continues and sequence.kv:
            self._prefixes.keep(sequence.kv, fed[: sequence.computed])
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.key]
        if sequence in self._running:
            self._stop(sequence)
        elif sequence in self._admitted:
            self._admitted.remove(sequence)
        self._prefixes.retire(sequence.leaf)
        self._full = False

    def _stop(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self._forks.drop(sequence)
        if sequence.kv:  # none if it found no room to go back to a fork
            self._layout.close(sequence.kv)
        sequence.kv, sequence.computed = None, 0
        for node in sequence.branches:
            node.pending = False

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._admitted.insert(0, sequence)

    def _refuse(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.too_large.append(sequence)


def _rank(sequence: Sequence) -> tuple[int, int]:
    """Those with the most to go come first, so that a batch ends together."""
    return -sequence.request.priority, len(sequence.tokens) - sequence.limit
