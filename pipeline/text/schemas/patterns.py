"""Translates a `pattern`, which is searched for, into Rust's syntax for a whole string.

The validator uses Python's `re`, so `re`'s own parser says what the pattern means.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import NamedTuple

_ANYTHING = "(?s:.*)"
_CATEGORIES = {"DIGIT": "d", "SPACE": "s", "WORD": "w"}
_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s"}

Node = tuple[object, object]  # an operator of `re`'s parser, and its arguments


class Translation(NamedTuple):
    regex: str
    exact: bool  # if not, it matches more than the pattern does


def translate(pattern: str) -> Translation:
    """Lookarounds, word boundaries and backreferences are beyond a grammar, and are left out."""
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError):
        return Translation(f"^{_ANYTHING}$", False)
    if parsed.state.flags & re.MULTILINE:
        return Translation(f"^{_ANYTHING}$", False)
    translator = _Translator()
    body = translator.sequence(parsed, True, True)
    return Translation(f"^{_group(body, parsed.state.flags, 0)}$", translator.exact)


def words_of(pattern: str) -> list[str] | None:
    """All that it matches, if it is only a list of words such as `^(add|remove)$`."""
    found = re.fullmatch(r"\^(?:([\w -]+)|\(([\w |-]+)\))\$", pattern)
    return (found[1] or found[2]).split("|") if found else None


def none_of(words: Sequence[str]) -> str:
    """A pattern for every string but these, with no lookahead."""

    def unlike(words: Sequence[str]) -> str:
        firsts = sorted({word[0] for word in words if word})
        options = [re.escape(c) + unlike([w[1:] for w in words if w[:1] == c]) for c in firsts]
        options.append(f"[^{''.join(map(re.escape, firsts))}].*" if firsts else ".+")
        return f"(?:{'|'.join(options)}){'' if '' in words else '?'}"

    return rf"(?s)^{unlike(words)}\Z"


class _Translator:
    def __init__(self) -> None:
        self.exact = True

    def sequence(self, nodes: Sequence[Node], first: bool, last: bool) -> str:
        """`first` and `last` say whether it is at an end of the pattern, where any text may be."""
        nodes = list(nodes)
        while first and nodes and _is_anchor(nodes[0], "BEGINNING"):
            first, nodes = False, nodes[1:]
            while nodes and _is_anchor(nodes[0], "BEGINNING"):
                del nodes[0]
        while last and nodes and _is_anchor(nodes[-1], "END"):
            last, nodes = False, nodes[:-1]
        if not nodes:
            return _ANYTHING if first or last else ""
        final = len(nodes) - 1
        return "".join(
            self._node(node, first and index == 0, last and index == final)
            for index, node in enumerate(nodes)
        )

    def _node(self, node: Node, first: bool, last: bool) -> str:
        # Any text goes inside a group, because an anchor there may rule it out.
        match str(node[0]), node[1]:
            case "SUBPATTERN", (_, int(on), int(off), _parser.SubPattern() as inner):
                return _group(self.sequence(inner, first, last), on, off)
            case "BRANCH", (_, list(options)):
                return _group("|".join(self.sequence(each, first, last) for each in options))
        return _ANYTHING * first + self._atom(node) + _ANYTHING * last

    def _atom(self, node: Node) -> str:
        match str(node[0]), node[1]:
            case "LITERAL", int(code):
                return _character(code)
            case "NOT_LITERAL", int(code):
                return _class([("NEGATE", None), ("LITERAL", code)])
            case "ANY", _:
                return "."
            case "IN", list(members):
                return _class(members)
            case "MAX_REPEAT" | "MIN_REPEAT", (
                int(least),
                int(most),
                _parser.SubPattern() as inner,
            ):
                times = f"{least},{'' if most == _parser.MAXREPEAT else most}"
                return f"{_group(self.sequence(inner, False, False))}{{{times}}}"
        self.exact = False
        return "" if str(node[0]) in ("AT", "ASSERT", "ASSERT_NOT") else _ANYTHING


def _is_anchor(node: Node, end: str) -> bool:
    return str(node[0]) == "AT" and str(node[1]).startswith(f"AT_{end}")


def _group(body: str, on: int = 0, off: int = 0) -> str:
    enabled, disabled = ("".join(c for f, c in _FLAGS.items() if f & given) for given in (on, off))
    return f"(?{enabled}{'-' if disabled else ''}{disabled}:{body})"


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def _class(members: Sequence[Node]) -> str:
    parts = list(map(_class_member, members))
    if parts[0] == "^" and {_character(ord(c)) for c in '"\\'} & set(parts):
        # llguidance admits every JSON escape wherever it admits every control character.
        parts.append(_character(0))
    return f"[{''.join(parts)}]"


def _class_member(member: Node) -> str:
    match str(member[0]), member[1]:
        case "LITERAL", int(code):
            return _character(code)
        case "RANGE", (int(low), int(high)):
            return f"{_character(low)}-{_character(high)}"
        case "CATEGORY", category:
            letter = _CATEGORIES[str(category).rpartition("_")[2]]
            return "\\" + (letter.upper() if "_NOT_" in str(category) else letter)
    return "^"
