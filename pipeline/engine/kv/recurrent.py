"""Recurrent state in a packed pass.

Feeds of equal length form a group, which goes through each convolution and recurrence as one batch.
A sequence's state stays where its last group left it, so while the batch is the same nothing is
copied. A refused draft is undone by replaying its group's recurrence, which multiplies no weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import NamedTuple, Self, TypeAlias

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from pipeline.engine.model.hooks import RecurrentCache, Scan
from pipeline.engine.model.specs import RecurrentSpec

_Key: TypeAlias = tuple[int, int]  # a layer, and a slot of its cache


@dataclass(eq=False)
class _Batch:
    """The state of some sequences. Each array has a row for each, and is never written again."""

    size: int
    arrays: dict[_Key, mx.array] = field(default_factory=dict)


@dataclass(eq=False)
class _FeedGroup:
    """Feeds of one length, in one pass."""

    before: list[tuple[_Batch, int]]
    tokens: np.ndarray  # (feeds, length): where each token is in the pass
    after: _Batch
    # For each array, its value in some rows after their first tokens. None if nothing is a draft.
    replays: dict[_Key, Callable[[mx.array, int], mx.array]] | None

    def __post_init__(self) -> None:
        first, last = int(self.tokens[0, 0]), int(self.tokens[-1, -1])
        together = last - first + 1 == self.tokens.size
        self._index = slice(first, last + 1) if together else mx.array(self.tokens.ravel())
        self.read = _reader(self.before)

    def rows(self, x: mx.array) -> mx.array:
        """From (tokens, 1, ...) to (feeds, length, ...)."""
        return x[self._index].reshape(*self.tokens.shape, *x.shape[2:])


class _Undo(NamedTuple):
    group: _FeedGroup
    row: int
    start: int
    end: int


@dataclass(eq=False, slots=True)
class State:
    """One sequence's recurrent state after `length` tokens."""

    batch: _Batch
    row: int
    length: int
    undo: list[_Undo] = field(default_factory=list)  # the passes that may be taken back

    def commit(self, length: int) -> None:
        """Nothing before this will be taken back."""
        self.undo = [undo for undo in self.undo if undo.end > length]


def _reader(rows: list[tuple[_Batch, int]]) -> Callable[[_Key], mx.array]:
    """Reads these rows as one array, which is a copy unless they are a whole batch in order."""
    batch = rows[0][0]
    if rows == [(batch, row) for row in range(batch.size)]:
        return batch.arrays.__getitem__
    if all(source is batch for source, _ in rows):
        index = mx.array([row for _, row in rows])
        return lambda key: batch.arrays[key][index]
    runs = []
    for (source, shift), run in groupby(enumerate(rows), lambda x: (x[1][0], x[1][1] - x[0])):
        places = [place for place, _ in run]
        runs.append((source, slice(places[0] + shift, places[-1] + shift + 1)))
    return lambda key: mx.concatenate([source.arrays[key][run] for source, run in runs])


def detach(states: list[State]) -> None:
    """Copy these out of their batches, so that they keep no other sequence's state alive."""
    if states:
        read = _reader([(state.batch, state.row) for state in states])
        _move(states, {key: read(key) for key in states[0].batch.arrays})


def _move(states: list[State], arrays: dict[_Key, mx.array]) -> None:
    mx.async_eval(arrays)
    batch = _Batch(len(states), arrays)
    for row, state in enumerate(states):
        state.batch, state.row = batch, row


def rewind(targets: Iterable[tuple[State, int]]) -> None:
    """Bring each state back to a length within its drafts."""
    replays = defaultdict(list)
    for state, length in targets:
        if length < state.length:
            group, row, start, _ = next(undo for undo in state.undo[::-1] if undo.start <= length)
            state.length, state.undo = length, []
            if length == start:
                state.batch, state.row = group.before[row]
            else:
                replays[group, length - start].append((state, row))
    for (group, kept), pairs in replays.items():
        rows = mx.array([row for _, row in pairs])
        arrays = {key: replay(rows, kept) for key, replay in (group.replays or {}).items()}
        _move([state for state, _ in pairs], arrays)


class RecurrentLayers:
    """A model's recurrent layers, by layer index."""

    def __init__(self, specs: dict[int, RecurrentSpec]) -> None:
        self.specs = specs
        self.nbytes = sum(spec.nbytes for spec in specs.values())

    def new(self, length: int = 0, caches: list[ArraysCache] | None = None) -> State:
        """The state in mlx-lm's caches, or else that of no tokens."""
        arrays = {
            (layer, slot): caches[layer][slot].astype(zeros.dtype) if caches else zeros
            for layer, spec in self.specs.items()
            for slot, zeros in enumerate(spec.zeros)
            if zeros is not None
        }
        return State(_Batch(1, arrays), 0, length)

    def export(self, state: State, layer: int) -> ArraysCache:
        """For a state that is alone in its batch."""
        cache = ArraysCache(len(self.specs[layer].zeros))
        cache.cache = [state.batch.arrays.get((layer, slot)) for slot in range(len(cache.cache))]
        return cache


class RecurrentPass:
    def __init__(self, feeds: list[tuple[State, int, int, int]]) -> None:
        """Takes each feed's state, start, length and draft length, and moves the state on."""
        rewind((state, start) for state, start, _, _ in feeds)
        by_length, self.size = defaultdict(list), 0
        for feed in feeds:
            by_length[feed[2]].append((self.size, *feed))
            self.size += feed[2]
        self.groups = []
        for length, members in by_length.items():
            firsts, states, starts, _, drafts = zip(*members, strict=True)
            before = [(state.batch, state.row) for state in states]
            tokens = np.add.outer(firsts, np.arange(length)).astype(np.int32)
            group = _FeedGroup(before, tokens, _Batch(len(states)), {} if any(drafts) else None)
            self.groups.append(group)
            for row, (state, start, draft) in enumerate(zip(states, starts, drafts, strict=True)):
                state.undo = (
                    [*state.undo, _Undo(group, row, start, start + length)] if draft else []
                )
                state.batch, state.row, state.length = group.after, row, start + length
        order = np.concatenate([group.tokens.ravel() for group in self.groups])
        self._back = None if (np.diff(order) > 0).all() else mx.array(np.argsort(order))
        self.empty = cache(lambda width, dtype, size=self.size: mx.zeros((size, 0, width), dtype))

    def pack(self, parts: list[mx.array]) -> mx.array:
        """The reverse of each group's `rows`."""
        tokens = mx.concatenate([part.flatten(0, 1) for part in parts])
        return (tokens if self._back is None else tokens[self._back])[:, None]

    def pending(self) -> list[mx.array]:
        return [x for group in self.groups for x in group.after.arrays.values()]


class PackedState(RecurrentCache):
    """One layer's cache. An array with three axes holds a convolution's last inputs."""

    def __init__(self, layer: int, spec: RecurrentSpec, packed: RecurrentPass) -> None:
        self._zeros, self._pass = spec.zeros, packed
        axes = {(layer, slot): x.ndim for slot, x in enumerate(spec.zeros) if x is not None}
        self._tails = [key for key in axes if axes[key] == 3]
        self._states = [key for key in axes if axes[key] != 3]

    def __getitem__(self, slot: int) -> mx.array | Self | None:
        if (zeros := self._zeros[slot]) is None:
            return None
        return self._pass.empty(zeros.shape[2], zeros.dtype) if zeros.ndim == 3 else self

    def convolve(self, convolution: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        key, parts = self._tails.pop(0), []
        for group in self._pass.groups:
            tail = group.read(key)
            inputs, span = mx.concatenate([tail, group.rows(x)], axis=1), tail.shape[1]
            parts.append(convolution(inputs))
            group.after.arrays[key] = mx.contiguous(inputs[:, -span:])
            if group.replays is not None:
                group.replays[key] = _tail_replay(inputs, span)
        return self._pass.pack(parts)

    def scan(self, recurrence: Scan, inputs: list[mx.array]) -> mx.array:
        key, parts = self._states.pop(0), []
        for group in self._pass.groups:
            before, rows = group.read(key), [group.rows(x) for x in inputs]
            out, group.after.arrays[key] = recurrence(rows, before)
            parts.append(out)
            if group.replays is not None:
                group.replays[key] = _scan_replay(recurrence, rows, before)
        return self._pass.pack(parts)


def _tail_replay(inputs: mx.array, span: int) -> Callable[[mx.array, int], mx.array]:
    return lambda rows, kept: inputs[:, kept : kept + span][rows]


def _scan_replay(
    recurrence: Scan, inputs: list[mx.array], before: mx.array
) -> Callable[[mx.array, int], mx.array]:
    return lambda rows, kept: recurrence([x[:, :kept][rows] for x in inputs], before[rows])[1]
