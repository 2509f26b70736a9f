"""A small model with the target's tokenizer, run a few tokens ahead."""

from array import array
from dataclasses import dataclass

import mlx.core as mx

from pipeline.engine.decode.draws import Draws
from pipeline.engine.devices.base import Device
from pipeline.engine.drafts.speculator import Proposal
from pipeline.engine.kv.layout import (
    Feed,
    KVHandle,
    Layout,
    SnapshotHandle,
    placeholder,
    read_tokens,
)
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.engine.schedule.sequence import Sequence

_CHUNK = 128


@dataclass
class _DraftKV:
    kv: KVHandle | SnapshotHandle
    tokens: "array[int]"  # those in it


class ModelProposer:
    def __init__(self, size: int, layout: Layout, device: Device, vocab_size: int) -> None:
        """`vocab_size` is the lesser of the two models', since either may be padded further."""
        self._size = size
        self._layout = layout
        self._device = device
        self._width = vocab_size
        self._held: dict[Sequence, _DraftKV] = {}
        self._latest: _DraftKV | None = None  # a snapshot of the last prompt, for its neighbours

    def propose(self, sequences: list[Sequence], fed: int, ending: bool) -> Proposal:
        if not self._size or not (ready := [s for s in sequences if self._catch_up(s)]):
            return Proposal([[] for _ in sequences])
        held = [self._held[sequence] for sequence in ready]
        feeds = [self._feed(own, s.tokens, 1) for own, s in zip(held, ready, strict=True)]
        drawn: list[mx.array] = []
        for _ in range(self._size):
            logits = self._layout.forward(feeds, drawn[-1] if drawn else None)
            assert logits is not None
            # As in the step loop, a pass's inputs are read while the device is busy with it.
            for own, token in zip(held, read_tokens(drawn[-1]) if drawn else [], strict=False):
                own.tokens.append(token)
            drafts = (
                own.tokens[len(s.tokens) :].tolist() for own, s in zip(held, ready, strict=True)
            )
            # The target's own random numbers, so that the two agree whenever they can.
            draws = Draws.of(zip(ready, drafts, strict=True))
            drawn.append(self._device.sample(logits[:, : self._width], draws))
            feeds = [
                Feed(own.kv, len(own.tokens), [placeholder(i)], 1, 1) for i, own in enumerate(held)
            ]
        unread = mx.stack(drawn, axis=1).flatten()
        mx.async_eval(unread)
        return Proposal.on_device(sequences, ready, unread)

    def _feed(self, own: _DraftKV, tokens: "array[int]", logits: int) -> Feed:
        start = len(own.tokens)
        own.tokens = tokens[:]
        new = [min(token, self._width - 1) for token in tokens[start:]]
        return Feed(own.kv, start, new, logits, undoable=logits)

    def _catch_up(self, sequence: Sequence) -> bool:
        """Bring its KV to within a short feed of its tokens. False if there is no room."""
        known = sequence.tokens[:-1]
        capacity = len(sequence.tokens) + self._size
        fresh = sequence not in self._held
        if fresh:
            latest = self._latest
            length = common_length(latest.tokens, known) if latest else 0
            kv = self._layout.open(latest and latest.kv, length, capacity)
            if not kv:
                return False
            self._held[sequence] = _DraftKV(kv, known[:length])
        own = self._held[sequence]
        del own.tokens[common_length(own.tokens, known) :]
        while len(known) - len(own.tokens) > 1:
            end = min(len(own.tokens) + min(_CHUNK, self._layout.max_feed), len(known))
            if not self._layout.reserve(own.kv, len(own.tokens), end):
                return False
            self._layout.forward([self._feed(own, known[:end], 0)])
        if fresh and self._layout.can_truncate:
            if self._latest:
                self._layout.drop(self._latest.kv)
            snapshot = self._layout.snapshot(own.kv, len(own.tokens))
            self._latest = _DraftKV(snapshot, own.tokens[:]) if snapshot else None
        return self._layout.reserve(own.kv, len(own.tokens), capacity, drafts=self._size)

    def forget(self, sequence: Sequence) -> None:
        own = self._held.pop(sequence, None)
        if own:
            self._layout.close(own.kv)
