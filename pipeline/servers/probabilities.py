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
from collections.abc import Iterable
from itertools import accumulate

from pipeline.records import Answer, Score
from pipeline.records.requests import IMPOSSIBLE
from pipeline.servers.bodies import MOST_ALTERNATIVES
from pipeline.servers.completions import Alternative, Position

_CONTROL = re.compile(rb"(<[^<>\s]{2,}>)?")  # some servers give an end token no text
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

    def agreeing(self, text: bytes, listed: Iterable[bytes] = ()) -> set[int]:
        """Beside a `listed` "bug", "b" is taken to begin "billing", and not to begin "bug"."""
        if not text or text in self._choices:
            return self._choices.get(text, set())
        found = self.begun(text) | self.finished(text)
        longer = (each for each in listed if each.startswith(text) and each != text)
        return found.difference(*map(self.agreeing, longer)) or found


def of_choices(score: Score, positions: list[Position], answer: Answer) -> list[float]:
    """Logarithms. A choice that no listed token agrees with is `IMPOSSIBLE`."""
    spellings, totals = _Spellings(score.choices), [0.0] * len(score.choices)

    def count(text: bytes, logprob: float, listed: list[bytes]) -> None:
        for index in (agreeing := spellings.agreeing(text, listed)):
            totals[index] += math.exp(logprob) / len(agreeing)

    taken = [position.taken(score.sampling.is_random) for position in positions]
    start = _start_of_answer(taken, answer.text) if answer.reasoning is not None else 0
    path, logprob, listed = b"", 0.0, list[bytes]()
    for position, token in zip(positions[start:], taken[start:], strict=True):
        alternatives = position.likeliest(MOST_ALTERNATIVES)  # each is compared with all the others
        listed = [(path + _spelled(each)).lstrip() for each in alternatives]
        for other, text in zip(alternatives, listed, strict=True):
            if (other.token, other.data) != (token.token, token.data):
                count(text, logprob + other.score, listed)
        path, logprob = (path + _spelled(token)).lstrip(), logprob + token.score
        if not spellings.begun(path):
            break
    count(path, logprob, listed)
    return [math.log(total) if total else IMPOSSIBLE for total in totals]


def _spelled(token: Alternative) -> bytes:
    """A control token ends a choice, as a line break does."""
    return b"\n" if _CONTROL.fullmatch(token.data) else token.data


def _start_of_answer(taken: list[Alternative], text: str) -> int:
    """Some servers list the tokens of the reasoning too."""
    pieces = [_spelled(token) for token in taken]
    offset = b"".join(pieces).rfind(text.strip().encode()) if text.strip() else -1
    return bisect_right([*accumulate(map(len, pieces))], offset) if offset >= 0 else len(taken)
