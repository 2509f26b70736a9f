"""One HTTP request at a time, through the `openai` client, which is kept from the environment."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

import httpx2
import openai
from pydantic import ValidationError

from pipeline.feedback.wording import duration
from pipeline.records import Model
from pipeline.records.model import TimedModel
from pipeline.records.values import Columns, Value, abridged, to_json
from pipeline.servers import failures
from pipeline.servers.completions import ChatCompletion, ModelList
from pipeline.servers.dialect import failure_of
from pipeline.servers.keys import ApiKey

CONNECT_SECONDS = 10.0
_LONGEST_WAIT = 24 * 3600.0
_LONGEST_MESSAGE = 400


class Client:
    """Threads may share one."""

    def __init__(self, model: Model, key: ApiKey) -> None:
        self._key = key
        self._limit_name = "its time limit" if isinstance(model, TimedModel) else "model.timeout"
        http = httpx2.Client(
            follow_redirects=False,
            # A proxy would read a plain request, key and all. Of HTTPS it sees only a tunnel.
            trust_env=httpx2.URL(model.url or "").scheme == "https",
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [self._replace_headers]},
        )
        self._openai = openai.OpenAI(
            base_url=model.url, api_key="replaced", max_retries=0, http_client=http
        )

    def complete(self, body: Columns, seconds: float) -> ChatCompletion:
        """Raises `Failure`."""
        reply = self._request(partial(self._openai.post, "/chat/completions", body=body), seconds)
        with suppress(ValidationError):
            return ChatCompletion.model_validate_json(reply)
        text = reply.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            match json.loads(text):
                # A proxy that has sent its 200 can report a later error only in the body.
                case {"error": {"code": int(status)}} if 400 <= status < 600:
                    raise failure_of(status, self._describe(text))
        raise failures.Fault(f"sent no whole chat completion ({self._describe(text)})")

    def model_names(self, seconds: float) -> list[str]:
        """Empty if the reply is no list of models. Raises `Failure`."""
        reply = self._request(partial(self._openai.get, "/models"), seconds)
        with suppress(ValidationError):
            return [model.id for model in ModelList.model_validate_json(reply).data]
        return []

    def close(self) -> None:
        self._openai.close()

    def _request(self, send: Callable[..., bytes], seconds: float) -> bytes:
        limit = seconds if math.isfinite(seconds) else None
        timeout = httpx2.Timeout(limit, connect=CONNECT_SECONDS)
        failure: Exception
        try:
            reply = send(cast_to=bytes, options={"timeout": timeout})
        except openai.APIStatusError as error:
            response = error.response
            message = self._describe(response.headers.get("location") or response.text)
            wait = _retry_after(response.headers)
            failure = failure_of(response.status_code, message, wait)
        except openai.APIConnectionError as error:
            failure = self._of_connection(error.__cause__ or error, seconds)
        else:
            return self._key.out_of_reply(reply)
        raise failure  # out here, so that it carries no exception that quotes the key

    def _describe(self, body: str) -> str:
        """What a reply that is no answer says, fit to be shown."""
        with suppress(ValueError, RecursionError):
            body = _message_in(json.loads(body))
        return abridged(" ".join(self._key.out_of_error(body).split()), _LONGEST_MESSAGE)

    def _of_connection(self, error: BaseException, seconds: float) -> failures.Failure:
        if isinstance(error, httpx2.ReadTimeout):
            return failures.Fault(f"gave no reply within {self._limit_name} ({duration(seconds)})")
        cause = self._describe(str(error) or type(error).__name__)
        return failures.Unreachable(f"could not be reached ({cause})")

    def _replace_headers(self, request: httpx2.Request) -> None:
        """`openai` takes keys and other headers from OPENAI_* variables, for any server."""
        of_body = ("Content-Length", "Content-Type")
        own = {name: request.headers[name] for name in of_body if name in request.headers}
        own |= {"Host": request.url.netloc.decode(), "User-Agent": self._openai.user_agent}
        request.headers = httpx2.Headers(
            {"Accept": "application/json", **own, **self._key.headers()}
        )


def _message_in(error: Value) -> str:
    match error:
        case [dict(only)]:
            return _message_in(only)
        case {"error": {"message": str(text), "metadata": {"raw": str(upstream)}}}:
            return f"{text}: {upstream}"
        case {"error": {"message": str(text), "code": str(code)}}:
            return f"{code}: {text}"
        case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
            return text
    return to_json(error)


def _retry_after(headers: httpx2.Headers) -> float | None:
    """The standard header holds seconds or a date. OpenAI adds one in milliseconds."""
    for name, read in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError):
            if (seconds := read(headers[name])) >= 0:
                return min(seconds, _LONGEST_WAIT)
    return None
