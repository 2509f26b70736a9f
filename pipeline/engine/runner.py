"""Turns a step's plan into work on the device. It queues that work, and never waits for it."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pipeline.engine.backends.base import Backend
from pipeline.engine.decode import sampler
from pipeline.engine.decode.draws import Draws
from pipeline.engine.kv.layout import Layout, on_device, read_tokens
from pipeline.engine.model.hooks import Array
from pipeline.engine.schedule.scheduler import Logprobs
from pipeline.engine.schedule.sequence import Scheduled


@dataclass
class Sampled:
    """A step's result, which the device may still be computing."""

    plan: list[Scheduled]
    tokens: Array
    logprobs: tuple[mx.array, mx.array] | None

    def read(self) -> tuple[list[int], Logprobs]:
        ids, values = (np.array(x).tolist() for x in self.logprobs) if self.logprobs else ([], [])
        pairs = [list(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
        return read_tokens(self.tokens), pairs


class Runner:
    def __init__(self, layout: Layout, backend: Backend) -> None:
        self.layout, self.backend = layout, backend

    def launch(self, plan: list[Scheduled], unread: Array | None) -> Array | None:
        """Queue the model's pass. `unread` holds its inputs that the host has not seen yet."""
        return self.layout.forward([entry.feed() for entry in plan], unread)

    def sample(self, plan: list[Scheduled], logits: Array) -> Sampled:
        """Queue the draws. Penalties and grammars need every token so far to have been read."""
        rows = [(entry.sequence, entry.draft) for entry in plan if entry.samples]
        draws = Draws.verifying(rows, logits.shape[1])
        tops = [row.sampling.logprobs for row, _ in rows if row.sampling.logprobs is not None]
        if not tops:
            return Sampled(plan, self.backend.sample(logits, draws), None)
        raw = on_device(logits)  # before sampling, which may overwrite a NumPy array
        tokens = self.backend.sample(logits, draws)
        logprobs = sampler.logprobs(raw, on_device(tokens), min(max(tops), logits.shape[1]))
        mx.async_eval(logprobs)
        return Sampled(plan, tokens, logprobs)
