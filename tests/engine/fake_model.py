"""A step loop over a model with no weights, whose logits are any function of a row's tokens."""

import zlib
from array import array
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pipeline.engine.devices.base import Device
from pipeline.engine.drafts.governor import Governor
from pipeline.engine.drafts.jump import JumpForward
from pipeline.engine.drafts.ngram import NgramProposer
from pipeline.engine.drafts.speculator import Speculator
from pipeline.engine.kv.layout import model_input
from pipeline.engine.schedule.costs import StepCosts
from pipeline.engine.schedule.prefix_cache import PrefixCache
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.engine.schedule.scheduler import Limits, Scheduler
from pipeline.engine.step_loop import StepLoop
from pipeline.records import Model, Usage
from pipeline.text.tokenizer import tokenizer_of
from tests.engine import tiny
from tests.engine.oracle import ask, drain

FLAT = [(1, 1.0), (256, 1.1)]
# As a quantized product on Metal: dearer by the token at first, and then by the tile.
STEPPED = [(1, 0.5), (16, 1.25), (32, 1.25), (33, 2.25), (64, 2.25), (128, 4.25), (256, 8.25)]


@dataclass(eq=False)
class Memory:
    tokens: list
    capacity: int
    settled: int = 0  # a recurrent state could not take these tokens back


class FakeLayout:
    """KV is the list of tokens fed, and each costs one unit of the budget."""

    name, packed, can_undo_drafts, max_feed = "fake", True, True, 1 << 30
    rests_freely = True

    def __init__(self, logits, budget, can_truncate):
        self.logits, self.budget, self.can_truncate = logits, budget, can_truncate
        self.held, self.passes = set(), []

    def _take(self, memory):
        if sum(m.capacity for m in self.held) + memory.capacity > self.budget:
            return None
        self.held.add(memory)
        return memory

    def snapshot_bytes(self, length):
        return length

    def attention_bytes(self, tokens):
        return 0

    def open(self, prefix, length, capacity, more=0):
        assert not prefix or (
            prefix in self.held and (self.can_truncate or length == len(prefix.tokens))
        )
        return self._take(Memory(prefix.tokens[:length] if prefix else [], capacity))

    def reserve(self, kv, start, end, drafts=0):
        if sum(m.capacity for m in self.held) - kv.capacity + end > self.budget:
            return False
        kv.capacity = max(end, kv.capacity)
        return True

    def snapshot(self, kv, length):
        assert length <= len(kv.tokens)
        return self._take(Memory(kv.tokens[:length], length))

    def close(self, kv):
        self.held.remove(kv)

    drop = close

    def clear(self):
        assert not self.held

    def forward(self, feeds, unread=None):
        self.passes.append([len(feed.tokens) for feed in feeds])
        out = []
        for feed in feeds:
            memory = feed.kv
            assert memory in self.held and feed.start <= len(memory.tokens)
            assert feed.start < feed.end <= memory.capacity
            assert self.can_truncate or feed.start >= memory.settled
            memory.settled = feed.end - feed.undoable
            memory.tokens[feed.start :] = model_input(np.array(feed.tokens), unread).tolist()
            ends = range(feed.end - feed.logits + 1, feed.end + 1)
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
        token = [*said, min(tokenizer.stop_tokens)][min(position, len(said))]
        return 20.0 * (np.arange(len(tokenizer.vocab)) == token)

    return logits


def step_loop(
    model,
    logits=hashed,
    batch=4,
    step=16,
    budget=1 << 30,
    can_truncate=True,
    drafts=False,
    curve=FLAT,
    is_async=True,
    layout=None,
    scored=999,
):
    """`drafts` may also be "auto"."""
    tokenizer, layout = tokenizer_of(model), layout or FakeLayout(logits, budget, can_truncate)
    costs, usage, device = StepCosts(curve), Usage(), Device(0)
    device.is_async, auto = is_async, drafts == "auto"
    limits = Limits(batch, step, scored_positions=scored)
    scheduler = Scheduler(layout, PrefixCache(layout, 8), limits, costs, usage)
    speculator = Speculator(layout, tokenizer.stop_tokens, 256, governor := Governor(costs), auto)
    if drafts:
        speculator.jump = JumpForward(tokenizer)
        speculator.proposer = NgramProposer(governor, 8, forced=not auto)
    notices = []
    result = StepLoop(
        tokenizer, len(tokenizer.vocab), scheduler, layout, device, speculator, notices.append
    )
    result.usage, result.notices = usage, notices
    return result


def with_tokens(folder, extra, template=tiny.TEMPLATE):
    (folder / "config.json").write_text("{}")
    return Model(str(tiny.save_tokenizer(folder, extra, template)))


def rendered(request):
    tokenizer = tokenizer_of(request.model)
    return tokenizer.decode(tokenizer.prompts([request])[0])


def say(model, script, drafts=False, **options):
    request = ask(model, 0, "Hi", **{"max_tokens": 80, **options})
    return drain(step_loop(model, scripted(request, script), drafts=drafts), [request])[0]
