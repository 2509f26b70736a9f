"""The shortest text that each rule of a grammar can match.

xgrammar finds forced text by following a grammar for as long as there is no choice. For a rule that
requires itself, or a million of something, that takes all the memory there is.
"""

import math
import re
from collections import defaultdict

# In a grammar as xgrammar prints it: a text, a set of characters, a rule, or the next alternative.
_ELEMENT = re.compile(
    r'"(?P<text>(?:\\.|[^"\\])*)"|\[(?:\\.|[^\]\\])*\](?P<star>\*?)'
    r"|(?P<rule>[\w.-]+)(?:\{(?P<times>\d+)[^}]*\})?|(?P<bar>\|)|(?P<lookahead>\(=)"
)

Alternative = list[tuple[int, str | None]]  # so many times a rule, or else a character


class Endless(Exception):
    def __str__(self) -> str:
        return "it requires itself, so no answer could ever end"


def shortest_lengths(ebnf: str) -> dict[str, float]:
    """About how many characters each rule needs: infinity for one that can never end."""
    lines = (line.partition(" ::= ") for line in ebnf.split("\n"))
    rules = {name: _alternatives(body) for name, _, body in lines if body}
    users = defaultdict(set)
    for name, alternatives in rules.items():
        for _, rule in (part for each in alternatives for part in each):
            users[rule].add(name)
    lengths, changed = dict.fromkeys(rules, math.inf), dict.fromkeys(rules)
    while changed:
        name, _ = changed.popitem()
        least = min(
            sum(times * lengths.get(rule or "", 1.0) for times, rule in each if times)
            for each in rules[name]
        )
        if least < lengths[name]:
            lengths[name] = least
            changed |= dict.fromkeys(users[name])
    return lengths


def _alternatives(body: str) -> list[Alternative]:
    alternatives: list[Alternative] = [[]]
    for found in _ELEMENT.finditer(body):
        if found["lookahead"]:
            break
        if found["bar"]:
            alternatives.append([])
        elif found["rule"]:
            alternatives[-1].append((int(found["times"] or 1), found["rule"]))
        else:
            text = found["text"]
            alternatives[-1].append((int(not found["star"]) if text is None else len(text), None))
    return alternatives
