"""Queues a step's work on the device. Only `PendingStep.read` waits for it."""

from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from pipeline.engine.arrays import Array, pad_rows, read_tokens, take, to_mlx
from pipeline.engine.backends.base import Backend
from pipeline.engine.decode import sampler
from pipeline.engine.decode.draws import Draws
from pipeline.engine.kv.layout import Layout
from pipeline.engine.schedule.output import Scores, StepOutput
from pipeline.engine.schedule.scored import ScoredSequence
from pipeline.engine.schedule.sequence import Scheduled


@dataclass
class PendingStep:
    """A step's result, which the device may still be computing."""

    plan: list[Scheduled]
    peaks: Array  # the largest logit at each position, which is NaN if any is
    tokens: Array | None = None
    likeliest: Array | None = None
    logprobs: tuple[mx.array, mx.array] | None = None
    scores: Array | None = None
    # Each sequence that has some of the scores, its number of positions, and which scores.
    scored: list[tuple[ScoredSequence, int, slice]] = field(default_factory=list)

    def read(self) -> StepOutput:
        ids, values = (np.array(x).tolist() for x in self.logprobs) if self.logprobs else ([], [])
        pairs = [list(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
        flat = np.array([] if self.scores is None else self.scores).astype(np.float64)
        scores = [Scores(sequence, count, flat[own]) for sequence, count, own in self.scored]
        tokens = [] if self.tokens is None else read_tokens(self.tokens)
        likeliest = [] if self.likeliest is None else read_tokens(self.likeliest)
        is_sound = np.isfinite(np.array(self.peaks)).tolist()
        return StepOutput(tokens, pairs, scores, likeliest, is_sound)


class Runner:
    def __init__(self, layout: Layout, backend: Backend) -> None:
        self.layout, self.backend = layout, backend

    def launch(self, plan: list[Scheduled], unread: Array | None) -> Array | None:
        """Queue the model's pass. `unread` holds its inputs that the host has not seen yet."""
        return self.layout.forward([entry.feed() for entry in plan], unread)

    def sample(self, plan: list[Scheduled], logits: Array) -> PendingStep:
        """Queue the scores and the draws. Both need every token so far to have been read."""
        result = PendingStep(plan, self.backend.peaks(logits))
        if any(isinstance(entry.sequence, ScoredSequence) for entry in plan):
            self._score(result, logits)
            is_drawn = np.repeat([e.samples for e in plan], [e.num_logits for e in plan])
            if not is_drawn.any():
                return result
            logits = take(logits, np.flatnonzero(is_drawn))
        self._draw(result, logits)
        return result

    def _score(self, result: PendingStep, logits: Array) -> None:
        rows, tokens, first, count = [], [], 0, 0
        for entry in result.plan:
            sequence = entry.sequence
            if isinstance(sequence, ScoredSequence) and (own := sequence.unscored(entry)):
                positions, targets = sequence.search.targets(len(own))
                rows.append(first + own.start + positions)
                tokens.append(targets)
                scores = slice(count, count := count + len(targets))
                result.scored.append((sequence, len(own), scores))
            first += entry.num_logits
        if rows:
            result.scores = self.backend.score(logits, np.concatenate(rows), np.concatenate(tokens))

    def _draw(self, result: PendingStep, logits: Array) -> None:
        drafted = [(entry.sequence, entry.draft) for entry in result.plan if entry.samples]
        draws = Draws.verifying(drafted, logits.shape[1])
        if any(sequence.cut_strings for sequence, _ in drafted):
            result.likeliest = self.backend.likeliest(logits)
        tops = [s.sampling.logprobs for s, _ in drafted if s.sampling.logprobs is not None]
        if not tops:
            result.tokens = self.backend.sample(logits, draws)
            return
        multiple = self.backend.logit_rows
        raw = pad_rows(to_mlx(logits), multiple)  # before sampling may overwrite a NumPy array
        result.tokens = self.backend.sample(logits, draws)
        chosen = pad_rows(to_mlx(result.tokens), multiple)
        result.logprobs = sampler.logprobs(raw, chosen, min(max(tops), logits.shape[1]))
        mx.async_eval(result.logprobs)
