"""Accuracies with 95% intervals that allow for both the test messages and the training seeds."""

from itertools import combinations

import numpy as np
from scipy import stats

# For each training seed, whether each test message got the right answer.
Runs = list[np.ndarray]


def margin(by_message: np.ndarray, *classifiers: Runs) -> float:
    """Half of an interval. Messages and each classifier's seeds are drawn independently."""
    by_seed = [np.mean(runs, axis=1) for runs in classifiers if len(runs) > 1]
    margins = [stats.t.ppf(0.975, len(one) - 1) * stats.sem(one) for one in [by_message, *by_seed]]
    return float(np.linalg.norm(margins))


def accuracies(results: dict[str, Runs]) -> None:
    for name, runs in results.items():
        by_message = np.mean(runs, axis=0)
        mean, half = by_message.mean(), margin(by_message, runs)
        seeds = ", ".join(f"{run.mean():.1%}" for run in runs)
        print(f"{name}: {mean:.1%} ({mean - half:.1%} to {mean + half:.1%}); each run: {seeds}")


def gains(results: dict[str, Runs], names: list[str]) -> None:
    for first, second in combinations(names, 2):
        by_message = np.mean(results[second], axis=0) - np.mean(results[first], axis=0)
        gain, half = by_message.mean(), margin(by_message, results[first], results[second])
        print(f"{second} minus {first}: {gain:+.1%} ({gain - half:+.1%} to {gain + half:+.1%})")


def by_intent(results: dict[str, Runs], intents: list[str]) -> None:
    for intent in sorted(set(intents)):
        own = np.array(intents) == intent
        shares = [f"{name} {np.array(runs)[:, own].mean():.0%}" for name, runs in results.items()]
        print(f"{intent}: {', '.join(shares)}")
