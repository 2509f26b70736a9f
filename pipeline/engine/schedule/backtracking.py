"""Takes a scored sequence's KV back to where its next branch parts from the last.

With full attention alone, the next feed just starts earlier. A window or a recurrent state cannot
go back, so there the sequence leaves a snapshot at each fork, and opens it again.
"""

from collections import defaultdict

from pipeline.engine.kv.layout import Layout, SnapshotHandle
from pipeline.engine.schedule.sequence import Sequence


class Backtracker:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._snapshots: dict[Sequence, dict[int, SnapshotHandle]] = defaultdict(dict)  # by length

    def wanted(self, sequence: Sequence) -> set[int]:
        """The lengths at which it is to leave a snapshot."""
        return set() if self._layout.can_truncate else sequence.backtrack_points()

    def save(self, sequence: Sequence) -> bool:
        """Leave a snapshot, if the sequence is at a fork. False if there is no room for it."""
        length = sequence.computed
        if length not in self.wanted(sequence) or length in self._snapshots[sequence]:
            return True
        if snapshot := self._layout.snapshot(sequence.kv, length):
            self._snapshots[sequence][length] = snapshot
        return snapshot is not None

    def rewind(self, sequence: Sequence, length: int) -> int | None:
        """Go back at least as far as `length`. Returns how far, or None if the KV is of no use."""
        if self._layout.can_truncate or length >= sequence.computed:
            return min(length, sequence.computed)
        self.drop(sequence, beyond=length)
        if not (snapshots := self._snapshots.get(sequence)):
            return None
        self._layout.close(sequence.kv)
        length = max(snapshots)
        sequence.kv = self._layout.open(snapshots[length], length, sequence.capacity(0))
        return length if sequence.kv else None

    def drop(self, sequence: Sequence, beyond: int = 0) -> bool:
        """Whether there was any snapshot to drop."""
        snapshots = self._snapshots.pop(sequence, {})
        for length, snapshot in snapshots.items():
            if length > beyond:
                self._layout.drop(snapshot)
            else:
                self._snapshots[sequence][length] = snapshot
        return max(snapshots, default=0) > beyond
