"""The request that a row spells out, in any of the shapes that datasets use."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.records import Message
from pipeline.records.values import Value, find_column, plain

# In order of precedence.
REQUEST_COLUMNS = ("messages", "prompt", "turns", "conversations", "instruction")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "stop", "n", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    turns: list[str] = field(default_factory=list)  # the user's, to play after `messages`
    tools: list[dict[str, Value]] | None = None
    sampling: dict[str, Value] = field(default_factory=dict)  # under the job file's names
    schema: dict[str, Value] | None = None


def conversation(columns: Mapping[str, Value]) -> Conversation:
    """Raises ValueError, with a message about the row, if it holds no usable request."""
    if isinstance(body := _cell(columns, "body"), dict) and find_column(columns, "custom_id"):
        return _batch_request(body, _cell(columns, "url"))
    for name in REQUEST_COLUMNS:
        if (value := _cell(columns, name)) is not None:
            break
    else:
        raise ValueError(_no_request(columns))

    turns: list[str] = []
    if name == "turns":
        messages, turns = [], _turns(value)
    elif name == "instruction":
        messages = [_user(_alpaca(value, columns))]
    elif name == "prompt" and not isinstance(value, list):
        messages = [_user(_text(value, "`prompt`"))]
    else:
        messages = as_messages(value)
        # ShareGPT records a finished exchange: its last answer is to be replaced, not continued.
        while name == "conversations" and messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise ValueError("`conversations` has no message from the user")
    system = _cell(columns, "system")
    if isinstance(system, str) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, turns, _tools(_cell(columns, "tools")))


def as_messages(value: object) -> list[Message]:
    """OpenAI or ShareGPT messages, as chat templates take them. Raises ValueError."""
    value = _parsed(value)
    if not isinstance(value, list) or not value:
        raise ValueError('`messages` must be a list such as [{"role": "user", "content": "..."}]')
    return [_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def _cell(columns: Mapping[str, Value], name: str) -> Value:
    """A column's value. Tables mark an absent one with null or an empty cell."""
    value = columns[key] if (key := find_column(columns, name)) else None
    return None if isinstance(value, str) and not value.strip() else value


def _parsed(value: object) -> object:
    """A CSV cell holds a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _text(value: object, what: str) -> str:
    if isinstance(value, bytes):  # older parquet writers do not mark strings
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{what} must be text, not binary data") from None
    if not isinstance(value, str):
        raise ValueError(f"{what} must be text, not {json.dumps(plain(value))[:40]}")
    return value


def _message(value: object, what: str) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object with `role` and `content`")
    # Parquet gives every message the fields of all the others, as nulls.
    rest = {str(key).strip().lower(): item for key, item in value.items() if item is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise ValueError(f"{what} has the role {role!r}; use system, user, assistant or tool")
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if calls := rest.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise ValueError(f"`tool_calls` of {what} must be a list")
        rest["tool_calls"] = [_tool_call(call) for call in calls]
    elif content is None:
        raise ValueError(f"{what} has no `content`")
    parts = content if isinstance(content, list) else ["" if content is None else content]
    text = "".join(_part(part, what) for part in parts)
    return {"role": _ROLES[role.strip().lower()], "content": text, **plain(rest)}


def _part(part: object, what: str) -> str:
    if isinstance(part, dict):
        if part.get("type", "text") not in ("text", "input_text", "output_text"):
            raise ValueError(f"{what} has a part of type {part['type']!r}; only text is supported")
        part = part.get("text")
    return _text(part, f"the content of {what}")


def _tool_call(call: object) -> object:
    """OpenAI sends arguments as JSON text, and chat templates expect an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    return {**call, "function": {**function, "arguments": _parsed(function.get("arguments", {}))}}


def _tools(value: object) -> list[dict[str, Value]] | None:
    tools = _parsed(value) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` must be a list of objects")
    return plain(tools) or None


def _turns(value: object) -> list[str]:
    value = _parsed(value)
    if not isinstance(value, list) or not value:
        raise ValueError("`turns` must be a list of the user's messages")
    return [_part(turn, f"turn {number}") for number, turn in enumerate(value, 1)]


def _alpaca(instruction: object, columns: Mapping[str, Value]) -> str:
    instances = _cell(columns, "instances")  # Self-Instruct keeps the input one level down
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        columns = {**instances[0], **columns}
    text, context = _text(instruction, "`instruction`"), _cell(columns, "input")
    return text if context is None else f"{text}\n\n{_text(context, '`input`')}"


def _batch_request(body: dict[str, Value], url: object) -> Conversation:
    if url is not None and not str(url).rstrip("/").endswith("/chat/completions"):
        raise ValueError(f"only /v1/chat/completions requests are supported, not {url}")
    sampling = {key: body[key] for key in _SAMPLING_KEYS if body.get(key) is not None}
    if body.get("max_completion_tokens") is not None:
        sampling["max_tokens"] = body["max_completion_tokens"]
    if sampling.get("top_p") == 0:  # the likeliest token alone
        sampling |= {"top_p": 1, "top_k": 1}
    if body.get("logprobs"):
        sampling["logprobs"] = body.get("top_logprobs") or 0
    tools = None if body.get("tool_choice") == "none" else _tools(body.get("tools"))
    schema = _response_schema(body.get("response_format"))
    return Conversation(as_messages(body.get("messages")), [], tools, sampling, schema)


def _response_schema(response_format: Value) -> dict[str, Value] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(named)} if "schema" not in named:
            return {"type": "object"}
    raise ValueError("`response_format` must be text, json_object, or json_schema with a `schema`")


def _no_request(columns: Mapping[str, Value]) -> str:
    for name in REQUEST_COLUMNS:
        if find_column(columns, name):
            return f"`{name}` is empty"
    if not columns:
        return "the row has no columns, so the job needs a `prompt`"
    first = next((name for name, value in columns.items() if isinstance(value, str)), "text")
    example = first if first.isidentifier() else f"row[{json.dumps(first, ensure_ascii=False)}]"
    return (
        f"no `prompt`, `messages` or `turns` column (the row has {', '.join(list(columns)[:12])}); "
        f"give the job a template, such as prompt: '{{{{ {example} }}}}'"
    )
