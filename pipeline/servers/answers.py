"""From a chat completion to the answer that a step expects of any model."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace

from pipeline.answers.reasoning import split_reasoning
from pipeline.feedback.errors import Tell
from pipeline.records import Answer, Constraint, Request, Sampling, Score
from pipeline.records.requests import ServedCall, TokenLogprob
from pipeline.records.values import abridged, to_json
from pipeline.servers import failures, probabilities
from pipeline.servers.bodies import CHOICE_FIELD, call_id
from pipeline.servers.completions import (
    Alternative,
    AssistantMessage,
    ChatCompletion,
    Position,
)
from pipeline.servers.differences import Outcome

MAX_CHARACTERS = 4_000_000  # a million tokens or so, which no model writes at once

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


def answer_of(request: Request, completion: ChatCompletion, outcome: Outcome, warn: Tell) -> Answer:
    """Raises `RowFailure`, or `RunError` if no such request can be answered."""
    choice = completion.choice
    answer = Answer(
        request.key,
        prompt_tokens=completion.prompt_tokens,
        completion_tokens=completion.completion_tokens,
        served_by=completion.model or None,
    )
    if choice.message.refused or outcome == "filtered":
        cause = abridged(choice.message.refused or "the server's content filter", 200)
        return replace(answer, finish_reason="error", error=f"the model refused: {cause}")
    answer.tool_calls = _calls(choice.message, len(request.messages))
    if choice.finish_reason == "tool_calls" and not answer.tool_calls:
        answer.call_error = "the server says that there is one, but sent none"
    _check_length(choice.message, answer.tool_calls or [])
    answer = _with_text(answer, choice.message, request)
    if outcome in ("length", "repetition"):
        answer.finish_reason = outcome
        # With nothing to show, its tokens went on reasoning, though the server may hide that.
        answer.answered = bool(answer.text or answer.tool_calls)
    positions = completion.positions
    if isinstance(request, Score):
        return _scored(request, answer, positions)
    if request.sampling.logprobs is not None:
        if answer.text and not positions:
            raise failures.NoLogprobs("returns no logprobs that can be used")
        answer.logprobs = [_logprob(position, request.sampling) for position in positions]
    if request.constraint and answer.finish_reason == "stop" and not answer.tool_calls:
        answer = _out_of_reasoning(answer)
        if not answer.text.lstrip().startswith(("{", "[")) and _wants_object(request.constraint):
            warn(
                "does not hold this model to a schema or to choices. Answers are still "
                "validated, so say in the prompt what form they must have"
            )
        answer.text = _unwrapped(answer.text, request.constraint)
    return answer


def _check_length(message: AssistantMessage, calls: list[ServedCall]) -> None:
    """Examining an answer takes many times its size in memory."""
    texts = [message.text, message.thought, *(call["name"] + call["arguments"] for call in calls)]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise failures.TooLarge(f"sent an answer of more than {MAX_CHARACTERS:,} characters")


def _with_text(answer: Answer, message: AssistantMessage, request: Request) -> Answer:
    if message.thought:
        return replace(answer, text=message.text.lstrip(), reasoning=message.thought)
    return split_reasoning(replace(answer, text=message.text), request)


def _out_of_reasoning(answer: Answer) -> Answer:
    """A server that holds the reasoning itself to the schema leaves the answer there."""
    if answer.text.strip() or not answer.reasoning:
        return answer
    try:
        json.loads(_unfenced(answer.reasoning))
    except (ValueError, RecursionError):
        return answer
    return replace(answer, text=answer.reasoning, reasoning=None, answered=True)


def _calls(message: AssistantMessage, number: int) -> list[ServedCall] | None:
    calls: list[ServedCall] = []
    for index, returned in enumerate(message.tool_calls or []):
        given = returned.function.arguments or {}  # a call with none may come with "" or null
        call = ServedCall(
            id=returned.id or call_id(number, index),
            name=returned.function.name or "",
            arguments=given if isinstance(given, str) else to_json(given),
        )
        if returned.extra_content:
            call["extra_content"] = dict(returned.extra_content)
        if message.reasoning_details and not calls:
            call["reasoning_details"] = message.reasoning_details
        calls.append(call)
    return calls or None


def _scored(score: Score, answer: Answer, positions: list[Position]) -> Answer:
    if not answer.answered and not score.thinking:
        advice = "For probabilities, set thinking: true and a max_tokens that leaves room for it."
        raise failures.stop(score.model, f"lets {score.model.name} reason unasked", advice)
    if answer.text and not any(position.top_logprobs for position in positions):
        raise failures.NoLogprobs("returns no top_logprobs that can be used")
    likelihoods = probabilities.of_choices(score, positions, answer)
    finish_reason = "stop" if answer.answered else answer.finish_reason
    return replace(answer, text="", finish_reason=finish_reason, likelihoods=likelihoods)


def _logprob(position: Position, sampling: Sampling) -> TokenLogprob:
    def entry(token: Alternative) -> TokenLogprob:
        return {"token": token.text, "logprob": token.score}

    alternatives = [entry(token) for token in position.likeliest(sampling.logprobs or 0)]
    return {**entry(position.taken(sampling.is_random)), "top_logprobs": alternatives}


def _wants_object(constraint: Constraint) -> bool:
    return constraint.kind == "choices" or json.loads(constraint.source).get("type") == "object"


def _unwrapped(text: str, constraint: Constraint) -> str:
    """The JSON or the choice alone, from a server that enforced the constraint or ignored it."""
    text = _unfenced(text)
    if constraint.kind != "choices":
        return text
    choices: list[str] = json.loads(constraint.source)
    with suppress(ValueError, RecursionError):
        given = text if text in choices else json.loads(text, parse_int=str, parse_float=str)
        given = given.get(CHOICE_FIELD) if isinstance(given, dict) else given
        text = given if isinstance(given, str) else text
    alike = [each for each in choices if each.lower() == text.removesuffix(".").lower()]
    return alike[0] if len(alike) == 1 and text not in choices else text


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()
