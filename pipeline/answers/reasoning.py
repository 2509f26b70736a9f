"""Where a model's reasoning starts and ends, by the markers in its text."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from enum import Enum, auto

from pipeline.records import Answer, Request

MARKER_TOKENS = 12  # enough to spell any marker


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
    answer_open: str = ""  # some models put their answer between tags too
    answer_close: str = ""
    stop: str = ""  # ends a turn if it is a token, though not every checkpoint says so

    @property
    def tags(self) -> list[str]:
        """Those by which this format is known."""
        return [tag for tag in (self.open, self.close, self.answer_open, self.answer_close) if tag]

    @property
    def interruption(self) -> str:
        """Ends the reasoning at its budget."""
        return self.close

    def after_prompt(self, tail: str) -> Phase:
        """The phase in which a prompt that ends this way leaves the model."""
        if tail.rstrip().endswith(self.open + self.label):
            return Phase.REASONING
        return Phase.ANSWER if tail.rstrip().endswith(self.close) else Phase.UNDECIDED

    def opens(self, text: str) -> bool:
        """Whether the text begins with reasoning. A marker of plain words could be any prose."""
        is_markup = self.open.startswith(("<", "["))
        return text.lstrip().startswith(self.open) and (is_markup or self.close in text)

    def is_left_open(self, text: str) -> bool:
        return text.lstrip().startswith(self.open) and self.close not in text

    def is_only_closed(self, text: str) -> bool:
        """Some models reason with no opening marker, or close a reasoning that they skipped."""
        return self.open not in text and bool(text.partition(self.close)[2].strip())

    def advance(self, phase: Phase, tail: str) -> Phase:
        """The next phase, from the latest text of this one."""
        if phase is Phase.UNDECIDED:
            if tail.lstrip().startswith(self.open):
                return Phase.HEADER if self.label else Phase.REASONING
            return phase if self.open.startswith(tail.lstrip()) else Phase.ANSWER
        if self.close in tail:
            return Phase.ANSWER
        return phase if self.label.startswith(tail) else Phase.REASONING

    def split(self, text: str) -> tuple[str, str]:
        reasoning, _, answer = text.partition(self.close)
        reasoning = reasoning.lstrip().removeprefix(self.open).removeprefix(self.label)
        return reasoning.strip(), answer.lstrip()

    def untagged(self, answer: str) -> str:
        if self.answer_open and answer.lstrip().startswith(self.answer_open):
            answer = answer.partition(self.answer_open)[2].lstrip()
        if self.answer_close and answer.rstrip().endswith(self.answer_close):
            answer = answer.rpartition(self.answer_close)[0].rstrip()
        return answer


@dataclass(frozen=True)
class Channels(Markers):
    """A run of messages, each under a header that names its channel or its recipient."""

    body: str = "<|message|>"
    final: str = ""  # the header of the answer

    @property
    def tags(self) -> list[str]:
        return [self.body, self.close]

    @property
    def next_message(self) -> str:
        return f"{self.close}<|start|>assistant"

    @property
    def interruption(self) -> str:
        return f"{self.next_message}{self.final}{self.body}"

    def after_prompt(self, tail: str) -> Phase:
        if tail.endswith(self.body):
            return self.advance(Phase.HEADER, tail)
        return Phase.UNDECIDED

    def opens(self, text: str) -> bool:
        header, found, _ = text.partition(self.body)
        header = header.strip().removeprefix("<|start|>assistant").lstrip()
        return bool(found) and header.startswith(self.open)

    def is_left_open(self, text: str) -> bool:
        return False

    def is_only_closed(self, text: str) -> bool:
        return False

    def advance(self, phase: Phase, tail: str) -> Phase:
        if phase is Phase.REASONING:
            return Phase.HEADER if self.close in tail else phase
        if phase is Phase.UNDECIDED:
            if self.open in tail or tail.lstrip().startswith("to="):
                return Phase.HEADER
            return phase if "to=".startswith(tail.lstrip()) else Phase.ANSWER
        if not tail.endswith(self.body):
            return phase
        return Phase.REASONING if tail.endswith(self.label + self.body) else Phase.ANSWER

    def split(self, text: str) -> tuple[str, str]:
        thoughts = []
        answers = []
        for message in text.split(self.close):
            header, found, content = message.partition(self.body)
            if not found:
                if "<|start|>" not in message and self.open not in message:
                    thoughts.append(message)  # the prompt held its header
            elif header.endswith(self.label):
                thoughts.append(content)
            elif called := re.search(r"to=functions\.([^\s<]+)", header):
                answers.append(f'{{"name": {json.dumps(called[1])}, "arguments": {content}}}')
            else:
                answers.append(content)
        return "\n".join(thoughts).strip(), "\n".join(answers)


def _tagged(open: str, close: str, before: str, after: str) -> Markers:
    return Markers(open, close, gap=before, answer_open=before, answer_close=after, stop=after)


THINK = Markers("<think>", "</think>", gap="\n\n")
_FORMATS = (
    Channels("<|channel|>", "<|end|>", "analysis", final="<|channel|>final", stop="<|call|>"),
    Channels("to=", "<|eom|>", "self", final=" to=user"),  # Muse; the one above is gpt-oss
    THINK,
    Markers("<|channel>", "<channel|>", label="thought", stop="<|tool_response>"),  # Gemma 4
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<longcat_think>", "</longcat_think>"),
    Markers("<mm:think>", "</mm:think>"),
    Markers("<|think:start|>", "<|think:end|>"),
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    _tagged("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    _tagged("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    _tagged("<think>", "</think>", "<response>", "</response>"),  # Granite 3
    _tagged("<think>", "</think>", "<answer>", "</answer>"),  # Hunyuan
)
CLOSING_MARKERS = tuple(dict.fromkeys(markers.close for markers in _FORMATS))


def may_open_reasoning(beginning: str) -> bool:
    """Whether a text that begins so may turn out to begin with reasoning, in any format."""
    head = beginning.lstrip()
    openings = ("<|start|>", *(markers.open for markers in _FORMATS))
    return any(head.startswith(each) or each.startswith(head) for each in openings)


def find_markers(vocab: Container[str], template: str) -> Markers:
    """The format that the template spells, or else whose tags are tokens, or else <think>."""

    def evidence(markers: Markers) -> tuple[int, int]:
        tags = markers.tags
        spelled, tokens = (all(tag in where for tag in tags) for where in (template, vocab))
        return spelled * len(tags), tokens

    best = max(_FORMATS, key=evidence)
    return best if any(evidence(best)) else THINK


def split_reasoning(answer: Answer, request: Request) -> Answer:
    """Take out the reasoning that is still in an answer's text, in whichever format it is."""
    text = answer.text
    may_have_markers = "<" in text or "[" in text  # which spares most answers the search
    if answer.reasoning is not None or answer.content is not None or not may_have_markers:
        return answer
    used = [markers for markers in _FORMATS if _shows_reasoning(markers, text, request)]
    if not used:
        return answer
    markers = max(used, key=lambda each: sum(tag in text for tag in each.tags))
    reasoning, rest = markers.split(text)
    rest = markers.untagged(rest)
    answered = bool(rest.strip() or answer.tool_calls)
    return replace(answer, text=rest, reasoning=reasoning, answered=answered)


def _shows_reasoning(markers: Markers, text: str, request: Request) -> bool:
    if markers.opens(text):
        # The engine has split off a local model's own. What is left is text that the job asked for.
        is_asked_for = request.constraint or request.prefilled or request.spells(markers.open)
        return bool(request.model.url) or not is_asked_for
    if isinstance(markers, Channels) or markers.close not in text or markers.open in text:
        return False
    # The chat template opened it, unless the marker is quoted, or is inside a constrained answer.
    is_constrained = request.constraint and (not request.model.url or text.startswith(("{", "[")))
    return not is_constrained and find_marker(markers.close, text, request) is not None


def find_marker(marker: str, text: str, request: Request) -> int | None:
    """Where the text first uses a marker, unless it only speaks of it, or the prompt spells it."""
    before, found, after = text.partition(marker)
    if not found or request.spells(marker):
        return None
    is_quoted = before.endswith(("`", '"', "'")) and after.startswith(before[-1])
    is_in_a_sentence = before.endswith(" ") and after.startswith((" ", ".", ","))
    return None if is_quoted or is_in_a_sentence else len(before)
