"""The step in which the model writes: one answer, or a conversation's turns and tool calls."""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count
from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import Answer, Constraint, Message, Request
from pipeline.records.values import Columns, Value
from pipeline.steps import calls, constraints
from pipeline.steps.base import Calling, Context, Failed
from pipeline.steps.constraints import Shape
from pipeline.steps.item import Exchange, Item, View
from pipeline.steps.model_step import ModelStep, Reply, read_answer
from pipeline.steps.prompts import Prompt, RenderedMessage, add_reply
from pipeline.steps.tools import Toolset, ToolSource


class Transcript(list[Message]):
    """The conversation so far, which a template can loop over or print."""

    def __str__(self) -> str:
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self)


@dataclass(slots=True)
class _Conversation:
    scope: View
    prompt: Prompt
    toolset: Toolset | None = None
    calls: list[Columns] = field(default_factory=list)  # as `NAME_calls` lists them
    tool_errors: int = 0


class Generate(ModelStep):
    user: Generate | None

    def __init__(
        self,
        context: Context,
        location: Location,
        name: str,
        spec: written.GenerateSpec,
        repeat: Value,
    ) -> None:
        super().__init__(context, location, name, spec, repeat)
        if isinstance(spec.turns, written.Simulation):
            self.user = Generate(
                context, (*location, "turns", "user"), name, spec.turns.user, [repeat]
            )
            if self.user.prompter.from_row:
                raise JobError(f"{self.user.where()}: a simulated user needs prompt or messages")
            self.user.prompter.takes_tools, self.user.label = False, self.label
        schema = self.shaper.fixed.schema if self.shaper.fixed else {}
        # A row that holds its own request may hold turns, or a schema.
        self._declare({} if spec.turns is not None else schema)
        self._tools = ToolSource(self, spec) if spec.uses_tools else None
        self._call_columns = [f"{name}_calls", f"{name}_messages"]
        if self._tools:
            self.columns |= {column: {} for column in self._call_columns}
            self.prompter.takes_tools = not spec.tools
        else:
            self.spare_columns += self._call_columns
            if spec.turns is not None:
                self.columns[f"{name}_messages"] = {}
            elif self.prompter.from_row:
                self.optional_columns.append(f"{name}_messages")

    @property
    def constraints(self) -> list[Constraint]:
        return super().constraints + ([self._tools.constraint] if self._tools else [])

    def apply(self, item: Item) -> Calling[None]:
        scope = self._scope(item)
        talk = _Conversation(scope, prompt := self.prompter.build(item, scope))
        if self._tools:
            talk.toolset = self._tools.of(scope, prompt)
            prompt.tools = talk.toolset.definitions if talk.toolset else None
        simulation = self.spec.turns if isinstance(self.spec.turns, written.Simulation) else None
        turns = simulation.count if simulation else len(prompt.turns)
        said, replies, questions = prompt.messages, [], []
        for turn in range(turns or 1):
            if self.user:
                questions.append((yield from self.user.speak(item, said, turn)))
                said.append(RenderedMessage({"role": "user", "content": questions[-1].text}))
            elif turns:
                said.append(prompt.turns[turn])
            replies.append((yield from self._reply(talk, turn, is_last=turn + 1 >= turns)))
            if replies[-1].calls:  # which nothing here can answer
                break
        if prompt.is_data_prefilled and not (replies[0].answer.text.strip() or talk.calls):
            self.prompter.warn_of_finished_answers()
        answers = {at: each.answer for at, each in enumerate(said) if each.answer}
        meta = self._record(item, replies, listed=bool(turns), answers=list(answers.values()))
        if questions:
            meta["user_finish_reason"] = self._finish_reason(item, questions)
        if replies[0].answer.logprobs is not None:
            logprobs = [cast(Value, reply.answer.logprobs) for reply in replies]
            meta["logprobs"] = logprobs if turns else logprobs[0]
        messages = [each.message for each in said]
        if turns:
            item.added[f"{self.name}_messages"] = messages
        if self._tools or talk.calls:
            for column, value in zip(self._call_columns, (talk.calls, messages), strict=True):
                if self._tools or self.may_replace or not item.has(column):
                    item.added[column] = value
        if self._tools:
            meta["tool_errors"] = talk.tool_errors
            if replies[-1].calls:
                meta["finish_reason"] = "tool_calls"
        reasonings = {at: answer.reasoning for at, answer in answers.items()}
        item.exchanges[self.name] = Exchange(messages, prompt.tools, reasonings)

    def speak(self, item: Item, said: list[RenderedMessage], turn: int) -> Calling[Answer]:
        """As a simulated user, write the next message."""
        history = Transcript(
            each.message
            for each in said
            if each.message["role"] in ("user", "assistant") and "tool_calls" not in each.message
        )
        scope = View(item, (item.identity, turn), {"history": history})
        prompt = self.prompter.build(item, scope)
        shape = self._shape(scope, prompt)
        return (yield from self._ask(item, prompt, shape, turn, continues=False)).answer

    def _reply(self, talk: _Conversation, turn: int, is_last: bool) -> Calling[Reply]:
        """Answer the user's latest message, and add to the conversation all that this takes."""
        item, prompt, shape = talk.scope.item, talk.prompt, self._shape(talk.scope, talk.prompt)
        if talk.toolset:
            return (yield from self._use_tools(talk, talk.toolset, shape, turn, is_last))
        reply = yield from self._ask(item, prompt, shape, turn, continues=not is_last)
        if reply.answer.tool_calls:
            reply = self._with_rows_tools(talk, reply, is_last)
        add_reply(prompt.messages, reply.answer, reply.calls)
        return reply

    def _with_rows_tools(self, talk: _Conversation, reply: Reply, is_last: bool) -> Reply:
        """Without `tools` nothing is run or retried. Only valid calls that end a conversation are
        taken out of the text, and the column has the answer as it came."""
        with suppress(ValueError):
            if is_last and reply.request and (found := calls.calls_in(reply.answer, reply.request)):
                talk.calls += [call["function"] | {"result": None} for call in found]
                return replace(reply, calls=found)
        text = calls.as_text(reply.answer)
        value = text if isinstance(reply.value, str) else reply.value
        return Reply(replace(reply.answer, text=text), value)

    def _use_tools(
        self, talk: _Conversation, toolset: Toolset, shape: Shape, turn: int, is_last: bool
    ) -> Calling[Reply]:
        item, said = talk.scope.item, talk.prompt.messages
        continues = not is_last or any(tool.code for tool in toolset.tools.values())
        ask = partial(self._ask, item, talk.prompt, turn=turn, continues=continues)
        for rounds in itertools.count():
            choice = "auto" if turn or rounds else toolset.choice
            reply = yield from ask(shape if choice == "none" else constraints.FREE, choice=choice)
            if not reply.calls and choice != "none":
                # No constraint leaves room for a call, so it binds once the model has done calling.
                reply = (yield from _fitted(reply, shape, item)) or (
                    yield from ask(shape, choice="none")
                )
            add_reply(said, reply.answer, reply.calls)
            if not reply.calls:
                break
            if rounds == self.spec.tool_rounds:
                item.export["answer"] = calls.as_text(reply.answer)
                limit = count(rounds, "round")
                raise Failed(f"still calling tools after {limit}; see tool_rounds")
            if not (yield from self._run(talk, toolset, reply.calls)):
                return replace(reply, value=None if shape.constraint else reply.value)
        return reply

    def _run(self, talk: _Conversation, toolset: Toolset, made: list[Message]) -> Calling[bool]:
        """Run one turn's calls in their order, unless any is to a tool that is only defined."""
        item = talk.scope.item
        codes = [code for call in made if (code := toolset.tools[call["function"]["name"]].code)]
        if len(codes) < len(made):
            talk.calls += [call["function"] | {"result": None} for call in made]
            return False
        for call, code in zip(made, codes, strict=True):
            outcome = yield from calls.run(call, code, item, [*self._draw(item), *self.redone])
            talk.calls.append(call["function"] | {"result": outcome["result"]})
            talk.tool_errors += outcome["raised"]
            message = calls.result_message(call, outcome["result"])
            talk.prompt.messages.append(RenderedMessage(message))
        return True

    def _shape(self, scope: View, prompt: Prompt) -> Shape:
        shape = self.shaper.of(scope)
        if shape is constraints.FREE and prompt.own and prompt.own.constraint:
            return constraints.of_request(prompt.own.constraint)
        return shape

    def _ask(
        self,
        item: Item,
        prompt: Prompt,
        shape: Shape,
        turn: int,
        continues: bool,
        choice: str | None = None,
    ) -> Calling[Reply]:
        decoding = self._decoding(prompt)

        def request_for(attempt: int) -> Request:
            return self._request(
                item, prompt, decoding, attempt, shape.constraint, turn, continues, choice=choice
            )

        may_fail = shape.constraint or choice
        retries = self.spec.retries if may_fail and decoding.sampling.is_random else 0
        return self._attempts(item, request_for, shape, retries)


def _fitted(reply: Reply, shape: Shape, item: Item) -> Calling[Reply | None]:
    """A reply that was written freely, if it happens to meet the constraint."""
    assert reply.request
    if not shape.constraint or shape.constraint.kind != "grammar":  # which only the engine checks
        with suppress(ValueError):
            return (yield from read_answer(reply.answer, reply.request, shape, item))
    return None
