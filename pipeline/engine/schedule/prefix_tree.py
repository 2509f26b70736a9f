"""A radix tree of the prompts that the engine knows. It indexes KV, and holds none."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.layout import SnapshotHandle


class Rank(NamedTuple):
    """A prefix's place in the queue: the earliest first, and of those the longest."""

    arrival: int  # which `submit` brought it
    minus_length: int
    serial: int


@dataclass(eq=False, slots=True)
class Node:
    """Stands for all the tokens from the root to its own last one."""

    tokens: array[int]
    depth: int
    parent: Node | None
    serial: int = field(default_factory=count().__next__)
    children: dict[int, Node] = field(default_factory=dict)
    ref_count: int = 0  # insertions that pass through it
    live: int = 0  # those of them that are unfinished rows
    rank: Rank | None = None  # their place in the queue
    holds: int = 0  # the requests whose rows will come back to it in a later step
    snapshot: SnapshotHandle | None = None
    saved: Path | None = None
    pending: bool = False  # a running sequence is about to leave a snapshot here
    descendant_with_kv: Node | None = None  # a descendant whose KV begins with this node's

    @property
    def has_kv(self) -> bool:
        return self.snapshot is not None or self.saved is not None

    def ancestry(self) -> Iterator[Node]:
        """This node and those above it, but for the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path(self) -> list[Node]:
        return list(self.ancestry())[::-1]

    def split(self, length: int) -> Node:
        """Move its first `length` tokens to a new node above it, and return that one."""
        depth = self.depth - len(self.tokens) + length
        upper = Node(self.tokens[:length], depth, self.parent)
        upper.ref_count = self.ref_count
        upper.live = self.live
        upper.rank = self.rank
        upper.descendant_with_kv = self.descendant_with_kv
        self.tokens = self.tokens[length:]
        self.parent = upper
        upper.children[self.tokens[0]] = self
        return upper

    def offer_to_ancestors(self) -> None:
        """Tell the nodes above that this one's KV, truncated, would serve them."""
        for node in self.ancestry():
            if node.descendant_with_kv is None or not node.descendant_with_kv.has_kv:
                node.descendant_with_kv = self


def common_length(a: array[int], b: array[int]) -> int:
    size = min(len(a), len(b))
    differs = np.frombuffer(a, np.int32, size) != np.frombuffer(b, np.int32, size)
    return int(differs.argmax()) if differs.any() else size


class PrefixTree:
    def __init__(self) -> None:
        self.root = Node(array("i"), 0, None)

    def insert(self, tokens: array[int], live: bool) -> Node:
        """The node for exactly these tokens. It stays that, however the tree is split later."""
        node = self.root
        while node.depth < len(tokens):
            rest = tokens[node.depth :]
            child = node.children.get(rest[0]) or Node(rest, len(tokens), node)
            shared = common_length(child.tokens, rest)
            if shared < len(child.tokens):
                child = child.split(shared)
            node.children[rest[0]] = child
            node = child
            node.ref_count += 1
            node.live += live
        return node

    def remove(self, leaf: Node) -> list[Node]:
        """Undo an insertion that is not live. Returns the nodes that go with it."""
        gone = []
        for node in leaf.ancestry():
            node.ref_count -= 1
            if not node.ref_count and node.parent:
                del node.parent.children[node.tokens[0]]
                gone.append(node)
        return gone
