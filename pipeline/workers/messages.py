"""What passes between a run and its engine: commands one way, and events the other."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, fields
from itertools import starmap
from operator import attrgetter
from typing import Any

from pipeline.feedback.errors import PipelineError
from pipeline.records import Answer, Constraint, Model, Request, Usage

_ANSWER, _USAGE = (attrgetter(*(f.name for f in fields(kind))) for kind in (Answer, Usage))


@dataclass(frozen=True, slots=True)
class Submit:
    """Queues requests. Those that come together are grouped by their prefixes together."""

    requests: list[Request]


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Drops requests, running or queued, and the KV that is held for them or for answered ones.

    An answer that is already on its way may still arrive.
    """

    keys: list[str]


@dataclass(frozen=True, slots=True)
class Save:
    """Asks for what is written so far. It comes as unfinished answers, and then `Saved`."""


@dataclass(frozen=True, slots=True)
class Check:
    """Compiles a constraint for the next run of a resident engine. It may be `Refused`."""

    model: Model
    constraint: Constraint


Command = Submit | Withdraw | Save | Check


@dataclass(frozen=True, slots=True)
class Ready:
    """The model is loaded. Sent once, before any answer."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should be told."""

    text: str


@dataclass(frozen=True, slots=True)
class Restart:
    """An engine was lost. Its requests are submitted again, with nothing for the run to do."""

    reason: str


@dataclass(frozen=True, slots=True)
class Saved:
    """The unfinished answers that `Save` asked for have all been sent."""


@dataclass(frozen=True, slots=True)
class Refused:
    """A constraint that `Check` was given cannot be compiled. The engine goes on."""

    constraint: Constraint
    reason: str


Event = Answer | Ready | Notice | Restart | Saved | Refused


@dataclass(frozen=True, slots=True)
class Progress:
    """A child process's report to its supervisor. The first means that the model is loaded."""

    events: list[Answer | Notice]
    usage: Usage
    running: list[str]  # the suspects, should this be the last report


@dataclass(frozen=True, slots=True)
class Crash:
    """An exception that the engine did not expect."""

    summary: str
    traceback: str


@dataclass(frozen=True, slots=True)
class Exited:
    """The last message from a process."""


ChildMessage = Progress | Notice | Saved | Refused | Crash | PipelineError | Exited


def encode_progress(
    answers: list[Answer], notices: list[str], usage: Usage, running: list[str]
) -> bytes:
    """As plain tuples, since the model waits while this is pickled, and records pickle slowly."""
    return pickle.dumps((list(map(_ANSWER, answers)), notices, _USAGE(usage), running))


def decode(message: ChildMessage | tuple[Any, ...]) -> ChildMessage:
    if not isinstance(message, tuple):
        return message
    answers, notices, usage, running = message
    return Progress([*starmap(Answer, answers), *map(Notice, notices)], Usage(*usage), running)
