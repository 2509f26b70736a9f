"""The step loop for one model: schedule, launch, apply.

Prefill, decoding and speculation are one operation. A sequence feeds some tokens, perhaps followed
by a draft. The sampler chooses a token after each, as it would have with no draft, and the sequence
keeps those up to the first that differs from the draft. Scoring is prefill whose logits are read.

Scheduling overlaps the device's work: a step is queued before the last one's tokens are read.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter

import mlx.core as mx
import numpy as np

from pipeline.engine.arrays import Array, pad_rows, read_tokens, take, to_mlx
from pipeline.engine.decode import sampler
from pipeline.engine.decode.draws import Draws
from pipeline.engine.devices.base import Device
from pipeline.engine.drafts.speculator import Speculator
from pipeline.engine.kv.layout import Layout
from pipeline.engine.schedule.output import Scores, StepOutput
from pipeline.engine.schedule.scheduler import Scheduler
from pipeline.engine.schedule.scored import ScoredSequence
from pipeline.engine.schedule.sequence import Scheduled, Sequence
from pipeline.feedback.notices import Tell, once_each
from pipeline.records import Answer, Request, Score
from pipeline.records.engine import Setup
from pipeline.text import cautions
from pipeline.text.grammar import Grammars
from pipeline.text.tokenizer import Prompt, Tokenizer

# The packed log probabilities that one step turns into dicts, which take 30 times the memory.
_LOGPROB_BYTES_PER_STEP = 64 << 10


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


class StepLoop:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        scheduler: Scheduler,
        layout: Layout,
        device: Device,
        speculator: Speculator,
        warn: Tell,
    ) -> None:
        self.scheduler = scheduler
        self.layout = layout
        self.device = device
        self._speculator = speculator
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.warn = once_each(warn)
        self._last: PendingStep | None = None  # the step whose tokens have not been read
        self._finished: deque[Sequence] = deque()
        self._refusals: list[Answer] = []

    def step(self) -> list[Answer]:
        if not self._finished and not self._speculator.time_plain_step_if_due():
            self._step()
        while self.scheduler.too_large:
            sequence = self.scheduler.too_large.pop()
            self._speculator.forget(sequence)
            cause = f"its {len(sequence.tokens)} tokens do not fit in run.memory"
            self._refuse(sequence.request, cause, transient=True)
        answers, self._refusals, unpacked = self._refusals, [], 0
        while self._finished and unpacked < _LOGPROB_BYTES_PER_STEP:
            unpacked += len(self._finished[0].packed_logprobs)
            answers.append(self._finished.popleft().answer())
        return answers

    def unfinished(self) -> Iterator[Answer]:
        begun = (s.unfinished() for s in (*self.scheduler, *self._finished) if s.started)
        return (answer for answer in begun if answer.tokens)

    def _step(self) -> None:
        started = perf_counter()
        if not (plan := self.scheduler.schedule(self._speculator.propose)):
            return self._apply()
        # Placeholders stand for the last step's tokens or for a draft model's. Never for both,
        # because with a draft model each step is read at once.
        unread = self._last.tokens if self._last else self._speculator.device_drafts
        logits = self.launch(plan, unread)
        self.scheduler.advance(plan)
        # The device is busy with this pass while the host reads what went into it.
        self._apply()
        self._speculator.read_drafts(plan)
        if logits is not None:
            self._last = self.sample(plan, logits)
        # After a draft, nobody knows where the next step starts until this one is verified.
        overlaps = self.device.is_async and not self.scheduler.quarantine
        if self._speculator.needs_result(plan) or not overlaps:
            self._apply()
        self._speculator.observe(plan, perf_counter() - started)

    def launch(self, plan: list[Scheduled], unread: Array | None) -> Array | None:
        """Queue the model's pass. `unread` holds its inputs that the host has not seen yet."""
        return self.layout.forward([entry.feed() for entry in plan], unread)

    def sample(self, plan: list[Scheduled], logits: Array) -> PendingStep:
        """Queue the scores and the draws. Both need every token so far to have been read."""
        result = PendingStep(plan, self.device.peaks(logits))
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
            result.scores = self.device.score(logits, np.concatenate(rows), np.concatenate(tokens))

    def _draw(self, result: PendingStep, logits: Array) -> None:
        drafted = [(entry.sequence, entry.draft) for entry in result.plan if entry.samples]
        draws = Draws.verifying(drafted, logits.shape[1])
        if any(sequence.cut_strings for sequence, _ in drafted):
            result.likeliest = self.device.likeliest(logits)
        tops = [s.sampling.logprobs for s, _ in drafted if s.sampling.logprobs is not None]
        if not tops:
            result.tokens = self.device.sample(logits, draws)
            return
        multiple = self.device.logit_rows
        raw = pad_rows(to_mlx(logits), multiple)  # before sampling may overwrite a NumPy array
        result.tokens = self.device.sample(logits, draws)
        chosen = pad_rows(to_mlx(result.tokens), multiple)
        result.logprobs = sampler.logprobs(raw, chosen, min(max(tops), logits.shape[1]))
        mx.async_eval(result.logprobs)

    def _apply(self) -> None:
        if last := self._last:
            self._last = None
            for sequence in self.scheduler.apply(last.plan, last.read()):
                self._finished.append(sequence)
                self._speculator.forget(sequence)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocab_size, self.warn)

    def setup(self, name: str) -> Setup:
        layout, limits = self.layout, self.scheduler.limits
        return {
            "model": name,
            "layout": layout.name,
            "kernels": self.device.kernel_names(layout.name),
            "batch_size": limits.batch_size,
            "prefill_step": limits.prefill_step,
            "tile": self.scheduler.costs.tile,
        }

    @property
    def pending(self) -> int:
        return len(self.scheduler) + len(self._finished) + len(self._refusals)

    def submit(self, requests: list[Request]) -> None:
        sequences = {}
        for request, prompt in zip(requests, self._tokenizer.prompts(requests), strict=True):
            try:
                if not self.scheduler.find(request.key):
                    sequences[request.key] = self._sequence(request, prompt)
            except ValueError as error:
                self._refuse(request, str(error))
        self._finished += [s for s in sequences.values() if s.finish_reason]
        self.scheduler.add([s for s in sequences.values() if not s.finish_reason])

    def _sequence(self, request: Request, prompt: Prompt) -> Sequence:
        if isinstance(prompt, ValueError):
            raise prompt
        self._tokenizer.check_nothing_is_lost(request)
        for token, _ in request.sampling.logit_bias:
            if not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"logit_bias names token {token}; the model has {self._vocab_size}"
                )
        for caution in cautions.about_request(request, prompt, self._tokenizer):
            self.warn(caution)
        if isinstance(request, Score):
            return ScoredSequence(request, prompt, self._tokenizer)
        matcher = self.grammars.of(request) if request.constraint or request.tool_choice else None
        return Sequence(request, prompt, self._tokenizer, matcher)

    def _refuse(self, request: Request, reason: str, transient: bool = False) -> None:
        refusal = Answer(request.key, finish_reason="error", error=reason, transient=transient)
        self._refusals.append(refusal)

    def cancel(self, keys: list[str]) -> None:
        for sequence in filter(None, map(self.scheduler.find, keys)):
            self.scheduler.remove(sequence)
            self._speculator.forget(sequence)
        gone = set(keys)
        self._refusals = [answer for answer in self._refusals if answer.key not in gone]
        self._finished = deque(s for s in self._finished if s.request.key not in gone)
