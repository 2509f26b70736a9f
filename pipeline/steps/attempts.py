"""When an answer is asked for again: it is empty, invalid or loops, or `accept` refuses it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from pipeline.answers import whole
from pipeline.records import Answer, Model, Request, Sampling
from pipeline.records.calls import Lookup
from pipeline.records.messages import ToolCall
from pipeline.records.values import Value
from pipeline.steps import calls, constraints, truncation
from pipeline.steps.abandoning import RowDoom
from pipeline.steps.base import Failed, Filtered, Routine, result_of
from pipeline.steps.constraints import AnswerFormat
from pipeline.steps.item import Cuts, Item, View
from pipeline.store.redos import Redo
from pipeline.templates import Condition, RenderError

# Greedy decoding would repeat an answer, so where the job leaves the choice, a retry samples.
# On prompts that made SmolLM2 loop, this penalty left half as many loops as one of 0.6.
RETRY_TEMPERATURE = 0.7
RETRY_TOP_P = 0.95
RETRY_PRESENCE_PENALTY = 1.2

_CUT_STRING = "was cut at its maxLength; raise that, or ask for less in the prompt"


@dataclass(slots=True)
class Reply:
    answer: Answer
    value: Value  # the text, or the object under a schema
    request: Request | None = None
    calls: list[ToolCall] = field(default_factory=list)  # to tools, once they are known to be valid
    cuts: Cuts = field(default_factory=dict)  # in `value`, each with words to follow its name

    @property
    def was_resampled(self) -> bool:
        """Whether it is from a retry, at a temperature that the job did not set."""
        request = self.request
        return bool(request and request.sampling.is_random and not request.states_temperature)

    def named_cuts(self, name: str) -> Cuts:
        """Each with a whole reason, such as "qa.answer was cut at its maxLength"."""
        return {
            place: f"{truncation.name_of((name, *place))} {what}"
            for place, what in self.cuts.items()
        }

    def cut(self, name: str) -> str | None:
        """Why its message is truncated, if it is."""
        return next(iter(self.named_cuts(name).values()), None)


class Decoding(NamedTuple):
    """How one prompt's tokens are chosen: by the step's keys, under the row's own."""

    sampling: Sampling
    seed: int
    thinking: bool | None
    reasoning_effort: str | None
    states_temperature: bool
    redo: Redo | None = None

    def sampled(self) -> Decoding:
        if self.states_temperature:
            return self
        top_p = min(self.sampling.top_p, RETRY_TOP_P)
        sampling = replace(self.sampling, temperature=RETRY_TEMPERATURE, top_p=top_p)
        return self._replace(sampling=sampling)

    def under(self, redo: Redo | None) -> Decoding:
        """A row that the user has rejected must not simply come out the same."""
        if not redo:
            return self
        decoding = self.sampled() if redo.flag == "review" else self
        return decoding._replace(redo=redo)

    def after_loop(self, model: Model) -> Decoding:
        sampled = self.sampled()
        # Some servers refuse any penalty.
        if self.states_temperature or model.url or self.sampling.presence_penalty:
            return sampled
        sampling = replace(sampled.sampling, presence_penalty=RETRY_PRESENCE_PENALTY)
        return self._replace(sampling=sampling)


RequestFor = Callable[[Decoding, int], Request]  # for the attempt with that number


@dataclass(slots=True)
class _Budget:
    """The attempts that one answer may take. `--retry-failed` renews them, once."""

    may_renew: bool
    first: int = 0  # the attempt from which they are counted

    def allows(self, request: Request, attempt: int, tries: int) -> Routine[bool]:
        if attempt < self.first + tries:
            return True
        if not (yield from result_of(Lookup(request))).is_missing:
            return True  # an earlier `--retry-failed` made it
        if not self.may_renew:
            return False
        self.may_renew = False
        self.first = attempt
        return True


@dataclass(slots=True)
class Attempts:
    """A row's attempts at one step. They are numbered, and each number is a key of its own."""

    retries: int
    may_renew: bool  # under `--retry-failed`
    first: int = 0  # those before it went into what `accept` has refused
    latest: int = 0  # over all the answers of a conversation
    may_differ: bool = False  # whether another attempt could give another answer

    def until_accepted(
        self, test: Condition, write: Callable[[], Routine[Item | View]]
    ) -> Routine[None]:
        """`write` asks for what is tested, and returns the row as the test should see it."""
        while True:
            written = yield from write()
            is_last = self.latest >= self.retries or not self.may_differ
            try:
                if test.evaluate(written):
                    return
            except RenderError:  # as for an answer that is not the number that the test reads
                if is_last:
                    raise
            if is_last:
                raise Filtered(f"not accepted: {test.source}")
            self.first = self.latest + 1

    def answer(
        self,
        item: Item,
        request_for: RequestFor,
        decoding: Decoding,
        answer_format: AnswerFormat,
        retries_cut: bool,
        doom: RowDoom | None = None,
    ) -> Routine[Reply]:
        """Go through the stored attempts at one answer, and make new ones while that can help.

        Free text that is cut is not tried again, which would only favour short answers. If every
        attempt loops, the last is the reply, and is marked as truncated. One whose beginning
        meets the `doom` is final.
        """
        self.may_differ = decoding.sampling.is_random or not decoding.states_temperature
        first = self.first
        if first:
            decoding = decoding.sampled()
        if retries_cut and decoding.sampling.is_random and self.retries:
            numbered = partial(request_for, decoding)
            first = yield from _first_attempt(numbered, first, answer_format, item)
        budget = _Budget(self.may_renew)
        for attempt in itertools.count(first):
            request = request_for(decoding, attempt)
            answer = yield from _answer(request)
            if doom and answer.finish_reason == "abandoned":
                doom.check(answer, item)
            answer = whole.examined(answer, request)
            outcome = yield from _outcome(answer, request, answer_format, item)
            # A sound answer goes on to the filter itself, so that the rejected row shows it whole.
            is_sound = isinstance(outcome, Reply) and answer.finish_reason != "repetition"
            if doom and (answer.beginning or not is_sound):
                doom.check(answer, item)
            if answer.finish_reason == "repetition":
                decoding = decoding.after_loop(request.model)
            elif isinstance(outcome, Reply):
                break
            may_help = retries_cut or answer.finish_reason != "length"
            tries = 1 + self.retries if may_help and decoding.sampling.is_random else 1
            following = request_for(decoding, attempt + 1)
            if not (yield from budget.allows(following, attempt + 1, tries)):
                break
        self.latest = max(self.latest, attempt)
        if isinstance(outcome, Failed):
            raise outcome
        return outcome


def _answer(request: Request) -> Routine[Answer]:
    answer = yield from result_of(request)
    if answer.finish_reason == "error":
        raise Failed(answer.error)
    return answer


def _first_attempt(
    request_for: Callable[[int], Request], first: int, answer_format: AnswerFormat, item: Item
) -> Routine[int]:
    """A row that succeeded on a retry keeps that answer, though with a higher `max_tokens` the
    attempt that was cut before it could now be finished."""
    cut = False
    for attempt in itertools.count(first):
        answer = yield from result_of(Lookup(request := request_for(attempt)))
        if answer.is_missing:
            break
        if answer.finish_reason == "unfinished":
            cut = True
        elif cut and answer.finish_reason == "stop":
            with suppress(ValueError):
                yield from read_answer(
                    whole.examined(answer, request), request, answer_format, item
                )
                return attempt
    return first


def _outcome(
    answer: Answer, request: Request, answer_format: AnswerFormat, item: Item
) -> Routine[Reply | Failed]:
    """If the row fails, rejected.jsonl shows what the model wrote."""
    try:
        reply = yield from read_answer(answer, request, answer_format, item)
    except ValueError as error:
        item.export["answer"] = calls.as_text(answer) or answer.reasoning
        return Failed(str(error))
    item.export.pop("answer", None)
    return reply


def read_answer(
    answer: Answer, request: Request, answer_format: AnswerFormat, item: Item
) -> Routine[Reply]:
    """Read an examined answer, and mark what is truncated. Raises ValueError if it is unusable."""
    may_call = request.tools or answer.tool_calls
    if answer.answered and may_call and (made := calls.calls_in(answer, request)):
        return Reply(answer, answer.beside_calls, request, made)
    if fault := whole.fault(answer, request):
        raise ValueError(fault)
    value = yield from answer_format.parse(answer.text, item)
    if answer.is_truncated:
        return Reply(answer, value, request, cuts={(): whole.truncation(answer, request)})
    strings = constraints.cut_strings(answer, value, answer_format)
    return Reply(answer, value, request, cuts={tuple(path): _CUT_STRING for path in strings})
