"""What `--redo` and `--fresh` have asked for. They delete nothing: a call that one of them covers
has another key, so the answer from before is still there when it is undone.

The log names a step by its signature, which a rename keeps. Each call that a redo has reached is
marked too, so that it stays redone through any edit that leaves the call as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal

from pipeline.records import keys
from pipeline.store.answers import Answers, Pin

# Every redone answer is found through the log, so there are two copies of it.
_LOG_KEYS = (keys.digest("redos"), keys.digest("redos, again"))

Flag = Literal["redo", "fresh", "format 2"]
Reach = Literal["all", "marked rows", "marked calls"]


@dataclass(eq=False)
class Redo:
    flag: Flag
    step: str | None = None  # its label; None stands for every step
    reach: Reach = "all"
    is_trial: bool = False  # narrowed by the command, so the other rows' models must stay
    number: int = 0
    command: int = 0  # the number of the first redo that the same command made
    author: str = ""  # which of the jobs that share the answers
    draw: list[int] = field(default_factory=list)  # joins the seeds; with none, they are the first
    signatures: list[str] = field(default_factory=list)
    is_open: bool = True  # until a run completes, it also follows its label through edits
    undone: dict[str, int] = field(default_factory=dict)  # when, by each author who undid it
    pins_before: list[Pin] | None = None  # of a `--fresh` that looked the models up anew
    date_before: str = ""

    @property
    def salt(self) -> list[int | str]:
        """What sets its keys apart."""
        return [*self.draw] or ["fresh", self.number]


class Redos:
    """The log, as one job sees it."""

    def __init__(self, answers: Answers, signatures: dict[str, str]) -> None:
        self._answers = answers
        self._signatures = signatures
        self._author = answers.author
        self._horizon_key = keys.digest(["horizon", answers.author])
        self._load()

    def __bool__(self) -> bool:
        return bool(self._visible)

    @property
    def version(self) -> list[object]:
        """Changes when any call's key may have."""
        return [[redo.number, self._undone_at(redo)] for redo in self._visible]

    def of_call(
        self, step: str, row: str, call: str, is_stored: Callable[[Redo | None], bool]
    ) -> Redo | None:
        """The redo under which a call is made. `call` names it as it was before any."""
        row_marks = self._marks(_row_key(row)) if self._has_row_marks else []
        marks = self._marks(_call_key(call))
        covering = []
        for redo in self._visible:
            is_reached = redo.reach == "all" or redo.number in row_marks
            if redo.number in marks or (is_reached and self._covers(redo, step)):
                covering.append(redo)
        if not covering:  # the step may have been renamed since format 2, which knew only labels
            covering = [redo for redo in self._without_step if is_stored(redo)]
        if new := [redo.number for redo in covering if redo.step and redo.number not in marks]:
            self._mark(_call_key(call), row, new)
        current = self._current(covering)
        undone = covering[covering.index(current) + 1 :] if current else covering
        if undone and not is_stored(current):  # so there is no earlier answer to bring back
            return next(filter(is_stored, reversed(undone)), current)
        return current

    def of_step(self, step: str) -> Redo | None:
        """The one in force among those that were meant for all rows."""
        meant = (redo for redo in self._visible if not redo.is_trial)
        return self._current(
            redo for redo in meant if self._covers(redo, step) or self._has_label(redo, step)
        )

    def add(
        self, redos: list[Redo], rows: Iterable[str], calls: Iterable[tuple[str, str, str]]
    ) -> None:
        """`rows` are marked for all of them. Each of `calls` has its step, its row and its name."""
        with self._editing():
            command = self._clock + 1
            for redo in redos:
                self._append(redo)
                redo.command = command
                redo.draw = [0, redo.number] if redo.step else []  # format 2's have one number
            for row in rows:
                self._mark(_row_key(row), row, [redo.number for redo in redos])
            for step, row, call in calls:
                numbers = [redo.number for redo in redos if redo.step in (None, step)]
                self._mark(_call_key(call), row, numbers)

    def last_of(self, step: str) -> list[Redo]:
        """The step's last `--redo` that is not undone, if there is one."""
        own = (redo for redo in self._in_force() if redo.step)
        return [redo for redo in own if self._covers(redo, step) or redo.step == step][-1:]

    def last_fresh(self) -> list[Redo]:
        fresh = [redo for redo in self._in_force() if redo.flag == "fresh"]
        return [redo for redo in fresh if redo.command == fresh[-1].command]

    def undo(self, redos: list[Redo]) -> None:
        numbers = {redo.number for redo in redos}
        with self._editing():
            self._clock += bool(numbers)
            for redo in self._log:
                if redo.number in numbers:
                    redo.undone[self._author] = self._clock

    def go_back_to(self, counts: dict[str, int]) -> None:
        """Undo all, for the redos that format 2 had counted before a `--fresh`."""
        self.undo(list(self._in_force()))
        with self._editing():
            self._append_format_2(counts)

    def close(self, is_trial: bool) -> None:
        """A run is complete. If it was a trial, the redos for all rows are not."""
        if not self:
            return
        with self._editing():
            for redo in self._log:
                is_done = redo.is_trial or not is_trial
                # Format 2 knew a step only by its label, whatever its prompt.
                if is_done and redo.author == self._author and redo.flag != "format 2":
                    redo.is_open = False

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """Saves the log. Another notebook may have added to it since it was read."""
        with self._answers.exclusive():
            self._load()
            yield
            if self._log:
                log = {"clock": self._clock, "redos": list(map(asdict, self._log))}
                for key in _LOG_KEYS:
                    self._answers.put_note(key, log)
            if self._author:
                self._answers.put_note(self._horizon_key, {"horizon": self._horizon})
        self._index()

    def _load(self) -> None:
        log = self._answers.note(_LOG_KEYS[0]) or self._answers.note(_LOG_KEYS[1])
        self._log = [Redo(**fields) for fields in log.get("redos", [])]
        self._clock: int = log.get("clock", 0)
        # A job that shares its answers sees the others' redos only up to its own first run.
        earlier = self._answers.note(self._horizon_key)
        self._horizon: int = earlier["horizon"] if earlier else self._clock
        counts, has_run = self._answers.redos_of_format_2()
        is_first_sight = not earlier if self._author else not log
        if is_first_sight:
            self._horizon = 0 if has_run else self._clock
            self._append_format_2(counts)
        self._index()

    def _append_format_2(self, counts: dict[str, int]) -> None:
        for step, count in sorted(counts.items()):
            for draw in range(1, count + 1):
                self._append(Redo("format 2", step, draw=[draw]))

    def _append(self, redo: Redo) -> None:
        self._clock += 1
        redo.number = self._clock
        redo.author = self._author
        self._log.append(redo)

    def _index(self) -> None:
        labels = {signature: label for label, signature in self._signatures.items()}
        self._visible = [redo for redo in self._log if self._sees(redo.author, redo.number)]
        self._visible.sort(key=lambda redo: redo.flag != "format 2")
        for redo in self._visible:
            if redo.author != self._author:
                continue
            if present := [labels[each] for each in redo.signatures if each in labels]:
                redo.step = present[-1]
            elif redo.is_open and redo.step in self._signatures:
                redo.signatures.append(self._signatures[redo.step])
        self._without_step = [redo for redo in self._visible if redo.step and not redo.signatures]
        self._has_row_marks = any(redo.reach == "marked rows" for redo in self._visible)

    def _sees(self, author: str, number: int) -> bool:
        return author == self._author or number <= self._horizon

    def _covers(self, redo: Redo, step: str) -> bool:
        return redo.step is None or self._signatures.get(step) in redo.signatures

    def _has_label(self, redo: Redo, step: str) -> bool:
        return redo.author == self._author and redo.step == step

    def _undone_at(self, redo: Redo) -> int:
        times = [time for author, time in redo.undone.items() if self._sees(author, time)]
        return min(times, default=0)

    def _in_force(self) -> Iterator[Redo]:
        return (redo for redo in self._visible if not self._undone_at(redo))

    def _current(self, covering: Iterable[Redo]) -> Redo | None:
        """To undo a redo is to go back to before it, so those made in between go too."""
        current = None
        void_until = 0
        for redo in covering:
            if redo.number < void_until:
                continue
            if undone_at := self._undone_at(redo):
                void_until = undone_at
            else:
                current = redo
        return current

    def _marks(self, key: str) -> list[int]:
        return self._answers.note(key).get("redos", [])

    def _mark(self, key: str, row: str, numbers: list[int]) -> None:
        with self._answers.exclusive():
            self._answers.put_note(key, {"redos": [*self._marks(key), *numbers], "row": row})


def _row_key(row: str) -> str:
    return keys.digest(["redone row", row])


def _call_key(call: str) -> str:
    return keys.digest(["redone call", call])
