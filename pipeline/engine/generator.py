"""The step loop for one model: schedule, launch, apply.

Prefill, decoding and speculation are one operation. A sequence feeds some tokens, perhaps followed
by a draft. The sampler chooses a token after each, as it would have with no draft, and the sequence
keeps those up to the first that differs from the draft. Scoring is prefill whose logits are read.

Scheduling overlaps the device's work: a step is queued before the last one's tokens are read.
"""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from time import perf_counter

from pipeline.engine.drafts.speculator import Speculator
from pipeline.engine.runner import PendingStep, Runner
from pipeline.engine.schedule.scheduler import Scheduler
from pipeline.engine.schedule.scored import ScoredSequence
from pipeline.engine.schedule.sequence import Sequence
from pipeline.feedback.notices import Tell, once_each
from pipeline.records import Answer, Request, Score
from pipeline.records.engine import Setup
from pipeline.text import cautions
from pipeline.text.grammar import Grammars
from pipeline.text.tokenizer import Prompt, Tokenizer

# The packed log probabilities that one step turns into dicts, which take 30 times the memory.
_LOGPROB_BYTES_PER_STEP = 64 << 10


class Generator:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator,
        warn: Tell,
    ) -> None:
        self.scheduler, self.runner, self._speculator = scheduler, runner, speculator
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
        logits = self.runner.launch(plan, unread)
        self.scheduler.advance(plan)
        # The device is busy with this pass while the host reads what went into it.
        self._apply()
        self._speculator.read_drafts(plan)
        if logits is not None:
            self._last = self.runner.sample(plan, logits)
        # After a draft, nobody knows where the next step starts until this one is verified.
        overlaps = self.runner.backend.is_async and not self.scheduler.quarantine
        if self._speculator.needs_result(plan) or not overlaps:
            self._apply()
        self._speculator.observe(plan, perf_counter() - started)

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
        layout, limits = self.runner.layout, self.scheduler.limits
        return {
            "model": name,
            "layout": layout.name,
            "kernels": self.runner.backend.kernel_names(layout.name),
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

    def withdraw(self, keys: list[str]) -> None:
        for sequence in filter(None, map(self.scheduler.find, keys)):
            self.scheduler.remove(sequence)
            self._speculator.forget(sequence)
        gone = set(keys)
        self._refusals = [answer for answer in self._refusals if answer.key not in gone]
        self._finished = deque(s for s in self._finished if s.request.key not in gone)
