"""One pass's writes and reads of pages, worked out once for all the layers that share them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from pipeline.engine.kv.buffer import SlotMapping
from pipeline.engine.kv.layout import LONGEST_DRAFT, UNLIMITED
from pipeline.engine.kv.page_table import PageTable

SHORT_FEED = LONGEST_DRAFT + 1  # up to this many tokens attend where the pages lie

T = TypeVar("T")


class Span(NamedTuple):
    """The positions that a feed adds to a sequence."""

    table: PageTable
    start: int
    end: int


@dataclass(eq=False)
class PagePlan:
    """What vLLM calls attention metadata."""

    spans: list[Span]  # the short ones first
    window: int | None
    causal: bool = True
    _derived: dict[Hashable, object] = field(default_factory=dict)

    def once(self, make: Callable[..., T], *args: Hashable) -> T:
        """`make(self, *args)`, which only the first layer to ask pays for."""
        if (make, args) not in self._derived:
            self._derived[make, args] = make(self, *args)
        return self._derived[make, args]  # type: ignore[return-value]

    def first_seen(self, span: Span) -> int:
        return max(span.start - (self.window or UNLIMITED) + 1, 0)

    @cached_property
    def short(self) -> "PagePlan":
        spans = [span for span in self.spans if span.end - span.start <= SHORT_FEED]
        return PagePlan(spans, self.window, self.causal)

    @cached_property
    def long(self) -> list[tuple[int, SlotMapping]]:
        """For each other feed, its number of tokens and the places of all that they see."""
        return [
            (
                span.end - span.start,
                SlotMapping(*span.table.locate(self.first_seen(span), span.end)),
            )
            for span in self.spans[len(self.short.spans) :]
        ]

    @cached_property
    def places(self) -> SlotMapping:
        """Where each token is written."""
        pages: list[int] = []
        cells: list[int] = []
        for table, start, end in self.spans:
            for index in range(*table.covering(start, end).indices(len(table.pages))):
                low, high = table.bounds[index : index + 2]
                filled = range(max(start, low) - low, min(end, high) - low)
                pages += [table.pages[index]] * len(filled)
                cells += filled
        return SlotMapping(np.array(pages, np.int32), np.array(cells, np.int32))

    @cached_property
    def context_lengths(self) -> np.ndarray:
        """Each token sees the positions below this."""
        seen = [p + 1 if self.causal else s.end for s in self.spans for p in range(s.start, s.end)]
        return np.array(seen, np.int32)

    @cached_property
    def reads(self) -> np.ndarray:
        """Rows of: page, cells filled, first position, first token, end token.

        Neighbouring feeds that see the same page share a row. Rows are ordered by their tokens.
        """
        pages: list[int] = []
        starts: list[int] = []
        ends: list[int] = []
        counts = []
        for span in self.spans:
            seen = span.table.covering(self.first_seen(span), span.end)
            pages += span.table.pages[seen]
            starts += (bounds := span.table.bounds[seen])
            ends += [*bounds[1:], span.end]
            counts.append(len(bounds))
        page, start, end = np.array([pages, starts, ends], np.int32)
        feed = np.repeat(np.arange(len(counts)), counts)
        order = np.lexsort((feed, end, page))
        page, start, end, feed = page[order], start[order], end[order], feed[order]
        differs = (page[1:] != page[:-1]) | (end[1:] != end[:-1]) | (feed[1:] != feed[:-1] + 1)
        first, last = np.append(True, differs), np.append(differs, True)
        tokens = np.cumsum([0, *(span.end - span.start for span in self.spans)])
        columns = page[first], (end - start)[first], start[first]
        reads = np.stack([*columns, tokens[feed[first]], tokens[feed[last] + 1]], axis=1)
        return reads[np.lexsort((reads[:, 2], -reads[:, 4], reads[:, 3]))].astype(np.int32)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 1], the owner [0, 0, 1] and the rank [0, 1, 0] of each of the three things."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
