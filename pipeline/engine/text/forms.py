"""The forms in which chat templates want messages, tools and tool calls."""

from dataclasses import dataclass, replace
from itertools import product

from pipeline.records import Message, Request
from pipeline.records.values import to_json


@dataclass(frozen=True)
class Form:
    parts: bool = False  # content as a list, as for models that also see images
    complete: bool = False  # with every `type`, `id` and `name` that OpenAI's form has
    null_content: bool = False  # beside a call, in place of an empty text
    text_arguments: bool = False

    def apply(self, request: Request) -> Request:
        if self == AS_GIVEN:
            return request
        messages, tools = request.messages, request.tools
        if self.complete:
            messages = _with_ids(messages)
            tools = tools and [{"type": "function", "function": function_of(t)} for t in tools]
        return replace(request, messages=list(map(self._message, messages)), tools=tools)

    def _message(self, message: Message) -> Message:
        if self.parts and message["content"]:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if not (calls := message.get("tool_calls")):
            return message
        if self.text_arguments:
            calls = [with_function(call, arguments=_arguments_text(call)) for call in calls]
        content = message["content"] or (None if self.null_content else "")
        return message | {"content": content, "tool_calls": calls}


FORMS = [Form(*choices) for choices in product([False, True], repeat=4)]
AS_GIVEN = FORMS[0]


def function_of(each: Message) -> Message:
    """Of a tool or a call, which datasets give with or without a `function` around it."""
    return each["function"] if isinstance(each.get("function"), dict) else each


def with_function(each: Message, **changes: object) -> Message:
    function = function_of(each)
    return each | changes if function is each else each | {"function": function | changes}


def _arguments_text(call: Message) -> str:
    arguments = function_of(call).get("arguments", {})
    return arguments if isinstance(arguments, str) else to_json(arguments)


def _with_ids(messages: list[Message]) -> list[Message]:
    """Of nine letters and digits, as Mistral demands. A result with none answers the next call."""
    completed, count = [], 0
    unanswered: list[tuple[object, Message]] = []
    for message in messages:
        if given := message.get("tool_calls"):
            calls = [
                {"id": f"call{number:05}", "type": "function", "function": function_of(call)}
                for number, call in enumerate(given, count)
            ]
            unanswered = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            message, count = message | {"tool_calls": calls}, count + len(calls)
        elif message["role"] == "tool" and unanswered:
            ids, wanted = [old for old, _ in unanswered], message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            message = {"name": call["function"].get("name"), **message, "tool_call_id": call["id"]}
        completed.append(message)
    return completed
