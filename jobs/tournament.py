"""The `python` step of tournament.yaml, which asks the model."""

from collections.abc import Generator
from typing import Any

import pipeline


def knockout(
    row: dict[str, Any], task: str, answers: str
) -> Generator[list[pipeline.Ask], list[str], str]:
    """The answer that is left when each round has dropped the loser of every pair."""
    players = list(dict.fromkeys(row[answers]))
    if len(players) < 2:
        raise pipeline.Drop("it has no two answers to compare")
    while len(players) > 1:
        pairs = list(zip(players[::2], players[1::2], strict=False))
        # Judges favour a position, so each pair is shown both ways. A whole round is one batch.
        shown = pairs + [(second, first) for first, second in pairs]
        verdicts = yield [_match(row[task], *pair) for pair in shown]
        preferred = [pair["AB".index(each)] for pair, each in zip(shown, verdicts, strict=True)]
        # A split verdict goes to the shorter answer.
        winners = [
            min(preferred[number], preferred[number + len(pairs)], key=len)
            for number in range(len(pairs))
        ]
        players = players[2 * len(pairs) :] + winners  # one with no opponent goes through
    return players[0]


def _match(task: str, first: str, second: str) -> pipeline.Ask:
    question = f"Task: {task}\n\nAnswer A: {first}\n\nAnswer B: {second}\n\nWhich is better?"
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "The better one is Answer"},
    ]
    return pipeline.Ask(messages=messages, choices=["A", "B"], probabilities=True)
