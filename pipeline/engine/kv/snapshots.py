"""Snapshots that are copies, held as mlx-lm's own caches. `fused` and `single` both keep these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pipeline.engine.kv.layout import Sequence


@dataclass(eq=False, slots=True)
class Snapshot(Sequence):
    caches: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)


class Snapshots(ABC):
    _snapshot_bytes = 0

    @abstractmethod
    def _spare(self) -> int:
        """The bytes of the budget that nothing uses."""

    @abstractmethod
    def _bytes(self, rows: int, length: int) -> int: ...

    @abstractmethod
    def _export(self, row: Any) -> list[Any]: ...

    @property
    def token_bytes(self) -> int:
        return self._bytes(1, 1024) // 1024

    def snapshot(self, sequence: Sequence) -> Snapshot | None:
        if self._bytes(1, sequence.length) > self._spare():
            return None
        return self.restore(self._export(sequence), sequence.length)

    def restore(self, caches: list[Any], length: int) -> Snapshot | None:
        snapshot = Snapshot(length, caches)
        if snapshot.nbytes > self._spare():
            return None
        self._snapshot_bytes += snapshot.nbytes
        return snapshot

    def drop(self, snapshot: Snapshot) -> None:
        self._snapshot_bytes -= snapshot.nbytes

    def export(self, snapshot: Snapshot) -> list[Any]:
        return snapshot.caches
