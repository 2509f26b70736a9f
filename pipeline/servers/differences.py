"""The table of all the ways in which servers differ from OpenAI's protocol and from each other.

A job does not say which kind of server it has, and a proxy may hide that. So every row applies to
every server, and its first column only records where the difference is known from.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeVar

from pipeline.records import Request
from pipeline.records.requests import TimedModel
from pipeline.records.values import Columns, Value
from pipeline.servers import failures, rewordings

T = TypeVar("T")

# How a reply ended. An "interrupted" one is asked for again, and a "filtered" one fails its row.
Outcome = Literal["stop", "length", "repetition", "filtered", "interrupted"]

_ANY_STATUS = range(600)
_REFUSED = frozenset(range(400, 500)) - {401, 402, 405, 408, 409, 425, 429}


@dataclass(frozen=True)
class Quirk:
    """A row of the table."""

    servers: str


@dataclass(frozen=True)
class Extra(Quirk):
    """A field that some servers need, to do what the job says. One that refuses it does not."""

    field: str
    value: Callable[[Request], Value]  # gives None where the request needs no such field


@dataclass(frozen=True)
class ReasoningField(Quirk):
    """A message's reasoning is read from this field, and goes back in it unless that is refused."""

    field: str


@dataclass(frozen=True)
class Substitute(Quirk):
    """A request whose refusal matches the pattern is sent again in other words."""

    pattern: str
    reword: rewordings.Rewording
    adds_field: bool = False  # so that an optional field which the refusal names is kept
    is_remembered: bool = True  # for later requests of the same form
    notice: str = ""  # completes "the server ..."


@dataclass(frozen=True)
class Meaning(Quirk):
    """An error that matches the pattern means this, whatever its status would say."""

    pattern: str
    failure: type[failures.Failure]
    statuses: Container[int] = _REFUSED
    words: str = ""  # in place of a message that quotes the model, and so might match any pattern


@dataclass(frozen=True)
class Ending(Quirk):
    """A `finish_reason` that matches means this. Any other is taken for an interruption."""

    pattern: str
    outcome: Outcome


@dataclass(frozen=True)
class Router(Quirk):
    """Replies under a name that matches are meant to come from different models."""

    pattern: str


@dataclass(frozen=True)
class DropsTurns(Quirk):
    """A server with this `system_fingerprint` leaves out the oldest turns that do not fit."""

    fingerprint: str


@dataclass(frozen=True)
class IgnoresSampling(Quirk):
    """A server with this `system_fingerprint` reads none of these options, and does not say so."""

    fingerprint: str
    options: tuple[str, ...]
    place: str  # where it has its own settings


def _off(option: str, value: float) -> Callable[[Request], Value]:
    """States that a sampling option is off, where it is."""
    return lambda request: value if getattr(request.sampling, option) == value else None


def _off_if_sampled(option: str, value: float) -> Callable[[Request], Value]:
    """A filter leaves the likeliest token alone, so a greedy request need not turn it off."""
    return lambda request: _off(option, value)(request) if request.sampling.is_random else None


def _repetition_penalty(request: Request) -> Value:
    return request.sampling.repetition_penalty


def _template_arguments(request: Request) -> Columns | None:
    """These servers may give a chat template nothing but what is in this field."""
    arguments = {"enable_thinking": request.thinking, "reasoning_effort": request.reasoning_effort}
    return {name: value for name, value in arguments.items() if value is not None} or None


def _no_transforms(request: Request) -> Value:
    """OpenRouter would take the middle out of a prompt that a small context cannot hold."""
    return [] if request.model.host.endswith("openrouter.ai") else None


def _cache_salt(request: Request) -> Value:
    return request.model.cache_salt if isinstance(request.model, TimedModel) else None


# Of the rows of one kind, the first that applies is used.
TABLE: tuple[Quirk, ...] = (
    Extra("llama-server, vLLM, LM Studio", "top_p", _off_if_sampled("top_p", 1)),
    Extra("llama-server, vLLM, LM Studio", "top_k", _off_if_sampled("top_k", 0)),
    Extra("llama-server, vLLM", "min_p", _off_if_sampled("min_p", 0)),
    Extra("llama-server, LM Studio", "repeat_penalty", _repetition_penalty),
    Extra("vLLM", "repetition_penalty", _off("repetition_penalty", 1)),
    Extra("Ollama", "presence_penalty", _off("presence_penalty", 0)),
    Extra("llama-server, vLLM, mlx_lm.server", "chat_template_kwargs", _template_arguments),
    Extra("OpenRouter", "transforms", _no_transforms),
    Extra("vLLM", "cache_salt", _cache_salt),
    #
    ReasoningField("Ollama, vLLM, LM Studio, mlx_lm.server, OpenRouter", "reasoning"),
    ReasoningField("llama-server, LM Studio, DeepSeek", "reasoning_content"),
    #
    Substitute(
        "DeepSeek",
        r"reasoning_content.*(passed back|missing|required)|(missing|needs).*reasoning_content",
        rewordings.add_empty_reasoning,
        adds_field=True,
    ),
    Substitute("Gemini", "thought.?signature", rewordings.mark_calls_unsigned),
    Substitute("Mistral", "top_p must be 1", rewordings.state_top_p),
    # `max_tokens` is sent first, since it is the only name that Ollama reads.
    Substitute("OpenAI", "max_completion_tokens", rewordings.rename_limit),
    Substitute(
        "vLLM, OpenAI",
        r"max_\w*tokens|(completion|output) tokens|context[ _](length|window)",
        rewordings.leave_limit_to_server,
        is_remembered=False,  # a shorter prompt would have room for too much
    ),
    Substitute(
        "OpenAI",
        "temperature",
        rewordings.leave_temperature_to_server,
        notice="takes no temperature for this model, so its answers are sampled at its own",
    ),
    Substitute("mlx_lm.server", "logprobs", rewordings.fewer_alternatives),
    Substitute("OpenAI, Gemini", "reasoning|think", rewordings.leave_reasoning_unsaid),
    Substitute("Mistral", r"\bseed\b", rewordings.leave_seed_out),
    Substitute("LM Studio, llama-server", "tool_choice", rewordings.require_the_only_tool),
    Substitute("llama-server", "could not parse", rewordings.spell_out_patterns),
    Substitute("OpenAI", "schema|strict", rewordings.relax_schema),
    Substitute(
        "DeepSeek",
        "schema|response.format",
        rewordings.show_schema_in_prompt,
        notice="takes no such schema, so the system message shows it. Answers are still validated",
    ),
    Substitute("LM Studio", "json.(object|mode)|response.format", rewordings.leave_json_mode_out),
    #
    # It does not enforce a schema that it cannot compile, and finds that out only at the end.
    Meaning(
        "llama-server",
        "^failed to parse input at pos",
        failures.Rejection,
        {500},
        words="it could not parse what its model wrote as a call or by the schema",
    ),
    Meaning("llama-server", "image input is not supported", failures.Refusal, {500}),
    Meaning("OpenAI", "insufficient_quota|credit balance", failures.NoCredit, _ANY_STATUS),
    Meaning("OpenAI", "request too large", failures.Refusal, {429}),  # for a minute's allowance
    Meaning("llama-server", "context size has been exceeded", failures.Crowded, {400, 500}),
    Meaning("All", "context[ _](length|size|window)|too (long|many tokens)", failures.Rejection),
    Meaning("OpenAI", "content[ _](filter|policy|management)", failures.Rejection),
    Meaning("OpenRouter", "flagged|requires moderation", failures.Rejection),
    Meaning("OpenAI", "(invalid|incorrect|missing)[ _]api[ _]key", failures.BadKey),
    Meaning("Gemini", "api[ _]key[ _](is )?(invalid|not valid|expired)", failures.BadKey),
    Meaning("OpenAI, Mistral", "model_not_found|(unknown|invalid) model", failures.UnknownModel),
    Meaning("OpenRouter", "not a valid model|no such model", failures.UnknownModel),
    Meaning("Ollama, vLLM", r"\bmodel\b.{0,200}(not found|not exist)", failures.UnknownModel),
    #
    Ending("All", "stop|tool_calls|function_call", "stop"),
    Ending("Proxies", "eos|eos_token|end_turn|stop_sequence|tool_use", "stop"),
    Ending("All", "length|max_tokens", "length"),
    Ending("Mistral", "model_length", "length"),
    Ending("vLLM", "repetition", "repetition"),
    Ending("OpenAI, Gemini", "content_filter.*", "filtered"),  # Gemini adds its cause
    Ending("DeepSeek", "insufficient_system_resource|aborted", "interrupted"),
    Ending("vLLM, OpenRouter, Mistral", "abort|error", "interrupted"),
    #
    Router("OpenRouter, proxies", r"^openrouter/|^@preset/|(^|[/:])auto$|router$"),
    DropsTurns("Ollama", "fp_ollama"),
    IgnoresSampling(
        "Ollama", "fp_ollama", ("top_k", "min_p", "repetition_penalty"), "the model's Modelfile"
    ),
)


@cache  # each request and reply looks up several kinds
def rows(kind: type[T]) -> tuple[T, ...]:
    return tuple(row for row in TABLE if isinstance(row, kind))
