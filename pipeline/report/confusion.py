"""A confusion matrix, laid out for the page."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.metrics.matching import as_number

MAX_LABELS = 100

Confusion = dict[str, dict[str, int]]


@dataclass(frozen=True, slots=True)
class Matrix:
    golds: list[str]
    answers: list[str]  # the golds in the same order, and then any others
    mix_ups: list[tuple[int, str, str]]  # rows, gold and answer, the commonest first


def matrix(confusion: Confusion) -> Matrix:
    """Of too many labels, it has those with the most mistakes."""

    def wrong(gold: str) -> int:
        return sum(confusion[gold].values()) - confusion[gold].get(gold, 0)

    golds = sorted(sorted(confusion, key=wrong, reverse=True)[:MAX_LABELS], key=_order)
    others = {answer for gold in golds for answer in confusion[gold]}.difference(golds)
    cells = ((n, gold, answer) for gold, row in confusion.items() for answer, n in row.items())
    mix_ups = sorted((cell for cell in cells if cell[1] != cell[2]), key=lambda cell: -cell[0])
    return Matrix(golds, [*golds, *sorted(others, key=_order)], mix_ups)


def _order(label: str) -> tuple[bool, float, str]:
    number = as_number(label)
    return number is None, number or 0, label.casefold()
