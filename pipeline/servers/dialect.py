"""Where servers disagree on how to ask for the same thing. Each one's refusals show its way."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.records.values import Columns, to_json
from pipeline.servers.failures import Refusal

_FEWEST_ALTERNATIVES = 5


def _limit_completion_tokens(body: Columns) -> Columns | None:
    """OpenAI's reasoning models refuse `max_tokens`, which is the only name that Ollama reads."""
    if "max_tokens" not in body:
        return None
    return _without(body, "max_tokens") | {"max_completion_tokens": body["max_tokens"]}


def _fewer_alternatives(body: Columns) -> Columns | None:
    """mlx_lm.server gives 11 at most, and some services 5."""
    asked = body.get("top_logprobs")
    if not isinstance(asked, int) or asked <= _FEWEST_ALTERNATIVES:
        return None
    return body | {"top_logprobs": max(asked // 2, _FEWEST_ALTERNATIVES)}


def _leave_reasoning_unsaid(body: Columns) -> Columns | None:
    """A model that cannot reason may refuse to be told not to."""
    return _without(body, "reasoning_effort") if body.get("reasoning_effort") == "none" else None


def _leave_seed_out(body: Columns) -> Columns | None:
    return _without(body, "seed") if "seed" in body else None


def _require_the_only_tool(body: Columns) -> Columns | None:
    """LM Studio takes no tool's name as `tool_choice`."""
    match body:
        case {"tool_choice": {"function": {"name": name}}, "tools": list(tools)}:
            named = [tool for tool in tools if tool["function"].get("name") == name]
            return body | {"tools": named, "tool_choice": "required"}
    return None


def _relax_schema(body: Columns) -> Columns | None:
    """OpenAI's strict mode takes only some schemas. Every answer is validated here anyway."""
    match body:
        case {"response_format": {"json_schema": dict(named)}} if named["strict"]:
            relaxed: Columns = {"type": "json_schema", "json_schema": named | {"strict": False}}
            return body | {"response_format": relaxed}
    return None


def _without(body: Columns, field: str) -> Columns:
    return {name: value for name, value in body.items() if name != field}


Rewording = Callable[[Columns], Columns | None]  # gives None where it does not apply

_BY_REFUSAL: dict[str, Rewording] = {
    "max_completion_tokens": _limit_completion_tokens,
    "logprobs": _fewer_alternatives,
    "reasoning|think": _leave_reasoning_unsaid,
    r"\bseed\b": _leave_seed_out,
    "tool_choice": _require_the_only_tool,
    "schema|strict": _relax_schema,
}


class Dialect:
    """Remembers what one server has accepted, so that only the first requests are refused."""

    def __init__(self) -> None:
        self._accepted: dict[int, list[Rewording]] = {}

    def send(self, body: Columns, post: Callable[[Columns], bytes]) -> bytes:
        """Raises `Refusal` if no rewording helps."""
        # That one schema is refused in strict mode says nothing of another.
        shape = hash(to_json([sorted(body), body.get("top_logprobs"), body.get("response_format")]))
        used = list(self._accepted.get(shape, []))
        for reword in used:
            body = reword(body) or body
        while True:
            try:
                reply = post(body)
            except Refusal as refusal:
                for pattern, reword in _BY_REFUSAL.items():
                    if refusal.mentions(pattern) and (other := reword(body)):
                        body, used = other, [*used, reword]
                        break
                else:
                    raise
            else:
                if used:
                    self._accepted[shape] = used
                return reply
