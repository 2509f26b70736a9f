"""A generator over a model with no weights, whose logits are any function of a row's tokens."""

import zlib
from array import array
from dataclasses import dataclass
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from pipeline.engine.drafts.governor import Governor
from pipeline.engine.drafts.jump import JumpForward
from pipeline.engine.drafts.ngram import NgramProposer
from pipeline.engine.drafts.speculator import Speculator
from pipeline.engine.generator import Generator
from pipeline.engine.schedule.prefix_cache import PrefixCache
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.engine.schedule.scheduler import Limits, Scheduler
from pipeline.engine.text.prompts import tokenizer_of
from pipeline.records import Usage


@dataclass(eq=False)
class Memory:
    length: int
    tokens: list
    room: int


class FakeLayout:
    """KV is the list of tokens fed, and each costs one unit of the budget."""

    name, packed, rewinds, max_feed = "fake", True, True, 1 << 30

    def __init__(self, logits, budget, trims):
        self.logits, self.budget, self.trims = logits, budget, trims
        self.held, self.passes = set(), []

    def _take(self, memory):
        if sum(m.room for m in self.held) + memory.room > self.budget:
            return None
        self.held.add(memory)
        return memory

    def open(self, prefix, length, room):
        assert not prefix or (prefix in self.held and (self.trims or length == prefix.length))
        return self._take(Memory(length, prefix.tokens[:length] if prefix else [], room))

    def reserve(self, sequence, room):
        if sum(m.room for m in self.held) - sequence.room + room > self.budget:
            return False
        sequence.room = max(room, sequence.room)
        return True

    def snapshot(self, sequence):
        length = sequence.length
        return self._take(Memory(length, sequence.tokens[:length], length))

    def close(self, sequence):
        self.held.remove(sequence)

    drop = close

    def forward(self, feeds):
        self.passes.append([len(feed.tokens) for feed in feeds])
        out = []
        for memory, tokens, wanted in feeds:
            memory.tokens[memory.length :] = tokens
            memory.length += len(tokens)
            assert memory in self.held and memory.length <= memory.room
            ends = range(memory.length - wanted + 1, memory.length + 1)
            out += [self.logits(memory.tokens[:end]) for end in ends]
        return mx.array(np.array(out, np.float32)) if out else None


def hashed(tokens, vocab=128):
    """Depends on every token before, so any fault in the KV changes it. Few tokens are likely."""
    logits = np.random.default_rng(zlib.crc32(np.array(tokens).tobytes())).normal(size=vocab)
    logits[:3] += 3
    return logits


def scripted(request, script):
    """Says `script`. If something else is written for it, it goes on from the likest place."""
    tokenizer = tokenizer_of(request.model)
    start, said = len(tokenizer.prompts([request])[0]), tokenizer.encode(script)

    def logits(tokens):
        answer = tokens[start:]
        position = len(answer)
        if answer != said[:position]:
            position = max(
                range(len(said), 0, -1),
                key=lambda end: common_length(
                    array("i", said[:end][::-1]), array("i", answer[::-1])
                ),
            )
        token = [*said, min(tokenizer.stop_tokens)][position]
        return 20.0 * (np.arange(len(tokenizer.vocab)) == token)

    return logits


def generator(model, logits=hashed, batch=4, step=16, budget=1 << 30, trims=True, drafts=False):
    tokenizer, layout = tokenizer_of(model), FakeLayout(logits, budget, trims)
    scheduler = Scheduler(layout, PrefixCache(layout, 8), Limits(batch, step))
    governor = Governor({1: 1.0, 256: 1.1}, True, 256)
    jump, ngram = (JumpForward(tokenizer), NgramProposer(governor, 8)) if drafts else (None, None)
    speculator = Speculator(scheduler, tokenizer.stop_tokens, governor, jump, ngram)
    network = SimpleNamespace(vocab_size=len(tokenizer.vocab), cpu_kernels=False)
    result = Generator(network, tokenizer, layout, scheduler, speculator, usage := Usage())
    result.usage = usage
    return result
