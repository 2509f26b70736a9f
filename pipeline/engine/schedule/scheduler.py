"""Chooses what each step feeds: who is admitted, who prefills how much, and who is pushed back.

A row is queued, then seated, then started, when it gets its KV. The first row to reach a prefix
that others share leaves a snapshot there; they stay seated until it has.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from pipeline.engine.kv.layout import Layout
from pipeline.engine.schedule.prefix_cache import PrefixCache
from pipeline.engine.schedule.prefix_tree import Node

if TYPE_CHECKING:
    from pipeline.engine.schedule.sequence import Generation

_GROWTH = 64  # tokens of KV that a row reserves at a time
_TURN_MARGIN = 8  # tokens at a prompt's end that the next turn's template may write differently


@dataclass(frozen=True)
class Limits:
    batch_size: int
    prefill_step: int
    scores: int = 1 << 60  # query-key pairs of a step's prefill, and of its decoding


@dataclass(eq=False, slots=True)
class _Seat:
    rank: tuple[Any, ...]
    row: "Generation"
    leaf: Node
    room: int = 0
    stops: list[Node] = field(default_factory=list)  # where it owes a snapshot

    def __lt__(self, other: "_Seat") -> bool:
        return self.rank < other.rank


class Scheduler:
    def __init__(self, layout: Layout, prefixes: PrefixCache, limits: Limits) -> None:
        self._layout, self._prefixes, self.limits = layout, prefixes, limits
        self._seats: dict[str, _Seat] = {}
        self._queue: list[_Seat] = []
        self._seated: list[_Seat] = []
        self._started: dict[_Seat, None] = {}  # oldest first
        self._arrivals = count()
        self._expected = 256.0  # the length of an answer, going by those so far
        self._full = False  # memory ran short, and no row has left since
        self.too_large: list[Generation] = []

    def __len__(self) -> int:
        return len(self._seats)

    def find(self, key: str) -> "Generation | None":
        return self._seats[key].row if key in self._seats else None

    def add(self, rows: list["Generation"]) -> None:
        # The last token is left out of the tree: feeding it is what gives the first logits.
        leaves = [self._prefixes.tree.insert(row.tokens[:-1], live=True) for row in rows]
        arrival = next(self._arrivals)
        for index, (row, leaf) in enumerate(zip(rows, leaves, strict=True)):
            # Rows of one prefix are neighbours, and longer rows come first.
            groups = [(-n.depth, n.serial) for n in self._prefixes.shared(leaf.path(), 0)]
            rank = (-row.request.priority, arrival, [*groups, (-leaf.depth, -1)], index)
            self._seats[row.request.key] = seat = _Seat(rank, row, leaf)
            heapq.heappush(self._queue, seat)

    def seat(self) -> list["Generation"]:
        """Fill the batch from the queue. Returns the rows that the next step may feed."""
        free = self.limits.batch_size - len(self._started) - len(self._seated)
        # Where prefill needs a pass of its own, rows enter several at a time.
        if self._layout.packed or free >= min(self.limits.batch_size // 8, len(self._queue)):
            while free > 0 and self._queue:
                seat = heapq.heappop(self._queue)
                if self._seats.get(seat.row.request.key) is seat:
                    self._seated.append(seat)
                    free -= 1
        return [seat.row for seat in (*self._started, *self._seated)]

    def schedule(self) -> list[tuple["Generation", int]]:
        """Rows, each with how many of its unfed tokens to feed."""
        self.seat()
        for seat in [seat for seat in self._started if len(seat.row.tokens) > seat.room]:
            self._grow(seat)
        plan, tokens, scores = [], self.limits.prefill_step, self.limits.scores
        for seat in (*self._started, *self._seated):
            row = seat.row
            if row.sequence is not None and row.sequence.length == len(row.tokens) - 1:
                plan.append((row, 1))
                continue
            if tokens <= 0 or scores <= 0 or (row.sequence is None and not self._start(seat)):
                continue
            end = min(self._next_stop(seat), row.sequence.length + tokens)
            size = min(end - row.sequence.length, max(scores // end, 1), self._layout.max_feed)
            plan.append((row, size))
            tokens, scores = tokens - size, scores - size * end
        return plan

    def _turn_stop(self, row: "Generation") -> int:
        """KV that cannot be trimmed is also kept a little before the prompt's end."""
        keeps = row.request.continues and not self._layout.trims
        return row.prompt_length - _TURN_MARGIN if keeps else 0

    def _next_stop(self, seat: _Seat) -> int:
        row = seat.row
        stops = [*(node.depth for node in seat.stops), self._turn_stop(row), len(row.tokens)]
        return min(stop for stop in stops if stop > row.sequence.length)

    def _start(self, seat: _Seat) -> bool:
        row, path = seat.row, seat.leaf.path()
        source, length = self._prefixes.best(path)
        if self._full or any(node.builder and node.depth > length for node in path):
            return False
        contexts = sum(len(other.row.tokens) for other in self._started)
        if contexts and contexts + len(row.tokens) > self.limits.scores:
            return False
        prefix = self._prefixes.fetch(source) if source else None
        if source and prefix is None:  # its file was damaged
            return self._start(seat)
        room = max(len(row.tokens), min(row.limit, row.prompt_length + int(self._expected)))
        while not (sequence := self._layout.open(prefix, length, room)):
            if self._prefixes.evict(needed_too=not self._started, spare=source):
                continue
            if self._started:
                self._full = True
                return False
            if room > len(row.tokens):
                room = len(row.tokens)
            elif source:
                source, prefix, length = None, None, 0
            else:
                self._refuse(seat)
                return False
        row.sequence, seat.room = sequence, room
        seat.stops = self._prefixes.shared(path, length)
        for node in seat.stops:
            node.builder = seat
        if source and 2 * length > source.depth:  # more than borrowing its system prompt
            self._prefixes.used(source)
        self._seated.remove(seat)
        self._started[seat] = None
        return True

    def make_room(self, row: "Generation", length: int) -> bool:
        """Reserve KV up to `length`, if it is free for the taking."""
        seat = self._seats[row.request.key]
        if length > seat.room:
            room = max(length, min(length + _GROWTH, row.limit))
            if not self._layout.reserve(row.sequence, room):
                return False
            seat.room = room
        return True

    def _grow(self, seat: _Seat) -> None:
        while seat in self._started and not self.make_room(seat.row, len(seat.row.tokens)):
            if self._prefixes.evict(needed_too=len(self._started) == 1):
                continue
            if len(self._started) == 1:
                self._refuse(seat)
            else:  # the newest row has the least to lose, and keeps its tokens
                newest = next(reversed(self._started))
                self._stop(newest)
                self._seated.insert(0, newest)
                self._full = True

    def fed(self, row: "Generation") -> None:
        """Leave the snapshots that a row owes, now that it has been fed up to them."""
        seat = self._seats[row.request.key]
        if seat.stops and seat.stops[0].depth == row.sequence.length:
            node = seat.stops.pop(0)
            node.builder = None
            self._prefixes.publish(node, row.sequence, row.tokens)
            seat.room = 0  # a snapshot may take the page that the row was filling
        if self._turn_stop(row) == row.sequence.length:
            self._prefixes.keep(row.sequence, row.tokens)

    def remove(self, row: "Generation") -> None:
        seat = self._seats.pop(row.request.key)
        if row.finish_reason:
            self._expected += (len(row.tokens) - row.prompt_length + 16 - self._expected) / 8
            if row.request.continues:
                self._prefixes.keep(row.sequence, row.tokens)
        if seat in self._started:
            self._stop(seat)
        elif seat in self._seated:
            self._seated.remove(seat)
        self._prefixes.retire(seat.leaf)
        self._full = False

    def _stop(self, seat: _Seat) -> None:
        del self._started[seat]
        self._layout.close(seat.row.sequence)
        seat.row.sequence = None
        for node in seat.stops:
            node.builder = None

    def _refuse(self, seat: _Seat) -> None:
        self.remove(seat.row)
        self.too_large.append(seat.row)
