"""The step in which the model writes: one answer, or the turns of a conversation."""

from __future__ import annotations

from functools import partial
from typing import cast

from pipeline.feedback.errors import JobError
from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import Answer, Message
from pipeline.records.values import Value
from pipeline.steps import constraints
from pipeline.steps.base import Calling, Context
from pipeline.steps.item import Exchange, Item, View
from pipeline.steps.model_step import ModelStep, Reply
from pipeline.steps.prompts import Prompt, RenderedMessage, add_reply


class Transcript(list[Message]):
    """The conversation so far, which a template can loop over or print."""

    def __str__(self) -> str:
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self)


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
        self.columns[name] = {} if spec.turns is not None else schema
        if spec.turns is not None or self.prompter.from_row:
            self.optional_columns.append(f"{name}_messages")

    def apply(self, item: Item) -> Calling[None]:
        scope = self._scope(item)
        prompt = self.prompter.build(item, scope)
        simulation = self.spec.turns if isinstance(self.spec.turns, written.Simulation) else None
        turns = simulation.count if simulation else len(prompt.turns)
        said, replies, questions = prompt.messages, [], []
        reasonings: dict[int, str | None] = {}
        for turn in range(turns or 1):
            if self.user:
                questions.append((yield from self.user.speak(item, said, turn)))
                said.append(RenderedMessage({"role": "user", "content": questions[-1].text}))
            elif turns:
                said.append(prompt.turns[turn])
            reply = yield from self._ask(scope, prompt, turn, continues=turn + 1 < turns)
            add_reply(said, reply.answer)
            replies.append(reply)
            reasonings[len(said) - 1] = reply.answer.reasoning
        if prompt.is_data_prefilled and not replies[0].answer.text.strip():
            self.prompter.warn_of_finished_answers()
        messages = [each.message for each in said]
        meta = self._record(item, replies, listed=bool(turns))
        if turns:
            item.added[f"{self.name}_messages"] = messages
        if questions:
            meta["user_finish_reason"] = self._finish_reason(item, questions)
        if replies[0].answer.logprobs is not None:
            logprobs = [cast(Value, reply.answer.logprobs) for reply in replies]
            meta["logprobs"] = logprobs if turns else logprobs[0]
        item.exchanges[self.name] = Exchange(messages, prompt.tools, reasonings)

    def speak(self, item: Item, said: list[RenderedMessage], turn: int) -> Calling[Answer]:
        """As a simulated user, write the next message."""
        history = Transcript(each.message for each in said if each.message["role"] != "system")
        scope = View(item, (item.identity, turn), {"history": history})
        reply = yield from self._ask(scope, self.prompter.build(item, scope), turn, continues=False)
        return reply.answer

    def _ask(self, scope: View, prompt: Prompt, turn: int, continues: bool) -> Calling[Reply]:
        decoding, shape = self._decoding(prompt), self.shaper.of(scope)
        if shape is constraints.FREE and prompt.own and prompt.own.constraint:
            shape = constraints.of_request(prompt.own.constraint)
        item, constraint = scope.item, shape.constraint
        request_for = partial(
            self._request,
            item,
            prompt,
            decoding,
            constraint=constraint,
            turn=turn,
            continues=continues,
        )
        retries = self.spec.retries if constraint and decoding.sampling.is_random else 0
        return self._attempts(item, request_for, shape, retries)
