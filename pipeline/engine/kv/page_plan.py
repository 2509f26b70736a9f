"""One pass's writes and reads of pages, worked out once for all the layers that share them."""

from bisect import bisect_right
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import mlx.core as mx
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


class Prompts(NamedTuple):
    """Neighbouring long feeds that go through attention in one call."""

    tokens: int
    places: SlotMapping  # of all that they see
    visible: mx.array | None = None  # (tokens, places); none for one feed, which is causal


@dataclass(eq=False)
class PagePlan:
    """The pages that a pass writes and reads, which vLLM calls its attention metadata."""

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
        count = len(self.spans) - len(self.long)
        assert self.spans[count:] == self.long, "a token would read another row's pages"
        return PagePlan(self.spans[:count], self.window, self.causal)

    @cached_property
    def long(self) -> list[Span]:
        return [span for span in self.spans if span.end - span.start > SHORT_FEED]

    @cached_property
    def prompts(self) -> list[Prompts]:
        """Each long feed by itself."""
        return [self._alone(span) for span in self.long]

    @cached_property
    def joined_prompts(self) -> list[Prompts]:
        """Long feeds that are mostly one prefix go together, so that it is gathered once."""
        if self.window:
            return self.prompts
        groups: list[list[Span]] = []
        for span in self.long:
            if groups and _are_mostly_shared([*groups[-1], span]):
                groups[-1].append(span)
            else:
                groups.append([span])
        return [_joined(spans) if len(spans) > 1 else self._alone(*spans) for spans in groups]

    def _alone(self, span: Span) -> Prompts:
        seen = span.table.locate(self.first_seen(span), span.end)
        return Prompts(span.end - span.start, SlotMapping(*seen))

    @cached_property
    def places(self) -> SlotMapping:
        """Where each token is written."""
        pages: list[int] = []
        cells: list[int] = []
        for table, start, end in self.spans:
            index = bisect_right(table.bounds, start) - 1
            for position in range(start, end):
                if position == table.bounds[index + 1]:
                    index += 1
                pages.append(table.pages[index])
                cells.append(position - table.bounds[index])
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
        tokens = [0]  # where each feed's begin
        for span in self.spans:
            table, start, end = span
            seen = table.covering(self.first_seen(span) if self.window else 0, end)
            pages += table.pages[seen]
            starts += table.bounds[seen]
            ends += table.bounds[seen.start + 1 : seen.stop]
            ends.append(end)
            counts.append(seen.stop - seen.start)
            tokens.append(tokens[-1] + end - start)
        reads = np.empty((5, len(pages)), np.int32)
        page, filled, position, first, after = reads
        reads[:3] = pages, ends, starts
        filled -= position
        reads[3:] = np.array([tokens[:-1], tokens[1:]]).repeat(counts, axis=1)
        if len(set(pages)) < len(pages):
            reads[:] = reads[:, np.lexsort((first, filled, page))]
            joins = (
                (page[1:] == page[:-1]) & (filled[1:] == filled[:-1]) & (first[1:] == after[:-1])
            )
            last_ends = after[np.append(~joins, True)]
            reads = reads[:, np.append(True, ~joins)]
            reads[4] = last_ends
            reads = reads[:, np.lexsort((reads[2], -reads[4], reads[3]))]
        return np.ascontiguousarray(reads.T)


def _shared_length(spans: list[Span]) -> int:
    return min(spans[0].table.common_length(span.table) for span in spans[1:])


def _are_mostly_shared(spans: list[Span]) -> bool:
    """Joined feeds also multiply each other's keys, in vain. This keeps that under a quarter."""
    shared = _shared_length(spans)
    return 4 * sum(span.end - shared for span in spans) <= shared


def _joined(spans: list[Span]) -> Prompts:
    """The shared positions come first, and then each feed's own."""
    shared = _shared_length(spans)
    runs = [spans[0].table.locate(0, shared), *(s.table.locate(shared, s.end) for s in spans)]
    pages, cells = np.concatenate(runs, axis=1)
    owner, position = expand(np.array([span.end - shared for span in spans]))
    is_fed = position >= np.array([span.start - shared for span in spans])[owner]
    own = (owner[is_fed, None] == owner) & (position[is_fed, None] >= position)
    visible = mx.pad(mx.array(own), [(0, 0), (shared, 0)], constant_values=True)
    return Prompts(len(own), SlotMapping(pages, cells), visible)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 1], the owner [0, 0, 1] and the rank [0, 1, 0] of each of the three things."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
