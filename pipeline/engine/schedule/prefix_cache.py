"""Decides which prefixes get a snapshot, finds the best one for a row, and lets old ones go."""

from array import array
from collections import deque
from collections.abc import Callable

from pipeline.engine.kv.layout import KVHandle, Layout, SnapshotHandle
from pipeline.engine.kv.saved import SavedPrefixes
from pipeline.engine.schedule.prefix_tree import Node, PrefixTree, Rank

_SHORTEST_SHARED = 4  # tokens; a snapshot also ends a chunk of prefill, which costs a step
_WORTH_SHARING = 16  # tokens that a snapshot must spare other rows
_BYTES_PER_TOKEN = 1 << 19  # and one more for each so many bytes that it takes at any length
_WORTH_SAVING = 256  # tokens that a file must add to those already on disk
_RECENT = 32  # finished prompts that stay in the tree, for rows that arrive one by one
_MOST_IDLE = 512  # held snapshots that nothing uses yet. Each has buffers, which Metal limits


class PrefixCache:
    def __init__(self, layout: Layout, turns: int, disk: SavedPrefixes | None = None) -> None:
        """`turns` is how many conversations may keep their KV while they wait for a next turn."""
        self._layout = layout
        self._disk = disk
        self._turns = turns
        # Pages are shared, but each snapshot has recurrent state of its own, in a row's place.
        self._price = _WORTH_SHARING + layout.snapshot_bytes(0) // _BYTES_PER_TOKEN
        self.tree = PrefixTree()
        self._lru: dict[Node, None] = {}  # nodes with a snapshot, least recently used first
        self._conversations: dict[Node, None] = {}  # that wait for a next turn, oldest first
        self._holds: dict[str, list[Node]] = {}  # by the key of the request that asked for them
        self._recent: deque[Node] = deque()
        if disk:
            for tokens, path in disk.index():
                node = self.tree.insert(array("i", tokens), live=False)
                node.saved = path
                node.offer_to_ancestors()

    def ranks(self, leaf: Node, arrival: int, longest_first: bool) -> list[Rank]:
        """A prompt's place in the queue: that of each prefix that it shares, and then its own.

        A prefix keeps the place of the first row that had it. So a row that arrives later joins
        that one, and a snapshot is held only while its rows start.
        """

        def new_rank(node: Node) -> Rank:
            return Rank(arrival, -node.depth if longest_first else 0, node.serial)

        path = leaf.path()
        own = new_rank(leaf)
        ranks = []
        for node in _shared_nodes(path, 0, _WORTH_SHARING):
            node.rank = node.rank or new_rank(node)
            ranks.append(node.rank)
        for node in path:
            node.rank = node.rank or own
        return [*ranks, own]

    def snapshot_nodes(self, path: list[Node], start: int) -> list[Node]:
        """The nodes past `start` that are held, or where enough rows branch off to pay."""
        shared = _shared_nodes(path, start, self._price)
        return [node for node in path if node in shared or (node.holds and node.depth > start)]

    def match_prefix(self, path: list[Node]) -> tuple[Node | None, int]:
        """The node whose KV gives most of the path, and how many tokens it gives."""
        exact = next((node for node in reversed(path) if node.has_kv), None)
        depth = exact.depth if exact else 0
        if self._layout.can_truncate:
            for node in reversed(path):
                longer = node.descendant_with_kv
                if longer and longer.has_kv and node.depth >= depth + _WORTH_SHARING:
                    return longer, node.depth
        return exact, depth

    def fetch(self, node: Node) -> SnapshotHandle | None:
        """The node's snapshot, read from disk if need be. None if its file is of no use."""
        if node.snapshot is None:
            node.snapshot = self._load(node)
        if node.snapshot is None:
            node.saved = None
            return None
        self._lru.pop(node, None)
        self._lru[node] = None
        return node.snapshot

    def _load(self, node: Node) -> SnapshotHandle | None:
        assert self._disk and node.saved
        caches = self._disk.load(node.saved)
        if not caches:
            return None
        return self._with_room(lambda: self._layout.restore(caches, node.depth))

    def _with_room(self, make: Callable[[], SnapshotHandle | None]) -> SnapshotHandle | None:
        """Make a snapshot, evicting others until it fits or none can go."""
        snapshot = make()
        while snapshot is None and self.evict():
            snapshot = make()
        return snapshot

    def store_snapshot(self, node: Node, kv: KVHandle, tokens: "array[int]") -> None:
        if node.snapshot is not None:
            return
        node.snapshot = self._with_room(lambda: self._layout.snapshot(kv, node.depth))
        if node.snapshot is None:
            return
        self._lru[node] = None
        node.offer_to_ancestors()
        if self._disk and self._disk.writable and node.live > 1:
            on_disk = max((n.depth for n in node.ancestry() if n.saved), default=0)
            if node.depth - on_disk >= _WORTH_SAVING:
                caches = self._layout.export(node.snapshot, node.depth)
                node.saved = self._disk.save(caches, tokens[: node.depth])

    def keep_conversation(self, kv: KVHandle, tokens: "array[int]") -> None:
        """Hold a conversation's KV for its next turn."""
        node = self.tree.insert(tokens, live=False)
        self.release_conversation(node)  # the same conversation may be kept already
        self._conversations[node] = None
        self.store_snapshot(node, kv, tokens)
        if len(self._conversations) > self._turns:
            self.release_conversation(next(iter(self._conversations)))

    def release_conversation(self, node: Node) -> None:
        """Stop keeping the conversation at this node, if there is one."""
        if node in self._conversations:
            del self._conversations[node]
            self._remove(node)

    def hold(self, key: str, leaf: Node, tokens: "array[int]", lengths: list[int]) -> None:
        """Keep these prefixes of a prompt, once they are computed, until the key is released."""
        self.release(key)
        nodes = []
        for length in lengths:
            if length < self._price:
                continue
            # One that is nearly as long saves a second snapshot.
            near = (n for n in leaf.ancestry() if 0 <= length - n.depth < self._price)
            depth = next((n.depth for n in near if n.holds or n.has_kv), length)
            node = self.tree.insert(tokens[:depth], live=False)
            node.holds += 1
            nodes.append(node)
        if nodes:
            self._holds[key] = nodes

    def release(self, key: str) -> None:
        for node in self._holds.pop(key, []):
            node.holds -= 1
            self._remove(node)

    @property
    def has_holds(self) -> bool:
        return bool(self._holds)

    def give_up_hold(self, most: int, shortest: int = 0, protect: Node | None = None) -> bool:
        """Of the held snapshots that nothing uses yet, drop one that is too short or too many.

        The newest goes, since its row's turn comes last.
        """
        idle = [n for n in self._lru if n.holds and not n.live and n is not protect]
        unwanted = [node for node in idle if node.depth < shortest]
        if not unwanted and len(idle) <= most:
            return False
        self._drop(max(unwanted or idle, key=lambda node: node.serial))
        return True

    def finish_prompt(self, leaf: Node) -> None:
        for node in leaf.ancestry():
            node.live -= 1
            if not node.live:
                node.rank = None
        self._recent.append(leaf)
        if len(self._recent) > _RECENT:
            self._remove(self._recent.popleft())
        if len(self._holds) > _MOST_IDLE and len(self._lru) > _MOST_IDLE:
            self.give_up_hold(_MOST_IDLE)

    def _remove(self, leaf: Node) -> None:
        for node in self.tree.remove(leaf):
            node.saved = None
            self._drop(node)

    def _drop(self, node: Node) -> None:
        if node.snapshot is not None:
            self._layout.drop(node.snapshot)
            node.snapshot = None
            del self._lru[node]

    def crowds_out(self, running: int) -> bool:
        """Whether even a needed snapshot should give way to a row that cannot start.

        One with recurrent state takes about a row's memory, so they may not outnumber the rows.
        """
        has_state = self._layout.snapshot_bytes(0) > 0
        return not running or (has_state and sum(not n.holds for n in self._lru) > running)

    def evict(
        self, even_if_needed: bool = False, protect: Node | None = None, even_if_held: bool = True
    ) -> bool:
        """Drop the snapshot that is worth least, and the oldest among equals.

        One that an unfinished sequence could start from, or that is held, is dropped only
        `even_if_needed`.
        """
        nodes = [node for node in self._lru if node is not protect]
        if not even_if_needed:
            nodes = [node for node in nodes if not node.live]
        if not (even_if_needed and even_if_held):
            nodes = [node for node in nodes if not node.holds]
        if not nodes:
            return False
        self._drop(min(nodes, key=self._worth))
        return True

    def _worth(self, node: Node) -> float:
        """The tokens of prefill that a snapshot is known to save, for each of its bytes."""
        uses = node.live + bool(node.holds)
        if node in self._conversations:
            uses += 1
        if not uses:
            return 0.0
        above = next((n.depth for n in node.ancestry() if n is not node and n.has_kv), 0)
        return uses * (node.depth - above) / self._layout.snapshot_bytes(node.depth)


def _shared_nodes(path: list[Node], start: int, least: int) -> list[Node]:
    """The nodes past `start` that each spare the rows that branch off there `least` tokens."""
    nodes = []
    # How many rows go on along the path past each node. At its end, that is this row alone.
    going_on = [node.ref_count for node in path[1:]] + [1]
    for node, staying in zip(path, going_on, strict=False):
        gain = node.depth - start
        branching = node.ref_count - staying
        if gain >= _SHORTEST_SHARED and gain * branching >= least:
            nodes.append(node)
            start = node.depth
    return nodes
