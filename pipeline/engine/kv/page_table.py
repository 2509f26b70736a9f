"""Which pages hold which positions of a sequence. No tensor is named here.

A page is written by the sequence that took it, and read by any that started from a snapshot of it.
Those begin a page of their own, so no page is ever copied.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from statistics import median

import numpy as np

PAGE = 64


@dataclass(eq=False, slots=True)
class PageTable:
    """The pages of one sequence or snapshot, in the order of their positions."""

    pages: list[int]
    bounds: list[int]  # page i holds the positions from bounds[i] up to bounds[i + 1]

    def covering(self, start: int, end: int) -> slice:
        """Which of the pages hold these positions."""
        first = max(bisect_right(self.bounds, start) - 1, 0)
        return slice(first, bisect_left(self.bounds, end))

    def common_length(self, other: "PageTable") -> int:
        """How many of the first positions lie in the same cells for both."""
        length = 0
        for index, (page, their_page) in enumerate(zip(self.pages, other.pages, strict=False)):
            if page != their_page:
                break
            length = min(self.bounds[index + 1], other.bounds[index + 1])
        return length

    def missing(self, end: int) -> int:
        """How many more pages it needs to reach this position."""
        return max(math.ceil((end - self.bounds[-1]) / PAGE), 0)

    def locate(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The page and the cell of each position."""
        positions = np.arange(start, end)
        bounds = np.array(self.bounds)
        index = np.searchsorted(bounds, positions, side="right") - 1
        return np.array(self.pages)[index], positions - bounds[index]


class PagePool:
    """Hands out pages to the layers of one window size. A page's number holds in all of them."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.page_bytes = 0
        self.opened_with: deque[int] = deque(maxlen=16)  # the pages of the latest sequences
        self._readers: list[int] = []
        self._free: list[int] = []  # a heap, so that untouched memory stays untouched

    @property
    def size(self) -> int:
        return len(self._readers)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def least_size(self) -> int:
        """How far it can shrink, which is to its last page in use."""
        for page in reversed(range(self.size)):
            if self._readers[page]:
                return page + 1
        return 0

    def pages_for(self, sequences: int) -> int:
        """Guess their need. The first few say nothing, since they hold the shared prefixes."""
        if len(self.opened_with) < 8:
            return 0
        return math.ceil(sequences * median(self.opened_with))

    def resize(self, size: int) -> None:
        self._readers = self._readers[:size] + [0] * (size - self.size)
        self._free = [page for page, readers in enumerate(self._readers) if not readers]

    def oldest(self, length: int) -> int:
        """The first position that a sequence of this length must keep."""
        return max(length - self.window, 0) if self.window else 0

    def fork(self, table: PageTable, length: int) -> PageTable:
        kept = table.covering(self.oldest(length), length)
        for page in table.pages[kept]:
            self._readers[page] += 1
        return PageTable(table.pages[kept], [*table.bounds[kept], length])

    def extend(self, table: PageTable, end: int) -> None:
        for _ in range(table.missing(end)):
            page = heapq.heappop(self._free)
            table.pages.append(page)
            table.bounds.append(table.bounds[-1] + PAGE)
            self._readers[page] = 1

    def slide(self, table: PageTable, length: int) -> None:
        """Let go of the pages behind the window."""
        behind = table.covering(self.oldest(length), length).start
        if behind:
            self.release(table.pages[:behind])
            del table.pages[:behind]
            del table.bounds[:behind]

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._readers[page] -= 1
            if not self._readers[page]:
                heapq.heappush(self._free, page)
