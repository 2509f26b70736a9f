"""A conversation's messages, in OpenAI's shape, which chat templates take too."""

from __future__ import annotations

from typing import NotRequired, TypedDict, cast

from pipeline.records.values import Columns


class FunctionCall(TypedDict):
    name: str
    arguments: Columns  # an object, where OpenAI has JSON text


class ToolCall(TypedDict):
    """As a step makes one. A dataset's may lack any key, so `function_of` reads those."""

    id: str
    type: str
    function: FunctionCall


class Message(TypedDict):
    """One that comes from a row keeps whatever other keys it has."""

    role: str
    content: str
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]  # of the call that a `tool` message answers
    name: NotRequired[str]
    reasoning_content: NotRequired[str]


def as_objects(messages: list[Message]) -> list[Columns]:
    """The same list, typed as a column's value. A type checker takes no TypedDict for a dict."""
    return cast(list[Columns], messages)
