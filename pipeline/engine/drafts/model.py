"""A small model with the target's tokenizer, run a few tokens ahead."""

from array import array
from dataclasses import dataclass
from typing import Any

from pipeline.engine.decode import sampler
from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.network import Network
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.engine.schedule.sequence import Generation

_CHUNK = 128


@dataclass
class _Shadow:
    """The draft model's KV for one row, and the tokens in it."""

    sequence: Any
    tokens: "array[int]"


class ModelProposer:
    def __init__(self, size: int, network: Network, layout: Layout, vocab_size: int) -> None:
        self._size = size
        self._layout, self._sample = layout, sampler.for_network(network)
        self._width = min(network.vocab_size, vocab_size)  # either may be padded further
        self._shadows: dict[Generation, _Shadow] = {}
        self._latest: _Shadow | None = None  # a snapshot of the last prompt, for its neighbours

    def propose(self, rows: list[Generation], fed: int) -> list[list[int]]:
        ready = [row for row in rows if self._catch_up(row, len(row.tokens) + self._size)]
        for _ in range(self._size if ready else 0):
            feeds = [self._feed(row, row.tokens + array("i", row.draft), 1) for row in ready]
            logits = self._layout.forward(feeds)[:, : self._width]
            # The target's own random numbers, so that the two agree whenever they can.
            draws = sampler.Draws.of(ready, last_only=True)
            for row, token in zip(ready, self._sample(logits, draws, None), strict=True):
                row.draft.append(token)
        drafts = [row.draft for row in rows]
        for row in rows:
            row.draft = []
        return drafts

    def _feed(self, row: Generation, tokens: "array[int]", logits: int) -> Feed:
        shadow = self._shadows[row]
        new, shadow.tokens = tokens[shadow.sequence.length :], tokens
        return Feed(shadow.sequence, [min(token, self._width - 1) for token in new], logits)

    def _catch_up(self, row: Generation, room: int) -> bool:
        """Bring a row's KV to within a short feed of its tokens. False if there is no room."""
        if fresh := row not in self._shadows:
            latest = self._latest
            length = common_length(latest.tokens, row.tokens[:-1]) if latest else 0
            if not (sequence := self._layout.open(latest and latest.sequence, length, room)):
                return False
            self._shadows[row] = _Shadow(sequence, row.tokens[:length])
        shadow = self._shadows[row]
        shadow.sequence.length = common_length(shadow.tokens, row.tokens[:-1])
        while self._layout.reserve(shadow.sequence, room):
            if len(row.tokens) - shadow.sequence.length > 2:
                end = shadow.sequence.length + min(_CHUNK, self._layout.max_feed)
                self._layout.forward([self._feed(row, row.tokens[:-1][:end], 0)])
            elif fresh and self._layout.trims:
                fresh = False
                if self._latest:
                    self._layout.drop(self._latest.sequence)
                snapshot = self._layout.snapshot(shadow.sequence)
                self._latest = _Shadow(snapshot, shadow.tokens) if snapshot else None
            else:
                return True
        return False

    def forget(self, row: Generation) -> None:
        if shadow := self._shadows.pop(row, None):
            self._layout.close(shadow.sequence)
