"""Where each sequence's recurrent state is kept.

The rows that decode sit in blocks of a fixed size, and a whole block goes through each recurrence,
empty seats too. So MLX's own kernels do the work, a layer's new state reuses the buffer that an
earlier layer let go, and only a row that joins or leaves is copied. Any other state stands alone.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from pipeline.engine.model.specs import RecurrentSpec

# Smaller blocks need more kernels, and larger ones divide the memory more coarsely.
_BLOCK_ROWS = (64, 32, 16)
_BLOCK_BYTES = 2 << 30
_PATIENCE = 8  # passes in a row that have a block to spare, before it goes

Key: TypeAlias = tuple[int, int]  # a layer, and a slot of its cache
Arrays: TypeAlias = dict[Key, mx.array]
# An array's value in some rows of a pass, after so many of their tokens.
Replay: TypeAlias = Callable[[mx.array, int], mx.array]


@dataclass(eq=False)
class Block:
    """The state of some sequences. Each array has a row for each."""

    size: int
    arrays: Arrays = field(default_factory=dict)


class Seat(NamedTuple):
    """Where one sequence's state is."""

    block: Block
    row: int


@dataclass(eq=False)
class Replays:
    """How to take back the end of some feeds that went through the recurrences together."""

    arrays: dict[Key, Replay] = field(default_factory=dict)


class Undo(NamedTuple):
    """One sequence's part in a pass that may be taken back."""

    replays: Replays
    row: int
    start: int
    end: int


@dataclass(eq=False, slots=True)
class State:
    """One sequence's recurrent state after `length` tokens."""

    seat: Seat
    length: int
    undo: list[Undo] = field(default_factory=list)  # the passes that may be taken back
    promised: int = 0  # the copies of it that the next passes may leave

    def commit(self, length: int) -> None:
        """Nothing before this will be taken back."""
        self.undo = [undo for undo in self.undo if undo.end > length]


def read(seats: list[Seat]) -> Arrays:
    """These rows together. They are copied, unless they are a whole block in order."""
    block = seats[0].block
    if seats == [(block, row) for row in range(block.size)]:
        return dict(block.arrays)
    return _copy(seats)


def _copy(seats: list[Seat]) -> Arrays:
    block = seats[0].block
    if all(seat.block is block for seat in seats):
        rows = mx.array([seat.row for seat in seats])
        return {key: array[rows] for key, array in block.arrays.items()}
    return {key: mx.concatenate([_row(seat, key) for seat in seats]) for key in block.arrays}


def _write(source: Seat, target: Seat) -> None:
    """MLX does this in place, as long as nothing else reads the target's arrays first."""
    for key, array in target.block.arrays.items():
        # A handle of its own, or an assignment would change what a replay holds.
        changed = array[...]
        target.block.arrays[key] = changed
        changed[target.row : target.row + 1] = _row(source, key)


def _row(seat: Seat, key: Key) -> mx.array:
    return seat.block.arrays[key][seat.row : seat.row + 1]


class States:
    """The recurrent state of all a layout's sequences and snapshots."""

    def __init__(self, specs: dict[int, RecurrentSpec]) -> None:
        """`specs` are the recurrent layers, by index."""
        self.specs = specs
        self.nbytes = sum(spec.nbytes for spec in specs.values())  # of one sequence
        fitting = [rows for rows in _BLOCK_ROWS if rows * self.nbytes <= _BLOCK_BYTES]
        self.block_rows = max(fitting, default=min(_BLOCK_ROWS))
        self._zeros = {
            (layer, slot): zeros
            for layer, spec in specs.items()
            for slot, zeros in enumerate(spec.zeros)
            if zeros is not None
        }
        self._states: dict[State, None] = {}
        self._blocks: list[Block] = []  # those of the rows that decode
        self._roomy_passes = 0

    def _seats_for(self, rows: int) -> int:
        """A few rows have one block, of a power of two. More have whole blocks."""
        if rows > self.block_rows:
            return rows + -rows % self.block_rows
        return 1 << (rows - 1).bit_length() if rows else 0

    def held_bytes(self, running: int) -> int:
        """What is held or promised, if this many rows are each sure of a seat."""
        if not self.nbytes:
            return 0
        seats = max(self._seats_for(running), self._seat_count)
        return (seats + sum(map(self.copies_of, self._states))) * self.nbytes

    def copies_of(self, state: State) -> int:
        """How many copies of a state are held or promised, beside the one in a seat."""
        return max(state.promised, len(state.undo) + (not self._is_seated(state)))

    def bytes_to_start(self, running: int) -> int:
        """What one more row needs: its state stands alone while it prefills, and then sits."""
        seats = self.held_bytes(running + 1) - self.held_bytes(running)
        # A whole block is worth having only with room left for the prompts that would fill it.
        if running >= self.block_rows:
            seats += seats // 2
        return self.nbytes + seats

    @property
    def _seat_count(self) -> int:
        return sum(block.size for block in self._blocks)

    def _is_seated(self, state: State) -> bool:
        return state.seat.block in self._blocks

    def new(self, length: int = 0, caches: list[ArraysCache] | None = None) -> State:
        """The state in mlx-lm's caches, or else that of no tokens."""
        arrays = {
            (layer, slot): caches[layer][slot].astype(zeros.dtype) if caches else zeros
            for (layer, slot), zeros in self._zeros.items()
        }
        return self.add(Seat(Block(1, arrays), 0), length)

    def add(self, seat: Seat, length: int) -> State:
        """A state that shares its seat with another until a pass moves either."""
        state = State(seat, length, promised=1)
        self._states[state] = None
        return state

    def remove(self, state: State, running: int) -> None:
        """An empty block goes too, unless the rows that still run will need it."""
        del self._states[state]
        if self._seat_count > self._seats_for(running):
            used = {other.seat.block for other in self._states}
            self._blocks = [block for block in self._blocks if block in used]

    def export(self, state: State) -> dict[int, ArraysCache]:
        caches = {layer: ArraysCache(len(spec.zeros)) for layer, spec in self.specs.items()}
        for (layer, slot), array in read([state.seat]).items():
            caches[layer][slot] = array
        return caches

    def seat(self, decoding: list[State]) -> dict[Seat, State]:
        """Give these a seat each, as far as there are any that were empty before this pass."""
        self._fit(len(decoding))
        taken = {state.seat for state in self._states}
        seats = (Seat(block, row) for block in self._blocks for row in range(block.size))
        empty = (seat for seat in seats if seat not in taken)
        seated: dict[Seat, State] = {}
        for state in decoding:
            if not self._is_seated(state) or state.seat in seated:
                seat = next(empty, None)
                if not seat:
                    continue
                _write(state.seat, seat)
                state.seat = seat
            seated[state.seat] = state
        return seated

    def _fit(self, rows: int) -> None:
        """Blocks come at once, and go only when they have been spare for a while."""
        wanted = self._seats_for(rows)
        if wanted < self._seat_count:
            self._roomy_passes += 1
        else:
            self._roomy_passes = 0
        if not rows or (wanted <= self._seat_count and self._roomy_passes < _PATIENCE):
            return
        size = min(wanted, self.block_rows)
        rows_in = Counter(state.seat.block for state in self._states)
        suitable = [block for block in self._blocks if block.size == size]
        self._blocks = sorted(suitable, key=lambda block: -rows_in[block])[: wanted // size]
        while self._seat_count < wanted:
            self._blocks.append(self._empty_block(size))

    def _empty_block(self, size: int) -> Block:
        shapes = self._zeros.items()
        return Block(size, {key: mx.zeros((size, *x.shape[1:]), x.dtype) for key, x in shapes})

    def set_aside(self, fed: Collection[State], advancing: Collection[Block]) -> None:
        """Copy out each state that a pass would change or strand."""
        for state in self._states:
            block = state.seat.block
            is_stranded = block.size > 1 and block not in self._blocks  # it keeps others alive
            if state in fed or not (block in advancing or is_stranded):
                continue
            arrays = _copy([state.seat])
            state.seat = Seat(Block(1, arrays), 0)
            # Either way, no layer's old state may have to last until the pass ends.
            if is_stranded:
                mx.async_eval(arrays)
            else:
                for key, copy in arrays.items():
                    (block.arrays[key],) = mx.depends([block.arrays[key]], [copy])
