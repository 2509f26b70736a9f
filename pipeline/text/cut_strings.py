"""Notices the strings of a JSON answer that `maxLength` kept the model from finishing.

A second matcher follows the answer through the same schema without any `maxLength`. Where that one
admits more of the model's likeliest token than the real one does, a length is what refused it.
"""

import json
import re

from pipeline.records.requests import FieldPath
from pipeline.text.matchers import Matcher

_JSON_PART = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{},]')


class CutStrings:
    def __init__(self, matcher: Matcher, unbounded: Matcher) -> None:
        self._matcher = matcher
        self._unbounded = unbounded
        self._text = bytearray()
        self.paths: list[FieldPath] = []

    def accept(self, token: int) -> None:
        self._unbounded.accept(token)
        self._text += self._matcher.pieces[token]

    def note_likeliest(self, token: int) -> None:
        """The model would have liked this token next, and is about to get another."""
        admitted = self._matcher.legal_text(token)
        if len(admitted) < len(self._unbounded.legal_text(token)):
            path = _path_at_end((self._text + admitted).decode(errors="replace"))
            if path not in self.paths:
                self.paths.append(path)


def _path_at_end(text: str) -> FieldPath:
    """The keys that lead to the value in which this beginning of some JSON ends."""
    path: FieldPath = []
    is_name_next = False
    for part in _JSON_PART.findall(text):
        if part == "[":
            path.append(0)
        elif part == "{":
            path.append("")
        elif part in ("]", "}"):
            path.pop()
        elif part == "," and isinstance(path[-1], int):
            path[-1] += 1
        elif is_name_next:
            path[-1] = json.loads(part)
        is_name_next = part in ("{", ",") and isinstance(path[-1], str)
    return path
