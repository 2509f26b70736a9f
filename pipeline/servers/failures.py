"""The ways in which a request gets no answer, told apart by what should be done next."""

from __future__ import annotations

import re

from pipeline.feedback.errors import RunError
from pipeline.records import Model

# Statuses do not tell these apart, and no two servers word them alike.
_ABOUT_THE_PROMPT = (
    r"context[ _](length|size|window)|too (long|many tokens)|content[ _](filter|policy|management)"
)
_UNKNOWN_MODEL = (
    r"model_not_found|(unknown|invalid|no such) model|not a valid model"
    r"|\bmodel\b.{0,200}(not found|not exist)"
)
_BAD_KEY = (
    r"(invalid|incorrect|missing)[ _]api[ _]key|api[ _]key[ _](is )?(invalid|not valid|expired)"
)
_NO_CREDIT = r"insufficient_quota|credit balance"


class Failure(Exception):
    """Its text completes "the server ...", and holds no key."""

    def __init__(self, text: str, retry_after: float | None = None) -> None:
        super().__init__(text)
        self.retry_after = retry_after

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, str(self), re.IGNORECASE))


class RateLimit(Failure):
    """The server is well, and wants fewer requests."""


class Unreachable(Failure):
    """The server is down or overloaded."""


class Fault(Failure):
    """The server broke or was too slow. It may be failing, or this request may break it."""


class Refusal(Failure):
    """The server will not take this request as it is."""


class Rejection(Failure):
    """The prompt itself is at fault, so asking again would not help."""


class NotFound(Failure):
    """A wrong address or name, unless it is mlx_lm.server's word for a chat template's error."""


def of_status(
    model: Model, status: int, message: str, retry_after: float | None
) -> Failure | RunError:
    said = Failure(f"answered {status}{f' ({message})' if message else ''}")
    text = str(said)
    if status == 402 or said.mentions(_NO_CREDIT):
        return stop(model, text, "Add credit to the key's account.")
    if status == 429:
        # OpenAI says so of a request that is larger than a whole minute's allowance.
        is_hopeless = said.mentions("request too large")
        return Refusal(text) if is_hopeless else RateLimit(text, retry_after)
    if status in (500, 504):
        return Fault(text, retry_after)
    if status in (408, 409, 425) or status > 501:
        return Unreachable(text, retry_after)
    if status < 400 or status in (405, 501):
        return stop(model, text, "Check model.url. No redirect is followed.")
    if status != 401 and said.mentions(_ABOUT_THE_PROMPT):
        return Rejection(text)
    if status in (401, 403) or said.mentions(_BAD_KEY):
        if model.key_env:
            return stop(model, text, f"Check the key in {model.key_env}.")
        return stop(model, text, "If it needs a key, name its variable in model.key_env.")
    if said.mentions(_UNKNOWN_MODEL):
        return stop(model, text, f"Check that it has a model named {model.name}.")
    return NotFound(text) if status == 404 else Refusal(text)


def stop(model: Model, what: object, advice: str) -> RunError:
    return RunError(f"The server at {model.url} {what}. {advice}")
