"""Every job's last step, which renders what the output's format needs from a row."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple, cast

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.job import Output
from pipeline.records import Message, values
from pipeline.records.rows import Parts
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps.base import Context, Failed, Step
from pipeline.steps.groups import Ranking
from pipeline.steps.item import Exchange, Item
from pipeline.steps.model_step import ModelStep
from pipeline.steps.prompts import MessageList
from pipeline.store import OTHERS, Member, Verdict, Verdicts
from pipeline.templates import expression_or_template


class Export(Step):
    """Sets `item.export`: its `group` for the split, and the format's `parts`."""

    def __init__(self, context: Context, generating: list[ModelStep]) -> None:
        super().__init__(context, ("output",), "output")
        self.spec: Output = context.job.output
        by = self.spec.split and self.spec.split.by
        self._split_by = self.compile(expression_or_template, by, "split", "by") if by else None
        compiled = len(self.templates)
        self._parts = {
            key: self.template(source, key)
            for key in ("system", "prompt", "completion", "reasoning")
            if isinstance(source := getattr(self.spec, key), str)
        }
        self._messages = MessageList(self, self.spec.messages) if self.spec.messages else None
        self._subject = self._find_subject(generating)
        reads = [name for template in self.templates[compiled:] for name in template.reads]
        self._places_tools = bool(find_column(reads, "tools"))
        # The step whose conversation is written, unless the templates make one.
        self._transcript = "" if "prompt" in self._parts else self._subject
        if self._messages:
            read = (step.name for step in generating if f"{step.name}_messages" in reads)
            self._transcript = next(read, "")

    def apply(self, item: Item) -> None:
        group = values.to_json(self._split_by.evaluate(item)) if self._split_by else item.group
        item.export = {"group": group, "parts": self.parts(item)}

    def parts(self, item: Item) -> Parts:
        return {}

    def _find_subject(self, generating: list[ModelStep]) -> str:
        """The step whose conversation fills in what the templates leave out."""
        said = self._parts["completion"].reads if "completion" in self._parts else []
        named = [step for step in generating if step.name in said]
        sampled = [step for step in generating if step.spec.sampling.n > 1]
        if named or len({step.name for step in generating}) == 1:
            return (named or generating)[0].name
        if sampled and self.spec.format == "preference":
            return sampled[-1].name
        complete = self._messages or {"prompt", "completion"} <= self._parts.keys()
        if self.spec.format in ("chat", "preference") and not complete:
            raise JobError(
                f"{self.where()}: give prompt and completion, since the job has no single "
                "generating step whose conversation could be the default"
            )
        if self.spec.reasoning is True:
            raise JobError(f'{self.where("reasoning")}: name it, as in "{{{{ qa_reasoning }}}}"')
        return ""

    def _answer(self, item: Item) -> Message:
        if "completion" in self._parts:
            return {"role": "assistant", "content": self._parts["completion"].render(item)}
        text = _exchange(item, self._subject).messages[-1]["content"]
        return {"role": "assistant", "content": text}

    def _conversation(self, item: Item) -> list[Message]:
        """From the templates, or else the subject's own."""
        if self._messages:
            return [said.message for said in self._messages.render(item)]
        if "prompt" in self._parts:
            question = {"role": "user", "content": self._parts["prompt"].render(item)}
            return [question, self._answer(item)]
        return [*_exchange(item, self._subject).messages[:-1], self._answer(item)]

    def _with_system(self, item: Item, messages: list[Message]) -> list[Message]:
        if "system" not in self._parts:
            return messages
        text = self._parts["system"].render(item)
        rest = messages[messages[0]["role"] == "system" :]
        return [{"role": "system", "content": text}, *rest] if text else rest

    def _tools(self, item: Item) -> list[Columns] | None:
        """A step's conversation has that step's tools, and one made of templates the row's."""
        if self._transcript:
            return _exchange(item, self._transcript).tools
        if self._places_tools:
            return None
        exchange = item.exchanges.get(self._subject)
        return (exchange and exchange.tools) or inputs.tools_of(self.context.unpadded(item))


class Chat(Export):
    def parts(self, item: Item) -> Parts:
        messages = self._with_system(item, self._conversation(item))
        exchange = item.exchanges.get(self._subject)
        reasoning = None
        if exchange and self.spec.reasoning:
            reasoning = exchange.written[len(exchange.messages) - 1]
        if "reasoning" in self._parts:
            reasoning = self._parts["reasoning"].render(item)
        return {"messages": messages, "tools": self._tools(item), "reasoning": reasoning}


class _Candidate(NamedTuple):
    place: bytes
    score: float
    messages: str


class Preference(Export, Ranking):
    """Keeps a group's highest row, as a pair with its lowest. Of equals, the earlier is taken."""

    def __init__(self, context: Context, generating: list[ModelStep]) -> None:
        super().__init__(context, generating)
        self.rank_by(self.spec.score or "", "score")
        self.group_by(self.spec.by)

    def value(self, item: Item) -> Value:
        """With its messages as JSON, since only the highest row is there to be paired."""
        messages = self._conversation(item) if self._transcript else [self._answer(item)]
        return [self.score(item), json.dumps(messages)]

    def decide(self, members: Iterable[Member]) -> Verdicts:
        rest = (_Candidate(each.place, *cast(tuple[float, str], each.value)) for each in members)
        highest = lowest = next(rest)
        for each in rest:
            highest = each if each.score > highest.score else highest
            lowest = each if each.score < lowest.score else lowest
        chosen, rejected = json.loads(highest.messages), json.loads(lowest.messages)
        gap = round(highest.score - lowest.score, 9)  # 0.3 - 0.1 reaches a margin of 0.2
        if highest.score == lowest.score or chosen[-1] == rejected[-1]:
            return {OTHERS: Verdict("filtered", "its group is a tie")}
        if gap < self.spec.margin:
            return {OTHERS: Verdict("filtered", "its group's scores are closer than the margin")}
        return {
            highest.place: Verdict(None, [chosen, rejected]),
            lowest.place: Verdict("filtered", "used as the rejected half of a pair"),
            OTHERS: Verdict("filtered", "neither the highest nor the lowest of its group"),
        }

    def apply(self, item: Item) -> None:
        Ranking.apply(self, item)
        Export.apply(self, item)

    def parts(self, item: Item) -> Parts:
        chosen, rejected = cast(list[list[Message]], item.verdict.value)
        chosen, rejected = self._halves(chosen, rejected)
        return {
            "prompt": self._with_system(item, self._conversation(item))[: -len(chosen)],
            "chosen": chosen,
            "rejected": rejected,
            "tools": self._tools(item),
        }

    def _halves(
        self, chosen: list[Message], rejected: list[Message]
    ) -> tuple[list[Message], list[Message]]:
        """Each from the first answer in which they differ, which under `turns` is not the last."""
        chosen, rejected = (said[said[0]["role"] == "system" :] for said in (chosen, rejected))
        for start, (ours, theirs) in enumerate(zip(chosen, rejected, strict=False)):
            if ours != theirs:
                if ours["role"] == theirs["role"] == "assistant":
                    return chosen[start:], rejected[start:]
                break
        self.warn(
            "in some pairs the two answers are to different prompts, and only the chosen "
            "answer's is written. Set prompt to give both the same one"
        )
        return chosen[-1:], rejected[-1:]


def _exchange(item: Item, step: str) -> Exchange:
    if step not in item.exchanges:
        raise Failed(
            f"the model did not write this row's {step}, so it has no conversation; "
            "give the output a prompt and a completion"
        )
    return item.exchanges[step]
