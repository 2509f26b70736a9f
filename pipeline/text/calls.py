"""How a model writes tool calls, and how they are read back out of its answer."""

import json
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple, cast

from mlx_lm import tool_parsers

from pipeline.records import Message, Model, Request
from pipeline.records.messages import FunctionCall, ToolCall, function_of
from pipeline.records.requests import ServedCall
from pipeline.records.values import Columns, Value

Parser = Callable[[str, list[Columns]], Value]

_SAMPLE: FunctionCall = {"name": "tide", "arguments": {"port": "Leith"}}
_SAMPLE_SCHEMA: Columns = {"type": "object", "properties": {"port": {"type": "string"}}}
SAMPLE_TOOL: Columns = {
    "type": "function",
    "function": {"name": "tide", "description": "High water", "parameters": _SAMPLE_SCHEMA},
}
_QUESTION, _RESULT = "7310000137", "7310001137"
# What trips one of mlx-lm's parsers. Of each match, only the group is kept.
_MISREAD = {
    "mistral": re.compile(r"^([\w.-]+)\[CALL_ID\]\w*"),  # it would take the id for the name
    "gemma4": re.compile(r'(<\|"\|>.*?<\|"\|>)|\s+', re.DOTALL),  # a space outside a string
}


class ParsedAnswer(NamedTuple):
    content: str  # the text around the calls
    calls: list[ServedCall]


class CallFormat(ABC):
    name: str
    start: str  # how a call begins
    sample = ""  # a call to `SAMPLE_TOOL`, as the model's template writes it

    @abstractmethod
    def split(self, text: str, tools: list[Columns]) -> ParsedAnswer:
        """Raises ValueError for a call that does not parse."""

    @abstractmethod
    def first_call(self, text: str) -> str:
        """The part of an assistant's turn, as a template writes it, that would be a call."""


@dataclass
class Tagged(CallFormat):
    """Calls between two markers, which one of mlx-lm's parsers reads."""

    name: str
    start: str
    end: str  # empty if a call runs on to the next, or to the answer's end
    parse: Parser

    @classmethod
    def of_mlx_lm(cls, name: str) -> "Tagged":
        module = import_module(f"{tool_parsers.__name__}.{name}")
        return cls(name, module.tool_call_start, module.tool_call_end, module.parse_tool_call)

    def split(self, text: str, tools: list[Columns]) -> ParsedAnswer:
        content, *pieces = text.split(self.start)
        calls: list[ServedCall] = []
        for piece in pieces:
            if self.end and self.end in piece:
                piece, _, after = piece.rpartition(self.end)
                content += after
            if misread := _MISREAD.get(self.name):
                piece = misread.sub(r"\1", piece)
            try:
                parsed = self.parse(piece, list(map(_with_plain_types, tools)))
            except Exception as error:  # each parser raises its own kinds
                raise ValueError(f"{error!s:.200}") from None
            calls += map(_call, parsed if isinstance(parsed, list) else [parsed])
        return ParsedAnswer(content.strip(), calls)

    def first_call(self, text: str) -> str:
        inside = text.partition(self.start)[2]
        return self.start + (inside.partition(self.end)[0] + self.end if self.end else inside)


class Llama(CallFormat):
    """Bare JSON objects, for which mlx-lm has no parser."""

    name, start = "llama", '{"name":'
    _TAG = "<|python_tag|>"
    _START = re.compile(
        r'\{\s*("type":\s*"function",\s*("function":\s*\{\s*)?)?'
        r'"name":\s*"[^"]*",\s*"(parameters|arguments)"'
    )

    def split(self, text: str, tools: list[Columns]) -> ParsedAnswer:
        rest, content, calls = text.replace(self._TAG, "", 1), "", []
        while found := self._START.search(rest):
            value, end = json.JSONDecoder().raw_decode(rest, found.start())
            calls.append(_call(function_of(value)))
            content, rest = content + rest[: found.start()], rest[end:].removeprefix(";")
        if not calls and text.lstrip().startswith((self._TAG, self.start)):
            raise ValueError("expected a name and parameters")
        return ParsedAnswer((content + rest).strip(), calls)

    def first_call(self, text: str) -> str:
        return text.partition("<|end_header_id|>")[2].strip().rpartition("}")[0] + "}"


class Harmony(CallFormat):
    """gpt-oss's messages, of which a call is one that has a recipient. It reads reasoning too."""

    name, start = "harmony", " to="

    def split(self, text: str, tools: list[Columns]) -> ParsedAnswer:
        contents, calls = [], []
        for message in text.split("<|end|>"):
            header, _, body = message.partition("<|message|>")
            if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
                calls.append(_call({"name": recipient[1], "arguments": json.loads(body)}))
            elif "analysis" not in header:
                contents.append(body)
        return ParsedAnswer("\n".join(contents).strip(), calls)

    def first_call(self, text: str) -> str:
        return text[text.find(self.start) :]


def find_format(prompt: str, guess: Parser | None, stops: list[str]) -> CallFormat | None:
    """The first format that reads back the call in the prompt of a `sample_request`.

    mlx-lm's `guess` comes from words in the template. It is tried first, and is the last resort.
    """
    written = prompt.rpartition(_QUESTION)[2].partition(_RESULT)[0]
    before, name, after = written.partition(str(_SAMPLE["name"]))
    written = before + name + min((after.partition(stop)[0] for stop in stops), key=len, default="")
    guessed = [Tagged.of_mlx_lm(guess.__module__.rpartition(".")[2])] if guess else []
    for each in *guessed, *_formats():
        with suppress(ValueError):
            sample = each.first_call(written)
            if each.split(sample, [SAMPLE_TOOL]).calls == [_call(_SAMPLE)]:
                each.sample = sample
                return each
    # Some templates describe the format, and leave it to the caller to write past calls.
    described = [Tagged.of_mlx_lm("json_tools")] * ("<tool_call>" in prompt)
    return next(iter(guessed + described), None)


def sample_request(model: Model) -> Request:
    call = ToolCall(id="731002137", type="function", function=_SAMPLE)
    messages: list[Message] = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": _SAMPLE["name"], "content": _RESULT},
    ]
    return Request("", model, messages, tools=[SAMPLE_TOOL], date="2000-01-01")


def _formats() -> Iterator[CallFormat]:
    """Plain JSON comes first, since other parsers read it as well as their own syntax."""
    names = (module.name for module in pkgutil.iter_modules(tool_parsers.__path__))
    yield from map(Tagged.of_mlx_lm, dict.fromkeys(["json_tools", *names]))
    yield Harmony()
    yield Llama()


def _call(parsed: Value | FunctionCall) -> ServedCall:
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        raise ValueError("it has no name")
    arguments = parsed.get("arguments", parsed.get("parameters", {}))
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    except TypeError as error:  # a Python literal, such as a set
        raise ValueError(str(error)) from None
    return ServedCall(id="", name=parsed["name"], arguments=text)


def _with_plain_types(tool: Columns) -> Columns:
    """In XML every value is text, and a parser converts it only if its schema has one `type`."""

    def plain(schema: Value) -> Value:
        if not isinstance(schema, dict):
            return {}
        options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        named = [each.get("type") for each in options if isinstance(each, dict)]
        kinds = [k for each in named for k in (each if isinstance(each, list) else [each])]
        kinds = [kind for kind in kinds if kind not in (None, "null")]
        return schema | {"type": kinds[0]} if len(kinds) == 1 else schema

    function = function_of(tool)
    schema = cast(dict[str, Columns], function.get("parameters") or {})
    properties = schema.get("properties") or {}
    parameters = {"properties": {name: plain(each) for name, each in properties.items()}}
    return {
        "type": "function",
        "function": {"name": function.get("name"), "parameters": parameters},
    }
