"""What the scheduler and the step loop need from a KV layout.

A layout holds no lengths. Each feed says where it starts, so to take back the end of a feed, start
the next one earlier.
"""

from collections.abc import Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

import mlx.core as mx
import numpy as np

from pipeline.engine.model.hooks import Array
from pipeline.engine.model.network import Forward
from pipeline.engine.model.specs import StockCache

KV = TypeVar("KV")  # a running sequence's
Prefix = TypeVar("Prefix")  # a snapshot

LONGEST_DRAFT = 31  # the most tokens that can be taken back


class Feed(NamedTuple, Generic[KV]):
    kv: KV
    start: int
    tokens: list[int]  # ~i stands for token i of those that are still on the device
    logits: int = 0  # how many of the last tokens need them
    undoable: int = 0  # how many of the last tokens may be taken back

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def narrowed(self) -> "Feed[KV]":
        """Only the tokens that need logits."""
        skipped = len(self.tokens) - self.logits
        return self._replace(start=self.start + skipped, tokens=self.tokens[skipped:])


def picks(feeds: list[Feed], ends: Iterable[int]) -> list[int]:
    """The tokens of a pass that need logits, given where each feed ends among them."""
    return [i for f, end in zip(feeds, ends, strict=True) for i in range(end - f.logits, end)]


def positions(feeds: list[Feed]) -> np.ndarray:
    return np.array([p for feed in feeds for p in range(feed.start, feed.end)], np.int32)


def model_input(tokens: np.ndarray, unread: Array | None) -> mx.array:
    """The tokens on the device, with those that the host has not read in their places."""
    known = mx.array(tokens, mx.int32)
    if unread is None or tokens.min() >= 0:
        return known
    sampled = on_device(unread)[mx.array(np.maximum(~tokens, 0), mx.int32)]
    return sampled if tokens.max() < 0 else mx.where(known < 0, sampled, known)


def on_device(x: Array) -> mx.array:
    return x if isinstance(x, mx.array) else mx.array(x)


def read_tokens(tokens: Array) -> list[int]:
    """Waits until the device has them."""
    return cast(list[int], tokens.tolist())


class Layout(Protocol[KV, Prefix]):
    """A method that needs memory returns None or False when the budget has no room."""

    name: str
    packed: bool  # feeds of unequal length share one pass, with no padding
    rewinds: bool  # a draft can be taken back
    trims: bool  # a snapshot also serves any shorter prefix
    max_feed: int

    def snapshot_bytes(self, length: int) -> int:
        """What the KV of this many tokens takes."""

    def score_bytes(self, tokens: int) -> int:
        """What attention holds at once for each query-key pair, in a feed of this many tokens."""

    def open(self, prefix: Prefix | None, length: int, room: int) -> KV | None:
        """Continue from the first `length` tokens of a snapshot, expecting `room` in all."""

    def reserve(self, kv: KV, start: int, end: int) -> bool:
        """Make room for a feed. Nothing before `start` can be taken back afterwards."""

    def forward(
        self, feeds: list[Feed[KV]], unread: Array | None = None, block: Forward | None = None
    ) -> Array | None:
        """Queue a pass, and return the logits that the feeds ask for, in their order.

        `block` runs in the model's place, and each token then sees the whole of its feed.
        """

    def close(self, kv: KV) -> None: ...

    def snapshot(self, kv: KV, length: int) -> Prefix | None:
        """Freeze the KV so far. The sequence itself can go on."""

    def drop(self, snapshot: Prefix) -> None: ...

    def export(self, snapshot: Prefix, length: int) -> list[StockCache]:
        """The snapshot as mlx-lm's own caches."""

    def restore(self, caches: list[StockCache], length: int) -> Prefix | None: ...
