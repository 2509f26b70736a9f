"""What draft models have in common: a round costs time, so its length is chosen first."""

import time
from abc import ABC, abstractmethod

import numpy as np

from pipeline.engine.drafts.governor import Governor, Odds
from pipeline.engine.generation import Generation


class LearnedProposer(ABC):
    def __init__(self, governor: Governor, size: int) -> None:
        self._governor, self.size = governor, size
        self._odds = Odds(0.7)
        self._guesses: dict[Generation, tuple[int, list[int]]] = {}
        self._cost = 0.0  # of one draft pass, as a share of one target pass over the same rows
        self._rest, self._patience = 0, 8

    @abstractmethod
    def _draft(self, rows: list[Generation], size: int) -> list[list[int]]: ...

    @abstractmethod
    def _passes(self, size: np.ndarray | int) -> np.ndarray | int: ...

    def propose(self, rows: list[Generation], fed: int) -> list[list[int]]:
        for row in rows:
            self._score(row)
        if not (size := self._choose(len(rows), fed)):
            return [[]] * len(rows)
        started = time.perf_counter()
        drafts = self._draft(rows, size)
        cost = (
            (time.perf_counter() - started) / self._passes(size) / self._governor.seconds(len(rows))
        )
        self._cost += (float(cost) - self._cost) / 4
        self._guesses |= {row: (len(row.tokens), d) for row, d in zip(rows, drafts, strict=True)}
        return drafts

    def _choose(self, rows: int, fed: int) -> int:
        if self._governor.forced:
            return self.size
        sizes = np.arange(1, self.size + 1)
        gains = rows * (float(self._odds) ** sizes).cumsum()
        costs = self._cost * self._governor.seconds(rows) * self._passes(sizes)
        if (best := self._governor.best(fed, rows * sizes, gains, costs)) is not None:
            self._patience = 8
            return best + 1
        # Try again now and then, ever more rarely, in case the text has changed.
        self._rest += 1
        if self._rest < self._patience:
            return 0
        self._rest, self._patience = 0, min(self._patience * 2, 256)
        return min(2, self.size)

    def _score(self, row: Generation) -> None:
        start, draft = self._guesses.pop(row, (0, []))
        for guess, token in zip(draft, row.tokens[start:], strict=False):
            self._odds.record(guess == token)
            if guess != token:
                break

    def forget(self, row: Generation) -> None:
        self._score(row)
