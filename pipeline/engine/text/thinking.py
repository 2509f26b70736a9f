"""Where a model's reasoning starts and ends, by the markers in its text."""

import re
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto


class Phase(Enum):
    UNDECIDED = auto()  # the model may yet open its reasoning
    HEADER = auto()  # it is naming a channel
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Markers:
    """Reasoning between two tags."""

    open: str
    close: str
    label: str = ""  # the word that follows `open`
    gap: str = ""  # what the model is used to between `close` and its answer

    @property
    def interruption(self) -> str:
        """Ends the reasoning at its budget."""
        return self.close

    def after_prompt(self, tail: str) -> Phase:
        """The phase in which a prompt that ends this way leaves the model."""
        if tail.rstrip().endswith(self.open + self.label):
            return Phase.REASONING
        return Phase.ANSWER if tail.rstrip().endswith(self.close) else Phase.UNDECIDED

    def advance(self, phase: Phase, tail: str) -> Phase:
        """The next phase, from the latest text of this one."""
        if phase is Phase.REASONING:
            return Phase.ANSWER if self.close in tail else phase
        if tail.lstrip().startswith(self.open):
            return Phase.REASONING
        return phase if self.open.startswith(tail.lstrip()) else Phase.ANSWER

    def split(self, text: str) -> tuple[str, str]:
        reasoning, _, answer = text.partition(self.close)
        reasoning = reasoning.lstrip().removeprefix(self.open + self.label)
        return reasoning.strip(), answer.lstrip()


@dataclass(frozen=True)
class Channels(Markers):
    """gpt-oss's format: a run of messages, each under a header that names its channel."""

    body: str = "<|message|>"

    @property
    def interruption(self) -> str:
        return f"{self.close}<|start|>assistant{self.open}final{self.body}"

    def after_prompt(self, tail: str) -> Phase:
        if tail.endswith(self.body):
            return self.advance(Phase.HEADER, tail)
        return Phase.UNDECIDED

    def advance(self, phase: Phase, tail: str) -> Phase:
        if phase is Phase.REASONING:
            return Phase.HEADER if self.close in tail else phase
        if phase is Phase.UNDECIDED:
            return Phase.HEADER if self.open in tail else Phase.ANSWER
        if not tail.endswith(self.body):
            return phase
        return Phase.REASONING if tail.endswith(self.label + self.body) else Phase.ANSWER

    def split(self, text: str) -> tuple[str, str]:
        thoughts, answer = [], ""
        for message in text.split(self.close):
            header, found, content = message.partition(self.body)
            if not found and not re.search(r"<\|(start|channel)\|>", message):
                thoughts.append(message)  # the prompt held its header
            elif header.endswith(self.label):
                thoughts.append(content)
            else:  # only a tool call's header says which tool it is for
                answer = message if "to=" in header else content
        return "\n".join(thoughts).strip(), answer


_THINK = Markers("<think>", "</think>", gap="\n\n")
_FORMATS = (
    Channels("<|channel|>", "<|end|>", label="analysis"),
    _THINK,
    Markers("<|channel>", "<channel|>", label="thought"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<longcat_think>", "</longcat_think>"),
    Markers("<|think:start|>", "<|think:end|>"),
)


def find_markers(vocab: Container[str]) -> Markers:
    """The format whose markers are tokens, or else <think> tags spelled out as text."""
    return next((m for m in _FORMATS if m.open in vocab and m.close in vocab), _THINK)
