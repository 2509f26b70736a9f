"""Keeps a job on the model that its server's replies named first.

Answers are stored under the name that the job asks for. Some servers answer to any name with
whichever model is loaded, and a service may move a name to newer weights.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.records import Model
from pipeline.servers import failures
from pipeline.servers.differences import Router, rows
from pipeline.store import Answers

_DATE = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|\d{4})$")


class ServedStep(NamedTuple):
    label: str
    model: Model
    key: str  # a hash that changes when none of the step's stored answers is used any more


class ServedNames:
    def __init__(self, steps: Iterable[ServedStep], answers: Answers) -> None:
        self._steps = list(steps)
        self._answers = answers
        self._checked: set[tuple[str, str]] = set()

    def check(self, model: Model, served_by: str) -> None:
        """Raises `RunError` if the stored answers of a step that asks this model are another's."""
        if (model.name, served_by) in self._checked or _may_vary(model):
            return
        steps = [step for step in self._steps if step.model.name == model.name]
        earlier = {step: self._answers.served_by(step.key) or served_by for step in steps}
        if stale := [step for step in steps if not _is_same(earlier[step], served_by)]:
            redo = " ".join(dict.fromkeys(f"--redo {step.label}" for step in stale))
            raise failures.stop(
                model,
                f"now answers with {served_by:.200}, and the stored answers are from "
                f"{earlier[stale[0]]:.200}",
                f"Serve that one again, or ask anew for every row with {redo} or --fresh. "
                "If they are one model, or are meant to be mixed, set model.may_vary: true.",
            )
        for step in steps:
            # The longer name may have a date, by which a later snapshot is told apart.
            self._answers.pin_served_by(step.key, max(earlier[step], served_by, key=len))
        self._checked.add((model.name, served_by))


def _may_vary(model: Model) -> bool:
    is_router = any(re.search(row.pattern, model.name, re.IGNORECASE) for row in rows(Router))
    return model.may_vary or is_router


def _is_same(one: str, other: str) -> bool:
    """An alias stands for any of its dated snapshots, but two snapshots are different models."""
    one = _plain(one)
    other = _plain(other)
    return one in (other, _DATE.sub("", other)) or other == _DATE.sub("", one)


def _plain(name: str) -> str:
    """A GGUF file is the same in another folder. Other names, such as run-1/final, need theirs."""
    name = name.lower()
    if name.endswith(".gguf"):
        return re.split(r"[/\\]", name)[-1].removesuffix(".gguf")
    return name.removesuffix(":latest")
