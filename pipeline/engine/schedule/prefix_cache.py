"""Decides which prefixes get a snapshot, finds the best one for a row, and lets old ones go."""

from array import array
from collections import deque

from pipeline.engine.kv.layout import Layout
from pipeline.engine.kv.saved import SavedPrefixes
from pipeline.engine.schedule.prefix_tree import Node, PrefixTree

_WORTH_SHARING = 16  # tokens that a snapshot must spare other rows
_WORTH_SAVING = 256  # tokens that a file must add to those already on disk
_RECENT = 32  # finished prompts that stay in the tree, for rows that arrive one by one


class PrefixCache:
    def __init__(self, layout: Layout, turns: int, disk: SavedPrefixes | None = None) -> None:
        """`turns` is how many conversations may keep their KV while they wait for a next turn."""
        self._layout, self._disk, self._turns = layout, disk, turns
        self.tree = PrefixTree()
        self._held: dict[Node, None] = {}  # nodes with a snapshot, least recently used first
        self._kept: dict[Node, None] = {}
        self._recent: deque[Node] = deque()
        for tokens, path in disk.index() if disk else []:
            node = self.tree.insert(array("i", tokens), live=False)
            node.saved = path
            node.offer()

    def shared(self, path: list[Node], start: int) -> list[Node]:
        """The nodes past `start` where enough other rows branch off to pay for a snapshot."""
        nodes = []
        for node, below in zip(path, [*(node.users for node in path[1:]), 1], strict=False):
            gain = node.depth - start
            if gain >= 4 and gain * (node.users - below) >= _WORTH_SHARING:
                nodes.append(node)
                start = node.depth
        return nodes

    def best(self, path: list[Node]) -> tuple[Node | None, int]:
        """The node whose KV gives most of the path, and how many tokens it gives."""
        exact = next((node for node in reversed(path) if node.has_kv), None)
        depth = exact.depth if exact else 0
        for node in reversed(path) if self._layout.trims else ():
            if node.depth >= depth + _WORTH_SHARING and node.donor and node.donor.has_kv:
                return node.donor, node.depth
        return exact, depth

    def fetch(self, node: Node) -> object | None:
        if node.snapshot is None and node.saved and self._disk:
            if caches := self._disk.load(node.saved):
                while not (snapshot := self._layout.restore(caches, node.depth)) and self.evict():
                    pass
                node.snapshot = snapshot
            if node.snapshot is None:
                node.saved = None
                return None
        self._held.pop(node, None)
        self._held[node] = None
        return node.snapshot

    def publish(self, node: Node, kv: object, tokens: "array[int]") -> None:
        if node.snapshot is not None:
            return
        while not (snapshot := self._layout.snapshot(kv, node.depth)):
            if not self.evict():
                return
        node.snapshot, self._held[node] = snapshot, None
        node.offer()
        if self._disk and self._disk.writable and node.live > 1:
            on_disk = max((n.depth for n in node.ancestry() if n.saved), default=0)
            if node.depth - on_disk >= _WORTH_SAVING:
                node.saved = self._disk.save(
                    self._layout.export(snapshot, node.depth), tokens[: node.depth]
                )

    def keep(self, kv: object, tokens: "array[int]") -> None:
        """Hold a conversation's KV for its next turn."""
        node = self.tree.insert(tokens, live=False)
        self.release(node)  # the same conversation may be kept already
        self._kept[node] = None
        self.publish(node, kv, tokens)
        if len(self._kept) > self._turns:
            self.release(next(iter(self._kept)))

    def release(self, node: Node) -> None:
        """Stop keeping the conversation at this node, if there is one."""
        if node in self._kept:
            del self._kept[node]
            self._remove(node)

    def retire(self, leaf: Node) -> None:
        for node in leaf.ancestry():
            node.live -= 1
        self._recent.append(leaf)
        if len(self._recent) > _RECENT:
            self._remove(self._recent.popleft())

    def _remove(self, leaf: Node) -> None:
        for node in self.tree.remove(leaf):
            node.saved = None
            self._drop(node)

    def _drop(self, node: Node) -> None:
        if node.snapshot is not None:
            self._layout.drop(node.snapshot)
            node.snapshot = None
            del self._held[node]

    def evict(self, needed_too: bool = False, spare: Node | None = None) -> bool:
        """Drop the snapshot that is worth least, and the oldest among equals.

        One that an unfinished row is below goes only with `needed_too`.
        """
        nodes = [n for n in self._held if n is not spare and (needed_too or not n.live)]
        if nodes:
            self._drop(min(nodes, key=self._worth))
        return bool(nodes)

    def _worth(self, node: Node) -> float:
        """The tokens of prefill that a snapshot is known to save, for each of its bytes."""
        if not (uses := node.live + (node in self._kept)):
            return 0.0
        above = next((n.depth for n in node.ancestry() if n is not node and n.has_kv), 0)
        return uses * (node.depth - above) / self._layout.snapshot_bytes(node.depth)
