"""The first words with a server that is to be timed. Nothing is retried, so bad news is quick."""

from __future__ import annotations

from contextlib import closing
from functools import partial

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import public_name
from pipeline.records import Request
from pipeline.records.requests import TimedModel
from pipeline.servers import failures
from pipeline.servers.bodies import body_of
from pipeline.servers.client import Client
from pipeline.servers.dialect import Dialect
from pipeline.servers.keys import ApiKey
from pipeline.servers.probes import greeting

LIST_SECONDS = 10.0
LOAD_SECONDS = 300.0  # some servers load a model at its first request
_NAMES_SHOWN = 12


def find_names(server: TimedModel, own_names: list[str]) -> list[str]:
    """What the server calls each of the job's models. Raises `JobError` or `RunError`."""
    with closing(Client(server, ApiKey(server))) as client:
        try:
            listed = client.model_names(LIST_SECONDS)
        except (failures.Unreachable, failures.Fault, failures.BadKey) as failure:
            raise failures.stop_at(server, failure) from None
        except failures.Failure:  # a server need not have a list
            listed = []
    if len(listed) == len(own_names) == 1:
        return listed
    return [_name_among(listed, name, server) for name in own_names]


def _name_among(listed: list[str], name: str, server: TimedModel) -> str:
    if name in listed:
        return name
    if not listed:
        return public_name(name)
    alike = [each for each in listed if _without_owner(each) == _without_owner(name)]
    if len(alike) == 1:
        return alike[0]
    shown = ", ".join(listed[:_NAMES_SHOWN]) + (", ..." if listed[_NAMES_SHOWN:] else "")
    raise JobError(
        f"The server at {server.url} has no model named {name}. It lists {shown}. "
        "Say which to time with --url-model."
    )


def _without_owner(name: str) -> str:
    return name.rpartition("/")[2].lower()


def greet(model: TimedModel) -> None:
    """Raises `RunError` unless the server answers for this model."""
    request = greeting(Request("", model, []))
    with closing(Client(model, ApiKey(model))) as client:
        post = partial(client.complete, seconds=LOAD_SECONDS)
        try:
            Dialect(lambda notice: None).send(request, body_of(request), post)
        except failures.Failure as failure:
            raise failures.stop_at(model, failure) from None
