"""The figures behind the report's histograms, its timeline and its confusion matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pipeline.metrics.matching import as_number
from pipeline.store.history import RunRecord, Sample

_BINS = 24
_POINTS = 240

MAX_LABELS = 100

Confusion = dict[str, dict[str, int]]


@dataclass(frozen=True, slots=True)
class Histogram:
    bins: list[tuple[float, float, int]]  # from, to, count
    low: float
    median: float
    high: float


def histogram(values: Sequence[float]) -> Histogram:
    data = np.asarray(values, dtype=float)
    low = float(data.min())
    high = float(data.max())
    if (data == data.round()).all():  # whole bins, or some would hold one value more than others
        step = (high - low) // _BINS + 1
        gap = 1.0
    else:
        step = (high - low) / (_BINS - 1) or 1.0
        gap = 0.0
    counts = np.bincount(((data - low) // step).astype(int))
    bins = [(low + n * step, low + (n + 1) * step - gap, int(c)) for n, c in enumerate(counts)]
    return Histogram(bins, low, float(np.median(data)), high)


@dataclass(frozen=True, slots=True)
class Timeline:
    """Runs side by side, with the idle time between them left out. Places run from 0 to 1."""

    rates: list[float]  # tokens a second, in equal spans
    starts: list[float]  # of each run but the first
    restarts: list[tuple[float, Sample]]
    ticks: list[float]  # the time at five evenly spaced places


def timeline(runs: list[RunRecord], samples: list[Sample]) -> Timeline | None:
    by_id = {run.id: run for run in runs}
    elapsed: list[float] = []
    tokens: list[int] = []
    clock = []
    starts = []
    restarts = []
    for number, logged in groupby(samples, lambda sample: sample.run):
        run = by_id[number]
        points = list(logged)
        if not any(point.tokens or point.restart for point in points):
            continue
        offset, before = (elapsed[-1], tokens[-1]) if elapsed else (0.0, 0)
        starts.append(offset)
        first = Sample(number, run.started, 0, 0, None)
        for point in (first, *points):
            # The wall clock may be set back during a run.
            elapsed.append(max(offset + point.time - run.started, *elapsed[-1:], 0.0))
            tokens.append(before + point.tokens)
            clock.append(point.time)
            if point.restart:
                restarts.append((elapsed[-1], point))
    if not elapsed or not elapsed[-1]:
        return None
    total = elapsed[-1]
    # Tokens are counted unevenly, so a span covers at least a few samples.
    edges = np.linspace(0, total, min(_POINTS, max(1, len(elapsed) // 2)) + 1)
    rates = np.diff(np.interp(edges, elapsed, tokens)) / np.diff(edges)
    return Timeline(
        rates.tolist(),
        [start / total for start in starts[1:]],
        [(at / total, sample) for at, sample in restarts],
        np.interp(np.linspace(0, total, 5), elapsed, clock).tolist(),
    )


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
