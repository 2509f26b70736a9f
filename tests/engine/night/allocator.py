"""MLX's Metal allocator, with sizes in place of memory.

It follows `allocator.cpp`, `buffer_cache.h` and `resident.cpp` of MLX 0.32.
"""

from bisect import bisect_left, insort
from collections import deque
from itertools import count

PAGE = 16384
# The host queues about ten command buffers ahead, and each keeps its buffers until it has run.
LAYERS_IN_FLIGHT = 8

Block = tuple[int, int]  # a size, and a number that tells equal ones apart


class Allocator:
    def __init__(self, recommended: int) -> None:
        self.recommended = recommended
        self.limit = self.cache_limit = int(1.5 * recommended)
        self.active = self.cached = self.peak = 0
        self.most_held = self.fresh = 0
        self.wired_limit = self.wired = self.most_wired = 0
        self.wirings = 0  # times that a buffer was wired or unwired
        self._numbers = count()
        self._blocks: dict[Block, bool] = {}  # all that exist, and whether each is wired
        self._by_size: list[Block] = []
        self._by_age: dict[Block, None] = {}
        self._in_flight: deque[list[Block]] = deque([[]])

    def allocate(self, size: int) -> Block:
        size += -size % PAGE if size > PAGE else 0
        at = bisect_left(self._by_size, (size, 0))
        if at < len(self._by_size) and self._by_size[at][0] < min(2 * size, size + 2 * PAGE):
            block = self._by_size.pop(at)
            del self._by_age[block]
            self.cached -= block[0]
        else:
            ceiling = min(self.limit, int(0.95 * self.recommended))
            self._evict(self.active + self.cached + size - ceiling)
            block = size, next(self._numbers)
            self.fresh += size
            self._blocks[block] = False
            self._wire(block)
            self._evict(self.cached - self.cache_limit)
            self.most_held = max(self.most_held, self.active + self.cached + size)
        self.active += block[0]
        if self.active > self.peak:
            self.peak = self.active
        return block

    def free(self, block: Block) -> None:
        """It is of use again once the layers that are in flight now have run."""
        self._in_flight[-1].append(block)

    def end_layer(self) -> None:
        self._in_flight.append([])
        while len(self._in_flight) > LAYERS_IN_FLIGHT or (
            len(self._in_flight) > 1 and self.active > self.limit
        ):
            self._recycle(self._in_flight.popleft())

    def synchronize(self) -> None:
        while self._in_flight:
            self._recycle(self._in_flight.popleft())
        self._in_flight.append([])

    def _recycle(self, blocks: list[Block]) -> None:
        for block in blocks:
            self.active -= block[0]
            self.cached += block[0]
            insort(self._by_size, block)
            self._by_age[block] = None

    def _evict(self, amount: int) -> None:
        if amount >= 0.9 * self.cached:
            amount = self.cached
        while amount > 0:
            block = next(iter(self._by_age))
            del self._by_age[block], self._by_size[bisect_left(self._by_size, block)]
            self.cached -= block[0]
            amount -= block[0]
            self._unwire(block)
            del self._blocks[block]

    def _wire(self, block: Block) -> None:
        if not self._blocks[block] and self.wired + block[0] <= self.wired_limit:
            self._blocks[block] = True
            self.wired += block[0]
            self.most_wired = max(self.most_wired, self.wired)
            self.wirings += 1

    def _unwire(self, block: Block) -> None:
        if self._blocks[block]:
            self._blocks[block] = False
            self.wired -= block[0]
            self.wirings += 1

    def set_wired_limit(self, limit: int) -> None:
        self.wired_limit = limit
        for block in self._blocks:
            (self._unwire if self.wired > limit else self._wire)(block)

    def as_mlx(self) -> dict[str, object]:
        """Stand-ins for MLX's own functions."""
        return {
            "device_info": lambda: {"max_recommended_working_set_size": self.recommended},
            "get_active_memory": lambda: self.active,
            "get_cache_memory": lambda: self.cached,
            "get_peak_memory": lambda: self.peak,
            "reset_peak_memory": lambda: setattr(self, "peak", 0),
            "set_memory_limit": lambda limit: setattr(self, "limit", limit),
            "set_cache_limit": lambda limit: setattr(self, "cache_limit", limit),
            "set_wired_limit": self.set_wired_limit,
            "clear_cache": lambda: self._evict(self.cached),
            "synchronize": self.synchronize,
        }


class Buffer:
    """Freed with the last reference to it, as an array's memory is."""

    def __init__(self, allocator: Allocator, size: int) -> None:
        self._allocator = allocator
        self._block = allocator.allocate(size)

    def __del__(self) -> None:
        self._allocator.free(self._block)
