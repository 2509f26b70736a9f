"""What the steps that ask a model share: their requests, and the attempts at each answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from pydantic import ValidationError

from pipeline.job import generation
from pipeline.job.job import Location
from pipeline.job.steps import GenerateSpec
from pipeline.records import Answer, Constraint, Request, Sampling, keys
from pipeline.records.calls import Lookup
from pipeline.records.messages import ToolCall
from pipeline.records.values import Columns, Value
from pipeline.steps import calls, constraints
from pipeline.steps.base import Context, Coroutine, Failed, Step, result_of
from pipeline.steps.constraints import AnswerFormat, FormatSource
from pipeline.steps.item import Item, View
from pipeline.steps.prompts import Prompt, Prompter

_REMEDY = "raise max_tokens, or set a thinking budget"


@dataclass(slots=True)
class Reply:
    answer: Answer
    value: Value  # the text, or the object under a schema
    request: Request | None = None
    calls: list[ToolCall] = field(default_factory=list)  # to tools, once they are known to be valid


class Decoding(NamedTuple):
    """How one prompt's tokens are chosen: by the step's keys, under the row's own."""

    sampling: Sampling
    seed: int
    thinking: bool | None
    reasoning_effort: str | None


class ModelStep(Step):
    """The base of the steps that ask a model.

    `repeat` counts the earlier steps with the same prompt, so that each gets other seeds.
    """

    calls = True
    user: ModelStep | None = None  # a simulated one
    converses = True  # whether it leaves a conversation that could be exported

    def __init__(
        self,
        context: Context,
        location: Location,
        name: str,
        spec: GenerateSpec,
        repeat: Value,
    ) -> None:
        super().__init__(context, location, name)
        assert spec.model
        self.spec, self.seed, self._repeat = spec, spec.sampling.seed, repeat
        self.model = context.pin(spec.model)
        self.prompter = Prompter(self, spec, raw=self.model.chat_template is False)
        self.formats = FormatSource(self, spec)
        self._sampling = _sampling(spec.sampling)
        self._thinking = None if spec.thinking is None else bool(spec.thinking)
        self._budget = getattr(spec.thinking, "budget", None)
        self.is_continued = False  # whether the next step's prompt begins as this one's does
        steps = (each for _, each in context.job.all_steps())
        answering = (s for s in steps if isinstance(s, GenerateSpec) and not s.likelihood)
        if self.formats.fixed is not constraints.PLAIN_TEXT and next(answering).name != name:
            self.prompter.takes_tools = False  # a judge or a parser, which could call none

    def _declare(self, schema: Value) -> None:
        """The step's column, and that of its reasoning, which a model may also give unasked."""
        self.columns[self.name] = schema
        if self.spec.thinking:
            self.columns[f"{self.name}_reasoning"] = {}
        else:
            self.optional_columns.append(f"{self.name}_reasoning")

    @property
    def constraints(self) -> list[Constraint]:
        """Those that the job gives, and that can so be tried before any row."""
        fixed = self.formats.fixed
        return [fixed.constraint] if fixed and fixed.constraint else []

    def _scope(self, item: Item) -> View:
        """Every sample of a row gets the same prompt, `sample` and `random` included."""
        others = [each for each in item.samples if each[0] != self.label]
        return View(item, (item.id, others, *item.round_numbers), {})

    def _decoding(self, prompt: Prompt) -> Decoding:
        own = row_sampling(self.spec, prompt.row_request.sampling if prompt.row_request else {})
        sampling = self._sampling if own is self.spec.sampling else _sampling(own)
        effort = prompt.row_request.reasoning_effort if prompt.row_request else None
        if effort == "none":
            return Decoding(sampling, own.seed, False, None)
        return Decoding(sampling, own.seed, self._thinking, effort)

    def _request(
        self,
        item: Item,
        prompt: Prompt,
        decoding: Decoding,
        attempt: int,
        constraint: Constraint | None = None,
        turn: int = 0,
        continues: bool = False,
        scored: Value = None,
        choice: str | None = None,
    ) -> Request:
        """`scored` is what a `Score` adds to the key, and `choice` is its `tool_choice`."""
        messages = [each.sent for each in prompt.messages]
        raw = prompt.row_request.raw if prompt.row_request else not messages
        has_begun = attempt or self.user or any(each.answer for each in prompt.messages)
        key, text_key, seed = keys.of_request(
            messages,
            [*self._identity(item), decoding.seed, turn],
            [attempt, *self.redone],
            self.model,
            decoding.sampling,
            constraint,
            tools=prompt.tools,
            thinking=decoding.thinking,
            thinking_budget=self._budget,
            reasoning_effort=decoding.reasoning_effort,
            raw=raw or None,
            scored=scored,
            tool_choice=choice,
        )
        spans = [(n, *span) for n, each in enumerate(prompt.messages) for span in each.trusted]
        return Request(
            key,
            self.model,
            messages,
            decoding.sampling,
            seed,
            constraint,
            prompt.tools,
            decoding.thinking,
            self._budget,
            trusted=tuple(spans),
            # Rows that are nearer their end go first, so that a stopped job holds whole rows.
            priority=2 * item.step + bool(turn or has_begun),
            block=item.block or 0,
            continues=continues or self.is_continued,
            text_key=text_key,
            row=item.row_id,
            reasoning_effort=decoding.reasoning_effort,
            raw=raw,
            date=self.context.date,
            tool_choice=choice,
        )

    def _identity(self, item: Item) -> list[Value]:
        """The row, its samples and its round. This step goes unnamed, so renaming it is free."""
        lineage: list[Value] = [n if step == self.label else [step, n] for step, n in item.samples]
        repeat: Value = [self._repeat, *item.round_numbers] if item.rounds else self._repeat
        return [item.id, lineage, repeat]

    def _attempts(
        self,
        item: Item,
        request_for: Callable[[int], Request],
        answer_format: AnswerFormat,
        retries: int,
    ) -> Coroutine[Reply]:
        """Go through the stored attempts, and make new ones while that can help."""
        tries, retry_failed = 1 + retries, self.context.retry_failed
        attempt = (yield from _first_attempt(request_for, answer_format, item)) if retries else 0
        allowed, problem = max(tries, attempt + 1), ""
        while True:
            request = request_for(attempt)
            if attempt >= allowed:  # there may be more, from a `--retry-failed`
                stored = yield from result_of(Lookup(request))
                if stored.is_missing:
                    if not retry_failed:
                        raise Failed(problem)
                    allowed, retry_failed = attempt + tries, False
            answer = yield from result_of(request)
            item.requests += 1
            if self.context.on_answer:
                self.context.on_answer(self.label, request, answer)
            if answer.finish_reason == "error":
                raise Failed(answer.error)
            if answer.finish_reason == "length" and not answer.answered:
                self.warn(f"rows are failing, since reasoning takes all their tokens; {_REMEDY}")
            try:
                reply = yield from read_answer(answer, request, answer_format, item)
            except ValueError as error:
                item.export["answer"] = calls.as_text(answer) or answer.reasoning
                attempt, problem = attempt + 1, str(error)
            else:
                item.export.pop("answer", None)
                return reply

    def _set_columns(
        self, item: Item, replies: list[Reply], listed: bool = False, answers: Sequence[Answer] = ()
    ) -> Columns:
        """Set the columns, and return `_meta.NAME`. If `listed`, they have a value a turn.

        `answers` are all that the conversation took, where that is more than the replies.
        """

        def column(each: list[Value]) -> Value:
            return each if listed else each[0]

        answers = answers or [reply.answer for reply in replies]
        self.put(item, column([reply.value for reply in replies]))
        if self.spec.thinking or any(answer.reasoning is not None for answer in answers):
            item.added[f"{self.name}_reasoning"] = column(
                [r.answer.reasoning or "" for r in replies]
            )
        meta: Columns = {
            "finish_reason": self._finish_reason(item, answers),
            "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
            "completion_tokens": sum(answer.completion_tokens for answer in answers),
        }
        item.meta[self.name] = meta
        return meta

    def _finish_reason(self, item: Item, answers: Sequence[Answer]) -> str:
        if any(answer.finish_reason == "length" for answer in answers):
            item.truncated |= {self.name}
            return "length"
        return "stop"


def row_sampling(spec: GenerateSpec, own: Columns) -> generation.SamplingSpec:
    """The step's sampling under what an OpenAI Batch row asks for."""
    if not own:
        return spec.sampling
    try:
        return generation.SamplingSpec.model_validate(spec.sampling.model_dump() | own)
    except ValidationError as error:
        first = error.errors()[0]
        raise Failed(f"this row's {first['loc'][0]} is wrong: {first['msg']}") from None


def _sampling(spec: generation.SamplingSpec) -> Sampling:
    options = {each.name: getattr(spec, each.name) for each in fields(Sampling)}
    logprobs = spec.logprobs
    options["logprobs"] = None if logprobs is False else 0 if logprobs is True else logprobs
    options["logit_bias"] = tuple(sorted(spec.logit_bias.items()))
    options["stop"] = tuple(spec.stop)
    return Sampling(**options)


def _first_attempt(
    request_for: Callable[[int], Request], answer_format: AnswerFormat, item: Item
) -> Coroutine[int]:
    """A row that succeeded on a retry keeps that answer, though with a higher `max_tokens` the
    attempt that was cut before it could now be finished."""
    cut = False
    for attempt in itertools.count():
        answer = yield from result_of(Lookup(request := request_for(attempt)))
        if answer.is_missing:
            break
        if answer.finish_reason == "unfinished":
            cut = True
        elif cut and answer.finish_reason == "stop":
            with suppress(ValueError):
                yield from read_answer(answer, request, answer_format, item)
                return attempt
    return 0


def read_answer(
    answer: Answer, request: Request, answer_format: AnswerFormat, item: Item
) -> Coroutine[Reply]:
    """Raises ValueError with what is wrong with it."""
    limit = f"cut at max_tokens ({request.sampling.max_tokens})"
    if not answer.answered:
        cause = limit if answer.finish_reason == "length" else "ended"
        raise ValueError(f"{cause} while still reasoning; {_REMEDY}")
    if request.tool_choice and (made := calls.calls_in(answer, request)):
        return Reply(answer, answer.beside_calls, request, made)
    if answer_format.constraint and answer.finish_reason == "length":
        raise ValueError(f"{limit} before the {answer_format.constraint.kind} was complete")
    return Reply(answer, (yield from answer_format.parse(answer.text, item)), request)
