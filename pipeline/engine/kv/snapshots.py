"""Snapshots that are copies, held as mlx-lm's own caches. `fused` and `single` both keep these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic

from pipeline.engine.kv.layout import KV
from pipeline.engine.model.specs import MlxLmCache


@dataclass(eq=False, slots=True)
class Snapshot:
    caches: list[MlxLmCache]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)


class Snapshots(ABC, Generic[KV]):
    _held_bytes = 0

    @abstractmethod
    def _spare(self) -> int:
        """The bytes of the budget that nothing uses."""

    @abstractmethod
    def snapshot_bytes(self, length: int) -> int: ...

    @abstractmethod
    def _copy(self, kv: KV, length: int) -> list[MlxLmCache]: ...

    def snapshot(self, kv: KV, length: int) -> Snapshot | None:
        if self.snapshot_bytes(length) > self._spare():
            return None
        return self.restore(self._copy(kv, length), length)

    def restore(self, caches: list[MlxLmCache], length: int) -> Snapshot | None:
        snapshot = Snapshot(caches)
        if snapshot.nbytes > self._spare():
            return None
        self._held_bytes += snapshot.nbytes
        return snapshot

    def drop(self, snapshot: Snapshot) -> None:
        self._held_bytes -= snapshot.nbytes

    def export(self, snapshot: Snapshot, length: int) -> list[MlxLmCache]:
        return snapshot.caches
