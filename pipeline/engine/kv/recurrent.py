"""Recurrent layers in a packed pass.

Feeds go through each convolution and recurrence in groups: a block of decoding rows, or some other
feeds of one length. A refused draft is undone by replaying its group's recurrence, which multiplies
no weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import mlx.core as mx
import numpy as np

from pipeline.engine.kv.states import (
    Arrays,
    Block,
    Replay,
    Replays,
    Seat,
    State,
    States,
    Undo,
    read,
)
from pipeline.engine.model.hooks import RecurrentCache, Scan
from pipeline.engine.model.specs import RecurrentSpec

_EMPTY = -1  # the token of a seat that nobody has


class StateFeed(NamedTuple):
    """What the recurrent layers need to know of a feed."""

    state: State
    start: int
    length: int
    undoable: int
    decodes: bool  # it is one token whose logits are wanted, as the next will be
    first: int  # where its first token is in the pass


@dataclass(eq=False)
class _Group:
    """Feeds of one length, which go through each recurrence in one call."""

    tokens: np.ndarray  # (rows, length): where each token is in the pass
    before: Arrays  # each layer takes its own out, so that it is freed once it has been read
    after: Block
    replays: Replays | None = None  # if it has drafts

    def __post_init__(self) -> None:
        flat = self.tokens.ravel().clip(0)  # an empty seat is fed any token
        self._is_decoding = self.tokens.shape[1] == 1
        in_order = (np.diff(flat) == 1).all()
        self._index = slice(int(flat[0]), int(flat[-1]) + 1) if in_order else mx.array(flat)

    def rows(self, x: mx.array) -> mx.array:
        """From (tokens, 1, ...) to (rows, length, ...)."""
        own = x[self._index]
        return own if self._is_decoding else own.reshape(*self.tokens.shape, *x.shape[2:])


def rewind(targets: Iterable[tuple[State, int]]) -> None:
    """Bring each state back to a length within its drafts."""
    alike = defaultdict(list)
    for state, length in targets:
        if length < state.length:
            undo = next(undo for undo in reversed(state.undo) if undo.start <= length)
            state.length = length
            state.undo = []
            alike[undo.replays, length - undo.start].append((state, undo.row))
    for (replays, kept), pairs in alike.items():
        rows = mx.array([row for _, row in pairs])
        block = Block(len(pairs), {key: redo(rows, kept) for key, redo in replays.arrays.items()})
        mx.async_eval(block.arrays)
        for row, (state, _) in enumerate(pairs):
            state.seat = Seat(block, row)


class RecurrentPass:
    """One pass's groups, which all its recurrent layers share."""

    def __init__(self, states: States, feeds: list[StateFeed]) -> None:
        """Moves each feed's state on. Its arrays are filled in as the layers run."""
        rewind((feed.state, feed.start) for feed in feeds)
        fed = {feed.state: feed for feed in feeds}
        seated = states.seat([f.state for f in feeds if f.decodes and not f.undoable])
        blocks = dict.fromkeys(seat.block for seat in seated)
        states.set_aside(fed, blocks)

        standing = defaultdict(list)
        for feed in feeds:
            if seated.get(feed.state.seat) is not feed.state:
                standing[feed.length, bool(feed.undoable)].append(feed)
        # These may read a block's state, so they come before it is handed to its own group.
        others: list[_Group] = []
        for alike in standing.values():
            others += map(_standing_group, _split(alike, states.block_rows // 2))
        firsts = {seat: fed[state].first for seat, state in seated.items()}
        self.groups = [*(_block_group(block, firsts) for block in blocks), *others]

        for feed in feeds:
            feed.state.length = feed.start + feed.length
            feed.state.promised = 0
            if not feed.undoable:
                feed.state.undo = []
        size = sum(feed.length for feed in feeds)
        order = np.concatenate([group.tokens.ravel() for group in self.groups])
        in_order = np.array_equal(order, np.arange(size))
        self._back = None if in_order else mx.array(np.argsort(order)[-size:])
        self.empty = cache(lambda width, dtype: mx.zeros((size, 0, width), dtype))

    def pack(self, parts: list[mx.array]) -> mx.array:
        """The reverse of each group's `rows`."""
        tokens = mx.concatenate([x if x.shape[1] == 1 else x.flatten(0, 1)[:, None] for x in parts])
        return tokens if self._back is None else tokens[self._back]

    def pending(self) -> list[Arrays]:
        return [group.after.arrays for group in self.groups]


def _block_group(block: Block, firsts: dict[Seat, int]) -> _Group:
    tokens = [[firsts.get(Seat(block, row), _EMPTY)] for row in range(block.size)]
    before = block.arrays
    block.arrays = {}
    return _Group(np.array(tokens, np.int32), before, block)


def _split(feeds: list[StateFeed], largest: int) -> Iterator[list[StateFeed]]:
    """Into a few sizes, all powers of two, so that their buffers are reused."""
    while feeds:
        size = min(1 << (len(feeds).bit_length() - 1), largest)
        yield feeds[:size]
        feeds = feeds[size:]


def _standing_group(feeds: list[StateFeed]) -> _Group:
    length = feeds[0].length
    tokens = np.add.outer([feed.first for feed in feeds], np.arange(length)).astype(np.int32)
    group = _Group(tokens, read([feed.state.seat for feed in feeds]), Block(len(feeds)))
    if feeds[0].undoable:
        group.replays = Replays()
    for row, feed in enumerate(feeds):
        feed.state.seat = Seat(group.after, row)
        if group.replays:
            feed.state.undo.append(Undo(group.replays, row, feed.start, feed.start + length))
    return group


class PackedState(RecurrentCache):
    """One layer's cache. An array with three axes holds a convolution's last inputs."""

    def __init__(self, layer: int, spec: RecurrentSpec, packed: RecurrentPass) -> None:
        self._zeros = spec.zeros
        self._pass = packed
        axes = {(layer, slot): x.ndim for slot, x in enumerate(spec.zeros) if x is not None}
        self._tails = [key for key in axes if axes[key] == 3]
        self._states = [key for key in axes if axes[key] != 3]

    def __getitem__(self, slot: int) -> mx.array | Self | None:
        zeros = self._zeros[slot]
        if zeros is None:
            return None
        if zeros.ndim == 3:
            return self._pass.empty(zeros.shape[2], zeros.dtype)
        return self

    def convolve(self, convolution: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        key = self._tails.pop(0)
        parts = []
        for group in self._pass.groups:
            tail = group.before.pop(key)
            inputs = mx.concatenate([tail, group.rows(x)], axis=1)
            span = tail.shape[1]
            parts.append(convolution(inputs))
            group.after.arrays[key] = mx.contiguous(inputs[:, -span:])
            if group.replays:
                group.replays.arrays[key] = _tail_replay(inputs, span)
        return self._pass.pack(parts)

    def scan(self, recurrence: Scan, inputs: list[mx.array]) -> mx.array:
        key = self._states.pop(0)
        parts = []
        for group in self._pass.groups:
            before = group.before.pop(key)
            rows = [group.rows(x) for x in inputs]
            out, group.after.arrays[key] = recurrence(rows, before)
            parts.append(out)
            if group.replays:
                group.replays.arrays[key] = _scan_replay(recurrence, rows, before)
        return self._pass.pack(parts)


def _tail_replay(inputs: mx.array, span: int) -> Replay:
    return lambda rows, kept: inputs[:, kept : kept + span][rows]


def _scan_replay(recurrence: Scan, inputs: list[mx.array], before: mx.array) -> Replay:
    def replay(rows: mx.array, kept: int) -> mx.array:
        if not kept:
            return before[rows]
        return recurrence([x[:, :kept][rows] for x in inputs], before[rows])[1]

    return replay
