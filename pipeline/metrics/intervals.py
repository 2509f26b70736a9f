"""95% intervals, from a Bayesian bootstrap over input rows.

The samples of one row tend to be right or wrong together, so they are drawn together. A plain
bootstrap would be certain of ten rows that are all right. So two made-up rows join every draw, one
of each extreme, which for one answer a row is the usual uniform prior.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import dirichlet

from pipeline.feedback.summary import Difference
from pipeline.metrics.predictions import Table

DRAWS = 20_000
NEGLIGIBLE = 0.01  # a difference in accuracy that is called none
_MOST_WEIGHTS = 2_000_000  # over all draws

Counts = NDArray[np.float64]  # for each input row: right and total, of one variant or of two


class RowCounts(NamedTuple):
    origins: NDArray[np.int64]
    counts: Counts


def by_row(table: Table) -> RowCounts:
    origins, rows = np.unique(table["origin"], return_inverse=True)
    sums = [np.bincount(rows, each) for each in (table["weight"] * table["right"], table["weight"])]
    return RowCounts(origins, np.column_stack(sums))


def accuracy_interval(counts: Counts) -> list[float]:
    right, total = _resampled(counts, [[0, 1], [1, 1]])
    return _interval(right / total, counts[:, 0].sum() / counts[:, 1].sum())


def paired_difference(first: RowCounts, other: RowCounts) -> Difference | None:
    """How much more accurate the other is, on the input rows that both counted."""
    shared, ours, theirs = np.intersect1d(first.origins, other.origins, return_indices=True)
    if not len(shared):
        return None
    counts = np.hstack([first.counts[ours], other.counts[theirs]])

    def gain(sums: Counts) -> Counts:
        return sums[2] / sums[3] - sums[0] / sums[1]

    found = float(gain(counts.sum(axis=0)))
    low, high = _interval(gain(_resampled(counts, [[0, 1, 1, 1], [1, 1, 0, 1]])), found)
    difference: Difference = {
        "rows": len(shared),
        "accuracy": found,
        "interval": [low, high],
        "verdict": "undecided",
        "rows_needed": None,
    }
    if low > 0 or high < 0:
        difference["verdict"] = "better" if low > 0 else "worse"
    elif max(-low, high) <= NEGLIGIBLE:
        difference["verdict"] = "same"
    elif abs(found) >= NEGLIGIBLE:
        # An interval narrows with the root of the rows. Twice as many as would just exclude zero
        # do so four times in five.
        needed = 2 * len(shared) * max((high - low) / 2 / abs(found), 1) ** 2
        difference["rows_needed"] = int(round(needed, 1 - math.floor(math.log10(needed))))
    return difference


def _resampled(counts: Counts, extremes: list[list[int]]) -> Counts:
    """Each column's sum in each draw. Equal rows share a weight, so a million are quick."""
    as_bytes = np.ascontiguousarray(counts).view(f"V{counts[0].nbytes}")  # which sort faster
    _, firsts, alike = np.unique(as_bytes, return_index=True, return_counts=True)
    usual_size = counts[:, 1::2].mean(axis=0).repeat(2)
    kinds = np.vstack([counts[firsts], extremes * usual_size])
    draws = min(DRAWS, max(_MOST_WEIGHTS // len(kinds), 500))
    weights = dirichlet.rvs([*alike, *[1] * len(extremes)], draws, np.random.default_rng(0))
    return (weights @ kinds).T


def _interval(draws: Counts, found: float) -> list[float]:
    low, high = np.quantile(draws, [0.025, 0.975])
    return [float(min(low, found)), float(max(high, found))]
