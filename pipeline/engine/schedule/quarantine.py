"""Finds out which sequence is at fault when logits are not numbers.

Attention hides a cell of KV by giving it no weight, and zero times NaN is NaN. So what one sequence
leaves in a page or a slot can spoil another. A sequence therefore fails only if its logits are
still not numbers when it runs alone, in memory that has been cleared.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from pipeline.engine.schedule.sequence import Scheduled, Sequence


class Quarantine:
    def __init__(self) -> None:
        self._suspects: dict[Sequence, None] = {}
        self._alone: Sequence | None = None
        self.needs_clearing = False

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._suspects

    def note_cleared(self) -> None:
        """Nothing runs now, so the next suspect can have the memory to itself."""
        self.needs_clearing = False
        self._alone = next(iter(self._suspects), None)

    def lets_start(self, sequence: Sequence) -> bool:
        return not self._suspects or sequence is self._alone

    def at_fault(
        self, plan: list[Scheduled], is_sound: list[bool], is_active: Callable[[Sequence], bool]
    ) -> Iterator[Sequence]:
        """Set apart the sequences whose logits are not numbers, and yield any that ran alone."""
        if all(is_sound) and not self._suspects:
            return
        positions = iter(is_sound)
        for entry in plan:
            sequence = entry.sequence
            own = list(islice(positions, entry.num_logits))
            if not own or not is_active(sequence):
                continue
            if not all(own):
                self._suspects[sequence] = None
                self.needs_clearing = True
                if sequence is self._alone:
                    yield sequence
            elif sequence is self._alone:
                self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._suspects.pop(sequence, None)
        if sequence is self._alone:
            self._alone = None
            if self._suspects:
                self.needs_clearing = True
