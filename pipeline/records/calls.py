"""All that a step can yield, and all that it can be sent back."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.records.invocations import Invocation, Returned
from pipeline.records.requests import Answer, Request, Score

Call = Request | Score | Invocation


@dataclass(frozen=True, slots=True)
class Lookup:
    """Asks for a request's stored answer, without generating one. It may be `is_missing`."""

    request: Request


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The result of a call that this command does not make, as `export` asks no model."""

    key: str


Result = Answer | Returned | Unavailable
