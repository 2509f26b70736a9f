"""The probability of each choice, from the `top_logprobs` of one reply.

A server shows the likeliest tokens at each position of what the model wrote, and nothing of what
would follow any other. So the written path is followed for as long as it could become a choice,
and each token that leaves it counts in full for the choices that it agrees with.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from pipeline.records import Answer, Score
from pipeline.records.requests import IMPOSSIBLE
from pipeline.servers.completions import Alternative, Position

_CONTROL = re.compile(rb"<\|.*\|>|<\xef\xbd\x9c.*>|</s>|</think>|<eos>|<end_of_turn>|<turn\|>|")
_GOES_ON = re.compile(rb"\w")  # "no" is not the answer in "not"
_ENDS = re.compile(rb"""[\r\n.,;:!?)\]}"'*/]|\Z""")


class _Spellings:
    """As for a local model: as written, in lower case and capitalised."""

    def __init__(self, choices: tuple[str, ...]) -> None:
        written, respelled = defaultdict[bytes, set[int]](set), defaultdict[bytes, set[int]](set)
        for index, choice in enumerate(map(str.lstrip, choices)):
            written[choice.encode()].add(index)
            respelled[choice.lower().encode()].add(index)
            respelled[choice.capitalize().encode()].add(index)
        self._choices = respelled | written

    def begun(self, text: bytes) -> set[int]:
        """The choices that more tokens could make of the text."""
        longer = (each for each in self._choices if each.startswith(text) and each != text)
        return {index for spelling in longer for index in self._choices[spelling]}

    def finished(self, text: bytes) -> set[int]:
        """The longest choice that the text holds. One that begins another must end there."""
        for spelling in sorted(filter(text.startswith, self._choices), key=len, reverse=True):
            rest = text[len(spelling) :]
            if _ENDS.match(rest) if self.begun(spelling) else not _GOES_ON.match(rest):
                return self._choices[spelling]
        return set()

    def agreeing(self, text: bytes) -> set[int]:
        if not text:
            return set()
        return self._choices.get(text) or self.begun(text) | self.finished(text)


def of_choices(score: Score, positions: list[Position], answer: Answer) -> list[float]:
    """Logarithms. A choice that no listed token agrees with is `IMPOSSIBLE`."""
    spellings, totals = _Spellings(score.choices), [0.0] * len(score.choices)

    def count(text: bytes, logprob: float) -> None:
        for index in (agreeing := spellings.agreeing(text.lstrip())):
            totals[index] += math.exp(logprob) / len(agreeing)

    taken = [_taken(position, score.sampling.is_random) for position in positions]
    start = _start_of_answer(taken, answer.text) if answer.reasoning is not None else 0
    path, logprob = b"", 0.0
    for position, token in zip(positions[start:], taken[start:], strict=True):
        for other in position.top_logprobs or []:
            if (other.token, other.data) != (token.token, token.data):
                count(path + _spelled(other), logprob + other.score)
        path, logprob = path + _spelled(token), logprob + token.score
        if not spellings.begun(path.lstrip()):
            break
    count(path, logprob)
    return [math.log(total) if total else IMPOSSIBLE for total in totals]


def _taken(position: Position, is_random: bool) -> Alternative:
    """mlx_lm.server names one of the alternatives, whichever token it took."""
    listed = [position, *([] if is_random else position.top_logprobs or [])]
    return max(listed, key=lambda token: token.score)


def _spelled(token: Alternative) -> bytes:
    """A control token ends a choice, as a line break does."""
    return b"\n" if _CONTROL.fullmatch(token.data) else token.data


def _start_of_answer(taken: list[Alternative], text: str) -> int:
    """Some servers list the tokens of the reasoning too."""
    pieces = [_spelled(token) for token in taken]
    offset = b"".join(pieces).rfind(text.strip().encode()) if text.strip() else -1
    return bisect_right([*accumulate(map(len, pieces))], offset) if offset >= 0 else len(taken)
