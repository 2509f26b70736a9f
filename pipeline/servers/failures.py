"""The ways in which a request gets no answer, told apart by what should be done next."""

from __future__ import annotations

import re

from pipeline.feedback.errors import RunError
from pipeline.records import Model
from pipeline.records.requests import TimedModel


class Failure(Exception):
    """Its text completes "the server ...", and holds no key."""

    def __init__(self, text: str, retry_after: float | None = None) -> None:
        super().__init__(text)
        self.retry_after = retry_after

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, str(self), re.IGNORECASE))

    def advice(self, model: Model) -> str:
        """Says what to do if this stops the run."""
        return "No row failed for that, and the same command resumes once it is back."


class RateLimit(Failure):
    """The server is well, and wants fewer requests in a minute."""


class Crowded(Failure):
    """The requests that are open do not fit in the server's context together."""


class Unreachable(Failure):
    """The server is down or overloaded."""


class RowFailure(Failure):
    """The row fails, and the others go on."""


class Refusal(RowFailure):
    """The server will not take this request as it is, though one set up otherwise might."""


class Rejection(RowFailure):
    """The prompt itself is at fault, so asking again would not help."""


class NoLogprobs(Rejection):
    """The reply lacks the log probabilities that were asked for, or they are malformed."""


class Interruption(RowFailure):
    """The server replied, but does not say that the model finished."""


class Doubtful(RowFailure):
    """Either the row or the server is at fault. A request that no server refuses shows which."""


class Fault(Doubtful):
    """The server broke or was too slow. It may be failing, or this request may break it."""


class TooLarge(Doubtful):
    """The reply was cut off. It is not asked for many times, since it may be paid for."""

    def advice(self, model: Model) -> str:
        return "Check that model.url is a chat server's. No row failed for that."


class NotFound(Doubtful):
    """The address or the name is wrong, unless this is a chat template's error."""

    def advice(self, model: Model) -> str:
        return f"Check the name {model.name}, and model.url, which mostly ends in /v1."


class Forbidden(Doubtful):
    """The key has no access, unless a filter has blocked this row."""

    def advice(self, model: Model) -> str:
        return _about_the_key(model)


class Fatal(Failure):
    """No request can succeed, so the run stops at once."""


class BadKey(Fatal):
    def advice(self, model: Model) -> str:
        return _about_the_key(model)


class NoCredit(Fatal):
    def advice(self, model: Model) -> str:
        return "Add credit to the key's account."


class UnknownModel(Fatal):
    def advice(self, model: Model) -> str:
        return f"Check that it has a model named {model.name}."


class WrongAddress(Fatal):
    def advice(self, model: Model) -> str:
        return "Check model.url. No redirect is followed."


def of_status(status: int) -> type[Failure]:
    """Gives what a status means, unless the words that come with it say otherwise."""
    match status:
        case 401:
            return BadKey
        case 402:
            return NoCredit
        case 403:
            return Forbidden
        case 404:
            return NotFound
        case 405 | 501:
            return WrongAddress
        case 408 | 409 | 425:
            return Unreachable
        case 429:
            return RateLimit
        case 500 | 504:
            return Fault
    if status < 400:
        return WrongAddress
    return Refusal if status < 500 else Unreachable


def stop(model: Model, what: object, advice: str) -> RunError:
    return RunError(f"The server at {model.url} {what}. {advice}")


def stop_at(model: Model, failure: Failure) -> RunError:
    is_timed = isinstance(model, TimedModel)
    return stop(model, failure, _about_flags(model, failure) if is_timed else failure.advice(model))


def _about_flags(model: Model, failure: Failure) -> str:
    """A timed server is given by flags, not by a job's keys, and there is no run to resume."""
    match failure:
        case BadKey() | Forbidden() if not model.key_env:
            return "If it needs a key, name its variable in --url-key-env."
        case BadKey() | Forbidden() | NoCredit():
            return failure.advice(model)
        case UnknownModel():
            return "Give its name for the model in --url-model."
        case WrongAddress():
            return "Check --url. No redirect is followed."
        case Unreachable() | RateLimit() | Crowded():
            return "Check that it is running and idle."
    return "Check --url, which mostly ends in /v1, and the model's name, which --url-model sets."


def _about_the_key(model: Model) -> str:
    if model.key_env:
        return f"Check the key in {model.key_env}."
    return "If it needs a key, name its variable in model.key_env."
