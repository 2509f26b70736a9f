"""Every job's last step, which renders what the output's format needs from a row."""

from __future__ import annotations

from dataclasses import replace

from pipeline.feedback.errors import JobError
from pipeline.job import Output
from pipeline.records import values
from pipeline.records.rows import Parts
from pipeline.steps.base import Context, Filtered, Step
from pipeline.steps.generate import Generate
from pipeline.steps.groups import GroupStep
from pipeline.steps.item import Item
from pipeline.steps.prompts import MessageList
from pipeline.store import Candidate
from pipeline.templates import expression_or_template


class Export(Step):
    """Sets `item.export`: its `group` for the split, and the format's `parts`."""

    def __init__(self, context: Context, generating: list[Generate]) -> None:
        super().__init__(context, ("output",), "output")
        self.spec: Output = context.job.output
        by = self.spec.split and self.spec.split.by
        self._split_by = self.compile(expression_or_template, by, "split", "by") if by else None
        self._parts = {
            key: self.template(source, key)
            for key in ("system", "prompt", "completion", "reasoning")
            if isinstance(source := getattr(self.spec, key), str)
        }
        self._messages = MessageList(self, self.spec.messages) if self.spec.messages else None
        self._subject = self._find_subject(generating)

    def apply(self, item: Item) -> None:
        group = values.to_json(self._split_by.evaluate(item)) if self._split_by else item.group
        item.export = {"group": group, "parts": self.parts(item)}

    def parts(self, item: Item) -> Parts:
        return {}

    def _find_subject(self, generating: list[Generate]) -> str:
        """The step whose conversation fills in what the templates leave out."""
        said = self._parts["completion"].reads if "completion" in self._parts else []
        named = [step for step in generating if step.name in said]
        sampled = [step for step in generating if step.spec.sampling.n > 1]
        if named or len(generating) == 1:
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

    def _text(self, item: Item, key: str, role: str) -> str | None:
        """A template's text, or else the last such message of the subject's conversation."""
        if key in self._parts:
            return self._parts[key].render(item)
        if role == "system" and "prompt" in self._parts:
            return None
        messages = item.exchanges[self._subject].messages
        return next((each["content"] for each in messages[::-1] if each["role"] == role), None)


class Chat(Export):
    def parts(self, item: Item) -> Parts:
        exchange = item.exchanges.get(self._subject)
        tools = None
        if self._messages:
            messages = [said.message for said in self._messages.render(item)]
        elif "prompt" in self._parts:
            texts = {"user": "prompt", "assistant": "completion"}
            messages = [
                {"role": role, "content": self._text(item, key, role)}
                for role, key in texts.items()
            ]
        else:
            assert exchange
            answer = {"role": "assistant", "content": self._text(item, "completion", "assistant")}
            messages, tools = [*exchange.messages[:-1], answer], exchange.tools
        if "system" in self._parts:
            text = self._parts["system"].render(item)
            rest = messages[messages[0]["role"] == "system" :]
            messages = [{"role": "system", "content": text}, *rest] if text else rest
        reasoning = exchange.reasoning if exchange and self.spec.reasoning else None
        if "reasoning" in self._parts:
            reasoning = self._parts["reasoning"].render(item)
        return {"messages": messages, "tools": tools, "reasoning": reasoning}


class Preference(Export, GroupStep):
    """Keeps a group's highest row, as a pair with its lowest."""

    def __init__(self, context: Context, generating: list[Generate]) -> None:
        super().__init__(context, generating)
        self.rank_by(self.spec.score or "", "score", self.spec.by)

    def candidate(self, item: Item) -> Candidate:
        text = self._text(item, "completion", "assistant") or ""
        return replace(super().candidate(item), text=text)

    def parts(self, item: Item) -> Parts:
        highest, lowest = item.extremes
        gap = round(highest.score - lowest.score, 9)  # 0.3 - 0.1 reaches a margin of 0.2
        if highest.score == lowest.score or highest.text == lowest.text:
            raise Filtered("its group is a tie")
        if gap < self.spec.margin:
            raise Filtered("its group's scores are closer than the margin")
        if item.place == lowest.place:
            raise Filtered("used as the rejected half of a pair")
        if item.place != highest.place:
            raise Filtered("neither the highest nor the lowest of its group")
        return {
            "system": self._text(item, "system", "system"),
            "prompt": self._text(item, "prompt", "user") or "",
            "chosen": highest.text,
            "rejected": lowest.text,
        }
