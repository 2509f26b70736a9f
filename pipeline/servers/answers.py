"""From a chat completion to the answer that a step expects of any model."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace

from pipeline.feedback.notices import Tell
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
    TokenCounts,
)

NEEDS_LOGPROBS = "probabilities needs top_logprobs; take that key out, or use another model."

_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)(.*)", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


def answer_of(request: Request, completion: ChatCompletion, warn: Tell) -> Answer:
    """Raises `RunError` if the server lacks something that every such request needs."""
    choice, usage = completion.choices[0], completion.usage or TokenCounts()
    answer = Answer(
        request.key,
        prompt_tokens=usage.prompt_tokens or 0,
        completion_tokens=usage.completion_tokens or 0,
    )
    if choice.message.refusal or choice.finish_reason == "content_filter":
        cause = abridged(choice.message.refusal or "the server's content filter", 200)
        return replace(answer, finish_reason="error", error=f"the model refused: {cause}")
    answer.reasoning, answer.text = _reasoning_and_text(choice.message)
    answer.tool_calls = _calls(choice.message, len(request.messages))
    if choice.finish_reason == "length":
        # With nothing to show, its tokens went on reasoning, though the server may hide that.
        answer.finish_reason, answer.answered = "length", bool(answer.text or answer.tool_calls)
    positions = (choice.logprobs.content if choice.logprobs else None) or []
    if isinstance(request, Score):
        return _scored(request, answer, positions)
    if request.sampling.logprobs is not None:
        if answer.text and not positions:
            raise failures.stop(request.model, "returns no logprobs", "Unset sampling.logprobs.")
        answer.logprobs = [_logprob(position, request.sampling) for position in positions]
    if request.constraint and answer.finish_reason == "stop" and not answer.tool_calls:
        if not answer.text.lstrip().startswith(("{", "[")) and _wants_object(request.constraint):
            warn(
                "does not hold this model to a schema or to choices. Answers are still "
                "validated, so say in the prompt what form they must have"
            )
        answer.text = _unwrapped(answer.text, request.constraint)
    return answer


def _reasoning_and_text(message: AssistantMessage) -> tuple[str | None, str]:
    if reasoning := message.reasoning or message.reasoning_content:
        return reasoning.strip(), message.text.lstrip()
    if found := _THOUGHT.fullmatch(message.text):  # from a server that does not split it off
        return found[1].strip(), found[2].lstrip()
    return None, message.text


def _calls(message: AssistantMessage, number: int) -> list[ServedCall] | None:
    calls: list[ServedCall] = []
    for index, call in enumerate(message.tool_calls or []):
        given = call.function.arguments or {}  # a call with none may come with "" or null
        arguments = given if isinstance(given, str) else to_json(given)
        name = call.function.name or ""
        calls.append(
            {"id": call.id or call_id(number, index), "name": name, "arguments": arguments}
        )
    return calls or None


def _scored(score: Score, answer: Answer, positions: list[Position]) -> Answer:
    if not answer.answered and not score.thinking:
        advice = "For probabilities, set thinking: true and a max_tokens that leaves room for it."
        raise failures.stop(score.model, f"lets {score.model.name} reason unasked", advice)
    if answer.text and not any(position.top_logprobs for position in positions):
        raise failures.stop(score.model, "returns no top_logprobs", NEEDS_LOGPROBS)
    likelihoods = probabilities.of_choices(score, positions, answer)
    finish_reason = "stop" if answer.answered else answer.finish_reason
    return replace(answer, text="", finish_reason=finish_reason, likelihoods=likelihoods)


def _logprob(position: Position, sampling: Sampling) -> TokenLogprob:
    def entry(token: Alternative) -> TokenLogprob:
        return {"token": token.text, "logprob": token.score}

    likeliest = sorted(position.top_logprobs or [], key=lambda token: -token.score)
    alternatives = [entry(token) for token in likeliest[: sampling.logprobs]]
    return {**entry(position.taken(sampling.is_random)), "top_logprobs": alternatives}


def _wants_object(constraint: Constraint) -> bool:
    return constraint.kind == "choices" or json.loads(constraint.source).get("type") == "object"


def _unwrapped(text: str, constraint: Constraint) -> str:
    """The JSON or the choice alone, from a server that enforced the constraint or ignored it."""
    text = found[1].strip() if (found := _FENCED.fullmatch(text.strip())) else text.strip()
    if constraint.kind != "choices":
        return text
    choices: list[str] = json.loads(constraint.source)
    with suppress(ValueError, RecursionError):
        given = text if text in choices else json.loads(text, parse_int=str, parse_float=str)
        given = given.get(CHOICE_FIELD) if isinstance(given, dict) else given
        text = given if isinstance(given, str) else text
    alike = [each for each in choices if each.lower() == text.removesuffix(".").lower()]
    return alike[0] if len(alike) == 1 and text not in choices else text
