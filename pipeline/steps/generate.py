"""Generating steps: samples, turns, and the attempts at each answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import cast

from pydantic import ValidationError

from pipeline.feedback.errors import JobError
from pipeline.job import generation
from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import Answer, Message, Request, Sampling, keys
from pipeline.records.calls import Stored
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps import constraints
from pipeline.steps.base import Calling, Context, Failed, Step, result_of
from pipeline.steps.constraints import Shape, Shaper
from pipeline.steps.item import Exchange, Item, View
from pipeline.steps.prompts import Prompt, Prompter, RenderedMessage
from pipeline.steps.splits import Splitting

_REMEDY = "raise max_tokens, or set a thinking budget"


@dataclass(slots=True)
class Reply:
    answer: Answer
    value: Value  # the text, or the object under a schema


class Transcript(list[Message]):
    """The conversation so far, which a template can loop over or print."""

    def __str__(self) -> str:
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self)


class Generate(Step):
    """`repeat` counts the earlier steps that are written alike, so that each draws anew."""

    calls = True

    def __init__(
        self,
        context: Context,
        location: Location,
        name: str,
        spec: written.GenerateSpec,
        repeat: Value,
    ) -> None:
        super().__init__(context, location, name)
        assert spec.model
        self.spec, self.seed, self._repeat = spec, spec.sampling.seed, repeat
        self.model = context.pin(spec.model)
        self.prompter = Prompter(self, spec, raw=self.model.chat_template is False)
        self.shaper = Shaper(self, spec)
        self._sampling = _sampling(spec.sampling)
        self._thinking = None if spec.thinking is None else bool(spec.thinking)
        self._budget = getattr(spec.thinking, "budget", None)
        self.is_continued = False  # whether the next step's prompt begins as this one's does
        self.user: Generate | None = None
        if isinstance(spec.turns, written.Simulation):
            self.user = Generate(
                context, (*location, "turns", "user"), name, spec.turns.user, [repeat]
            )
            if self.user.prompter.from_row:
                raise JobError(f"{self.user.where()}: a simulated user needs prompt or messages")
            self.user.prompter.takes_tools, self.user.label = False, self.label
        first = next(each for _, each in context.job.all_steps() if each.kind == spec.kind)
        if first.name != name and self.shaper.fixed is not constraints.FREE:
            self.prompter.takes_tools = False  # a judge or a parser, which could call none
        schema = self.shaper.fixed.schema if self.shaper.fixed else {}
        # A row that holds its own request may hold turns, or a schema.
        self.columns[name] = {} if spec.turns is not None else schema
        self.optional_columns.append(f"{name}_reasoning")
        if spec.turns is not None or self.prompter.from_row:
            self.optional_columns.append(f"{name}_messages")

    def apply(self, item: Item) -> Calling[None]:
        # Every sample of a row gets the same prompt, `sample` and `random` included.
        others = [each for each in item.samples if each[0] != self.label]
        scope = View(item, (item.id, others, *item.round_numbers), {})
        prompt = self.prompter.build(item, scope)
        simulation = self.spec.turns if isinstance(self.spec.turns, written.Simulation) else None
        turns = simulation.count if simulation else len(prompt.turns)
        said, replies, questions = prompt.messages, [], []
        for turn in range(turns or 1):
            if self.user:
                questions.append((yield from self.user.speak(item, said, turn)))
                said.append(RenderedMessage({"role": "user", "content": questions[-1].text}))
            elif turns:
                said.append(prompt.turns[turn])
            reply = yield from self._ask(scope, prompt, turn, continues=turn + 1 < turns)
            _add_reply(said, reply.answer)
            replies.append(reply)
        if prompt.is_data_prefilled and not replies[0].answer.text.strip():
            self.prompter.warn_of_finished_answers()
        messages = [each.message for each in said]
        self._record(item, replies, questions, messages if turns else None)
        item.exchanges[self.name] = Exchange(messages, prompt.tools, replies[-1].answer.reasoning)

    def speak(self, item: Item, said: list[RenderedMessage], turn: int) -> Calling[Answer]:
        """As a simulated user, write the next message."""
        history = Transcript(each.message for each in said if each.message["role"] != "system")
        scope = View(item, (item.identity, turn), {"history": history})
        reply = yield from self._ask(scope, self.prompter.build(item, scope), turn, continues=False)
        return reply.answer

    def _ask(self, scope: View, prompt: Prompt, turn: int, continues: bool) -> Calling[Reply]:
        """Go through the stored attempts, and make new ones while that can help."""
        item, retry_failed = scope.item, self.context.retry_failed
        own = row_sampling(self.spec, prompt.own.sampling if prompt.own else {})
        sampling = self._sampling if own is self.spec.sampling else _sampling(own)
        shape = self.shaper.of(scope)
        if shape is constraints.FREE and prompt.own and prompt.own.constraint:
            shape = constraints.of_request(prompt.own.constraint)
        repeat: Value = [self._repeat, *item.round_numbers] if item.rounds else self._repeat
        draw: list[Value] = [item.id, self._lineage(item), repeat, own.seed, turn]
        request_for = partial(self._request, item, prompt, sampling, shape, draw, continues)

        tries = 1 + (self.spec.retries if shape.constraint and sampling.is_random else 0)
        attempt = (yield from _first_attempt(request_for, shape, item)) if tries > 1 else 0
        allowed, problem = max(tries, attempt + 1), ""
        while True:
            request = request_for(attempt)
            if attempt >= allowed:  # there may be more, from a `--retry-failed`
                stored = yield from result_of(Stored(request))
                if stored.finish_reason == "unfinished" and not stored.tokens:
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
                value = yield from _parse(answer, shape, sampling, item)
            except ValueError as error:
                item.export["answer"] = answer.text or answer.reasoning
                attempt, problem = attempt + 1, str(error)
            else:
                item.export.pop("answer", None)
                return Reply(answer, value)

    def _lineage(self, item: Item) -> list[Value]:
        """Which samples led here. This step's own goes unnamed, so that renaming it is free."""
        return [number if step == self.label else [step, number] for step, number in item.samples]

    def _request(
        self,
        item: Item,
        prompt: Prompt,
        sampling: Sampling,
        shape: Shape,
        draw: list[Value],
        continues: bool,
        attempt: int,
    ) -> Request:
        messages = [each.message for each in prompt.messages]
        effort, raw = (prompt.own.reasoning_effort, prompt.own.raw) if prompt.own else (None, False)
        thinking = self._thinking
        if effort == "none":
            thinking, effort = False, None
        key, text_key, seed = keys.of_request(
            messages,
            draw,
            [attempt, *self.redone],
            self.model,
            sampling,
            shape.constraint,
            tools=prompt.tools,
            thinking=thinking,
            thinking_budget=self._budget,
            reasoning_effort=effort,
            raw=raw or None,
        )
        spans = [(n, *span) for n, each in enumerate(prompt.messages) for span in each.trusted]
        return Request(
            key,
            self.model,
            messages,
            sampling,
            seed,
            shape.constraint,
            prompt.tools,
            thinking,
            self._budget,
            trusted=tuple(spans),
            # Rows that are nearer their end go first, so that a stopped job holds whole rows.
            priority=2 * item.step + bool(draw[-1] or attempt or self.user),
            block=item.block or 0,
            continues=continues or self.is_continued,
            text_key=text_key,
            row=item.row,
            reasoning_effort=effort,
            raw=raw,
            date=self.context.date,
        )

    def _record(
        self,
        item: Item,
        replies: list[Reply],
        questions: list[Answer],
        transcript: list[Message] | None,
    ) -> None:
        def column(each: list[Value]) -> Value:
            return each if transcript else each[0]

        answers = [reply.answer for reply in replies]
        self.put(item, column([reply.value for reply in replies]))
        if self.spec.thinking or any(answer.reasoning is not None for answer in answers):
            item.added[f"{self.name}_reasoning"] = column([a.reasoning or "" for a in answers])
        if transcript:
            item.added[f"{self.name}_messages"] = transcript
        cut = any(answer.finish_reason == "length" for answer in answers)
        meta: Columns = {
            "finish_reason": "length" if cut else "stop",
            "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
            "completion_tokens": sum(answer.completion_tokens for answer in answers),
        }
        if questions:
            cut = any(question.finish_reason == "length" for question in questions)
            meta["user_finish_reason"] = "length" if cut else "stop"
        if "length" in meta.values():
            item.truncated |= {self.name}
        if answers[0].logprobs is not None:
            meta["logprobs"] = column([cast(Value, answer.logprobs) for answer in answers])
        item.meta[self.name] = meta


class Samples(Splitting):
    """Makes the `n` copies of a row that a generating step then answers one by one."""

    def __init__(self, step: Generate) -> None:
        super().__init__(step.context, step.location, step.name)
        self._step, self.fan_out = step, step.spec.sampling.n

    def children(self, item: Item) -> list[Item]:
        n = self._step.spec.sampling.n
        if self._step.prompter.from_row and find_column(item.shared, "body"):
            own = row_sampling(self._step.spec, self._step.prompter.conversation(item).sampling)
            if (n := own.n) > 1 and not own.temperature:
                raise Failed("n above 1 at temperature 0 would give the same answer n times")
        children = [item.fork(number) for number in range(n)]
        for number, child in enumerate(children):
            child.meta["sample"] = item.sample * n + number
            child.samples += ((self.label, number),) if number else ()
        return children


def row_sampling(spec: written.GenerateSpec, own: Columns) -> generation.SamplingSpec:
    """The step's sampling under what an OpenAI Batch row asks for."""
    if not own:
        return spec.sampling
    try:
        return generation.SamplingSpec.model_validate(spec.sampling.model_dump() | own)
    except ValidationError as error:
        first = error.errors()[0]
        raise Failed(f"this row's {first['loc'][0]} is wrong: {first['msg']}") from None


def _sampling(spec: generation.SamplingSpec) -> Sampling:
    options = {field.name: getattr(spec, field.name) for field in fields(Sampling)}
    logprobs = spec.logprobs
    options["logprobs"] = None if logprobs is False else 0 if logprobs is True else logprobs
    options["logit_bias"] = tuple(sorted(spec.logit_bias.items()))
    options["stop"] = tuple(spec.stop)
    return Sampling(**options)


def _first_attempt(request_for: Callable[[int], Request], shape: Shape, item: Item) -> Calling[int]:
    """A row that succeeded on a retry keeps that answer, though with a higher `max_tokens` the
    attempt that was cut before it could now be finished."""
    cut = False
    for attempt in itertools.count():
        answer = yield from result_of(Stored(request := request_for(attempt)))
        if answer.finish_reason == "unfinished":
            if not answer.tokens:
                break
            cut = True
        elif cut and answer.finish_reason == "stop":
            with suppress(ValueError):
                yield from _parse(answer, shape, request.sampling, item)
                return attempt
    return 0


def _parse(answer: Answer, shape: Shape, sampling: Sampling, item: Item) -> Calling[Value]:
    limit = f"cut at max_tokens ({sampling.max_tokens})"
    if not answer.answered:
        cause = limit if answer.finish_reason == "length" else "ended"
        raise ValueError(f"{cause} while still reasoning; {_REMEDY}")
    if shape.constraint and answer.finish_reason == "length":
        raise ValueError(f"{limit} before the {shape.constraint.kind} was complete")
    return (yield from shape.parse(answer.text, item))


def _add_reply(said: list[RenderedMessage], answer: Answer) -> None:
    """A reply is a new message, or else completes a last one from the assistant."""
    last = said[-1]
    if last.message["role"] != "assistant":
        said.append(RenderedMessage({"role": "assistant", "content": answer.text}))
    elif answer.reasoning is not None:  # which that message began
        said[-1] = RenderedMessage(last.message | {"content": answer.text})
    else:
        whole = last.message["content"] + answer.text
        said[-1] = RenderedMessage(last.message | {"content": whole}, last.trusted)
