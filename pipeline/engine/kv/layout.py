"""What the scheduler and the step loop need from a KV layout. No tensor is named here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


@dataclass(eq=False, slots=True)
class Sequence:
    """The KV of some tokens. To take back the end of a feed, lower `length`."""

    length: int


class Feed(NamedTuple):
    sequence: Any
    tokens: list[int]
    logits: int  # how many of the last tokens need them


def picks(feeds: list[Feed], ends: Iterable[int]) -> list[int]:
    """The tokens of a pass that need logits, given where each feed ends among them."""
    return [i for f, end in zip(feeds, ends, strict=True) for i in range(end - f.logits, end)]


class Layout(Protocol):
    """A method that needs memory returns None or False when the budget has no room."""

    name: str
    packed: bool  # feeds of unequal length share one pass, with no padding
    rewinds: bool  # the end of a feed can be taken back
    trims: bool  # a snapshot also serves any shorter prefix
    max_feed: int

    @property
    def token_bytes(self) -> int:
        """What a token's KV takes, on average in a row of ordinary length."""

    def open(self, prefix: Any, length: int, room: int) -> Sequence | None:
        """Continue from the first `length` tokens of a snapshot, with room for `room` in all."""

    def reserve(self, sequence: Any, room: int) -> bool: ...

    def forward(self, feeds: list[Feed], network: Any = None, causal: bool = True) -> Any:
        """Append the feeds, and start computing the logits they ask for, in their order."""

    def close(self, sequence: Any) -> None: ...

    def snapshot(self, sequence: Any) -> Sequence | None:
        """Freeze the sequence's KV so far. The sequence itself can go on."""

    def drop(self, snapshot: Any) -> None: ...

    def export(self, snapshot: Any) -> list[Any]:
        """The snapshot as mlx-lm's own caches."""

    def restore(self, caches: list[Any], length: int) -> Sequence | None: ...
