"""Gets a request answered by a server, through rate limits and faults, or says why it cannot."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic

import tenacity
from pydantic import ValidationError

from pipeline.feedback.notices import Tell, once_each
from pipeline.feedback.wording import duration
from pipeline.records import Answer, Message, Model, Request, Sampling, Score
from pipeline.servers import failures
from pipeline.servers.answers import NEEDS_LOGPROBS, answer_of
from pipeline.servers.bodies import body_of
from pipeline.servers.client import Client
from pipeline.servers.completions import ChatCompletion
from pipeline.servers.dialect import Dialect
from pipeline.servers.failures import Fault, NotFound, RateLimit, Refusal, Rejection, Unreachable
from pipeline.servers.keys import ApiKey

BACKOFF = tenacity.wait_exponential(0.5, max=15) + tenacity.wait_random(0, 0.25)
# Eight attempts take about 45 s. Three are enough if each had to time out.
PATIENCE = tenacity.stop_after_attempt(8) | (
    tenacity.stop_after_attempt(3) & tenacity.stop_after_delay(120)
)
ONCE_MORE = tenacity.stop_after_attempt(2)


class ServedModel:
    """Threads may share one. `sleep` raises when the run is ending."""

    def __init__(self, model: Model, tell: Tell, sleep: Callable[[float], None]) -> None:
        self._model, self._sleep = model, sleep
        self._client, self._dialect = Client(model, ApiKey(model)), Dialect()
        self._warn = once_each(lambda text: tell(f"The server at {model.host} {text}."))
        self._told: set[type] = set()
        self._resume_at = 0.0  # a rate limit holds back every thread

    def answer(self, request: Request) -> Answer:
        """Raises `RunError` if the server is of no use to any row."""
        try:
            return answer_of(request, self._complete(request), self._warn)
        except (Fault, NotFound, Refusal, Rejection) as failure:
            if isinstance(request, Score) and failure.mentions("logprobs"):
                raise failures.stop(self._model, failure, NEEDS_LOGPROBS) from None
            # Another run may find the server mended, or set up to take this.
            error, transient = f"the server {failure}", not isinstance(failure, Rejection)
            return Answer(request.key, finish_reason="error", error=error, transient=transient)
        except UnicodeEncodeError:
            error = "the prompt holds half a surrogate pair, which cannot be sent as UTF-8"
            return Answer(request.key, finish_reason="error", error=error)

    def close(self) -> None:
        self._client.close()

    def _complete(self, request: Request) -> ChatCompletion:
        try:
            return self._retrying(request, PATIENCE)
        except (Fault, NotFound, Unreachable) as failure:
            self._check_health(request, failure)
        try:
            return self._retrying(request, ONCE_MORE)  # the server may have only just come back
        except Unreachable as failure:
            raise self._outage(failure) from None

    def _check_health(self, request: Request, failure: failures.Failure) -> None:
        """A row is blamed only while the server answers the simplest request that there is."""
        hello = [Message(role="user", content="Hi")]
        sampling = Sampling(temperature=1, max_tokens=16)
        try:
            self._retrying(Request("", request.model, hello, sampling), ONCE_MORE)
        except failures.Failure:
            raise self._outage(failure) from None

    def _outage(self, failure: failures.Failure) -> Exception:
        if isinstance(failure, NotFound):
            advice = f"Check the name {self._model.name}, and model.url, which mostly ends in /v1."
        else:
            advice = "No row failed for that, and the same command resumes once it is back."
        return failures.stop(self._model, failure, advice)

    def _retrying(self, request: Request, stop: tenacity.stop.stop_base) -> ChatCompletion:
        """Rate limits are waited out inside each attempt, so no number of them is an outage."""
        retrying = partial(tenacity.Retrying, sleep=self._sleep, reraise=True)
        through_limits = retrying(
            retry=tenacity.retry_if_exception_type(RateLimit), wait=self._hold_back
        )
        through_faults = retrying(
            retry=tenacity.retry_if_exception_type((Fault, Unreachable)),
            wait=self._back_off,
            stop=stop,
        )
        return through_faults(through_limits, self._attempt, request)

    def _attempt(self, request: Request) -> ChatCompletion:
        self._sleep(0)
        while (left := self._resume_at - monotonic()) > 0:
            self._sleep(left)
        post = partial(self._client.post, seconds=request.model.timeout)
        reply = self._dialect.send(body_of(request), post)
        try:
            completion = ChatCompletion.model_validate_json(reply)
            if completion.choices[0].finish_reason not in ("error", "abort"):
                return completion
        except ValidationError:
            pass
        said = self._client.describe(reply.decode(errors="replace"))
        raise Fault(f"sent no whole chat completion ({said})")

    def _hold_back(self, state: tenacity.RetryCallState) -> float:
        failure = _failure_of(state)
        seconds = failure.retry_after or BACKOFF(state)
        self._resume_at = max(self._resume_at, monotonic() + seconds)
        return self._note(failure, seconds)

    def _back_off(self, state: tenacity.RetryCallState) -> float:
        failure = _failure_of(state)
        return self._note(failure, max(failure.retry_after or 0, BACKOFF(state)))

    def _note(self, failure: failures.Failure, seconds: float) -> float:
        """The user hears of the first of each kind."""
        if type(failure) not in self._told:
            self._told.add(type(failure))
            self._warn(f"{failure}. Trying again, first in {duration(seconds)}")
        return seconds


def _failure_of(state: tenacity.RetryCallState) -> failures.Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, failures.Failure)
    return failure
