"""The step loop for one model: schedule, propose, run, verify.

Prefill, decoding and speculation are one operation. A row feeds some tokens, perhaps followed by a
draft. The sampler chooses a token after each, as it would have with no draft, and the row keeps
those up to the first that differs from the draft.
"""

import time
from functools import cached_property
from typing import Any

import mlx.core as mx

from pipeline.engine.decode import sampler
from pipeline.engine.drafts.speculator import Speculator
from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.network import Network
from pipeline.engine.schedule.scheduler import Scheduler
from pipeline.engine.schedule.sequence import Generation
from pipeline.engine.text.grammar import Grammars
from pipeline.engine.text.prompts import Tokenizer
from pipeline.records import Answer, Request, Usage


class Generator:
    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        layout: Layout,
        scheduler: Scheduler,
        speculator: Speculator,
        usage: Usage,
    ) -> None:
        self.layout, self.scheduler = layout, scheduler
        self._tokenizer, self._speculator, self._usage = tokenizer, speculator, usage
        self._vocab_size = network.vocab_size
        self._sample = sampler.for_network(network)
        self._refused: list[Answer] = []

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocab_size)

    @property
    def pending(self) -> int:
        return len(self.scheduler) + len(self._refused)

    def submit(self, requests: list[Request]) -> None:
        rows = {}
        for request, prompt in zip(requests, self._tokenizer.prompts(requests), strict=True):
            try:
                if not self.scheduler.find(request.key):
                    rows[request.key] = self._generation(request, prompt)
            except ValueError as error:
                self._refuse(request, str(error))
        self.scheduler.add(list(rows.values()))

    def _generation(self, request: Request, prompt: list[int] | str) -> Generation:
        if isinstance(prompt, str):
            raise ValueError(prompt)
        for token, _ in request.sampling.logit_bias:
            if not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"logit_bias names token {token}; the model has {self._vocab_size}"
                )
        grammars = self.grammars if request.constraint else None
        return Generation(request, prompt, self._tokenizer, grammars)

    def _refuse(self, request: Request, reason: str) -> None:
        self._refused.append(Answer(request.key, finish_reason="error", error=reason))

    def cancel(self, keys: list[str]) -> None:
        for row in filter(None, map(self.scheduler.find, keys)):
            self._remove(row)
        gone = set(keys)
        self._refused = [answer for answer in self._refused if answer.key not in gone]

    def step(self) -> list[Answer]:
        plan = self.scheduler.schedule()
        answers = self._run(plan) if plan else []
        while self.scheduler.too_large:
            row = self.scheduler.too_large.pop()
            self._speculator.forget(row)
            self._refuse(row.request, f"its {len(row.tokens)} tokens do not fit in run.memory")
        answers, self._refused = answers + self._refused, []
        return answers

    def _run(self, plan: list[tuple[Generation, int]]) -> list[Answer]:
        rows = [row for row, size in plan if row.sequence.length + size == len(row.tokens)]
        self._speculator.propose(plan)
        started = time.perf_counter()
        feeds = [self._feed(row, size) for row, size in plan]
        logits = self.layout.forward(feeds)
        if rows:
            # The device is busy with the logits while the host fills the masks.
            masks = self.grammars.masks(rows) if any(row.constrained for row in rows) else None
            self._verify(rows, logits, sampler.Draws.of(rows), masks)
        self._speculator.timed(feeds, time.perf_counter() - started)
        self._usage.steps += 1

        answers = []
        for (row, _), feed in zip(plan, feeds, strict=True):
            if row.finish_reason:
                answers.append(row.answer())
                self._remove(row)
            elif not feed.logits:
                self.scheduler.fed(row)
        return answers

    def _feed(self, row: Generation, size: int) -> Feed:
        start = row.sequence.length
        if start < row.prompt_length:
            self._usage.prompt_computed += min(size, row.prompt_length - start)
        wanted = 1 + len(row.draft) if start + size == len(row.tokens) else 0
        return Feed(row.sequence, row.tokens[start : start + size].tolist() + row.draft, wanted)

    def _verify(self, rows: list[Generation], logits: Any, draws: Any, masks: Any) -> None:
        wanted = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
        raw = mx.array(logits) if wanted else None  # sampling may overwrite them
        tokens = self._sample(logits, draws, masks)
        scores = sampler.logprobs(raw, tokens, min(max(wanted), self._vocab_size)) if wanted else []
        usage, first = self._usage, 0
        for row in rows:
            draft, before, accepted = row.draft, len(row.tokens), 0
            usage.prompt += row.prompt_length if not row.sampled else 0
            row.sampled = True
            while True:
                token = tokens[first + accepted]
                if row.logprobs is not None and token not in self._tokenizer.stop_tokens:
                    row.logprobs.append(self._describe(scores[first + accepted], row))
                if not row.append(token) or accepted == len(draft) or token != draft[accepted]:
                    break
                accepted += 1
            first += 1 + len(draft)
            usage.completion += len(row.tokens) - before + row.stop_token
            if draft:
                row.sequence.length -= len(draft) - accepted
                row.draft = []
                usage.drafted += len(draft)
                usage.draft_accepted += accepted
                usage.rounds[accepted + 1] = usage.rounds.get(accepted + 1, 0) + 1

    def _describe(self, scores: list[tuple[int, float]], row: Generation) -> dict[str, Any]:
        chosen, *top = ({"token": self._tokenizer.decode([t]), "logprob": p} for t, p in scores)
        return chosen | {"top_logprobs": top[: row.sampling.logprobs]}

    def _remove(self, row: Generation) -> None:
        self.scheduler.remove(row)
        self._speculator.forget(row)
