"""From a step's templates, or a row's own columns, to the messages of a request."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from pipeline import inputs
from pipeline.job import steps as written
from pipeline.job.output import Messages
from pipeline.records import Message
from pipeline.records.values import Columns, find_column
from pipeline.steps.base import Failed, Step, brief
from pipeline.steps.item import Item, View
from pipeline.templates import Expression, Template


@dataclass(slots=True)
class RenderedMessage:
    """A message, and the ranges of its content that the job's author wrote."""

    message: Message
    trusted: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True)
class Prompt:
    messages: list[RenderedMessage]  # grows as the conversation does
    turns: list[RenderedMessage] = field(default_factory=list)  # the user's, each to be answered
    tools: list[Columns] | None = None
    sampling: Columns = field(default_factory=dict)  # the row's own
    schema: Columns | None = None


def say(role: str, template: Template, scope: Item | View) -> RenderedMessage:
    content, trusted = template.render_spans(scope)
    return RenderedMessage({"role": role, "content": content}, trusted)


class MessageList:
    """A `messages` key: a list of templated messages, or an expression that gives a list."""

    def __init__(self, step: Step, spec: Messages) -> None:
        self._step = step
        if isinstance(spec, str):
            self._tree: Any = step.expression(spec, "messages")
        else:
            self._tree = self._compile(spec, ("messages",))

    def render(self, scope: Item | View) -> list[RenderedMessage]:
        if isinstance(self._tree, Expression):
            return [RenderedMessage(message) for message in _normal(self._tree.evaluate(scope))]
        said = [_render_message(tree, scope) for tree in self._tree]
        messages = _normal([each.message for each in said])
        return [
            RenderedMessage(message, each.trusted)
            for message, each in zip(messages, said, strict=True)
        ]

    def _compile(self, value: Any, keys: tuple[str | int, ...]) -> Any:
        if isinstance(value, dict):
            return {key: self._compile(part, (*keys, key)) for key, part in value.items()}
        if isinstance(value, list):
            return [self._compile(part, (*keys, number)) for number, part in enumerate(value)]
        return self._step.template(value, *keys) if isinstance(value, str) else value


class Prompter:
    """Builds the prompts of one generating step."""

    def __init__(self, step: Step, spec: written.GenerateSpec, raw: bool) -> None:
        self._raw = raw
        self._system = None if spec.system is None else step.template(spec.system, "system")
        self._prompt = None if spec.prompt is None else step.template(spec.prompt, "prompt")
        self._messages = None if spec.messages is None else MessageList(step, spec.messages)
        self._turns: Expression | list[Template] = []
        if isinstance(spec.turns, str):
            self._turns = step.expression(spec.turns, "turns")
        elif isinstance(spec.turns, list):
            self._turns = [step.template(t, "turns", n) for n, t in enumerate(spec.turns)]
        self.from_row = spec.prompt is None and spec.messages is None and spec.turns is None

    def build(self, item: Item, scope: View) -> Prompt:
        if self.from_row:
            prompt = self._of_row(item)
        elif self._prompt:
            prompt = Prompt([say("user", self._prompt, scope)])
        elif self._messages:
            prompt = Prompt(self._messages.render(scope))
        elif isinstance(self._turns, Expression):
            prompt = Prompt([], _user_turns(self._turns.evaluate(scope)))
        else:
            prompt = Prompt([], [say("user", turn, scope) for turn in self._turns])
        has_own = prompt.messages and prompt.messages[0].message["role"] == "system"
        if self._system and not has_own:
            prompt.messages.insert(0, say("system", self._system, scope))
        return prompt

    def _of_row(self, item: Item) -> Prompt:
        columns = item.shared | item.added
        own = conversation_of(item)
        opening = [RenderedMessage(message) for message in own.messages]
        text = columns.get(find_column(columns, "prompt") or "") if self._raw else None
        if isinstance(text, str) and text and opening and opening[-1].message["content"] == text:
            opening[-1] = replace(opening[-1], trusted=[(0, len(text))])
        turns = _user_turns(own.turns) if own.turns else []
        return Prompt(opening, turns, own.tools, own.sampling, own.schema)


def conversation_of(item: Item) -> inputs.Conversation:
    try:
        return inputs.conversation(item.shared | item.added)
    except ValueError as error:
        raise Failed(str(error)) from None


def _normal(messages: object) -> list[Message]:
    try:
        return inputs.as_messages(messages)
    except ValueError as error:
        raise Failed(str(error)) from None


def _user_turns(turns: object) -> list[RenderedMessage]:
    if not isinstance(turns, list) or not turns or not all(isinstance(t, str) for t in turns):
        raise Failed(f"turns must be a list of the user's messages, not {brief(turns)}")
    return [RenderedMessage({"role": "user", "content": turn}) for turn in turns]


def _render_message(tree: dict[str, Any], scope: Item | View) -> RenderedMessage:
    if not isinstance(tree.get("content"), Template):
        return RenderedMessage(_render(tree, scope))
    content, trusted = tree["content"].render_spans(scope)
    return RenderedMessage(_render(tree | {"content": None}, scope) | {"content": content}, trusted)


def _render(tree: Any, scope: Item | View) -> Any:
    if isinstance(tree, dict):
        return {key: _render(part, scope) for key, part in tree.items()}
    if isinstance(tree, list):
        return [_render(part, scope) for part in tree]
    return tree.render(scope) if isinstance(tree, Template) else tree
