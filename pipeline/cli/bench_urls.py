"""The flags by which `pipeline bench` is given servers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from pipeline.cli import F
from pipeline.feedback.errors import JobError

if TYPE_CHECKING:
    from pipeline.commands.bench_servers import Server

_CONCURRENCY = 128  # each request holds a socket, and macOS allows a process 256 open files


def url_options(command: F) -> F:
    """As the parameters that `servers_of` takes."""
    options = [
        click.option(
            "--url",
            "urls",
            multiple=True,
            metavar="URL",
            help="Also time this OpenAI-compatible server, such as http://localhost:8000/v1. "
            "May be repeated.",
        ),
        click.option(
            "--url-model",
            "names",
            multiple=True,
            metavar="[URL=]NAME",
            help="What the server calls the job's model, if its list does not show that.",
        ),
        click.option(
            "--url-key-env",
            "variables",
            multiple=True,
            metavar="[URL=]VARIABLE",
            help="The environment variable that holds the server's API key.",
        ),
        click.option(
            "--url-concurrency",
            "concurrency",
            type=click.IntRange(1, 512),
            metavar="N",
            help=f"The most requests to a server at once; {_CONCURRENCY} by default.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def servers_of(
    urls: tuple[str, ...],
    names: tuple[str, ...],
    variables: tuple[str, ...],
    concurrency: int | None,
) -> list[Server]:
    """Raises `JobError`. No message quotes a flag, which may hold a password or a key."""
    from pipeline.commands.bench_servers import Server

    if not urls and (names or variables or concurrency):
        raise JobError("--url-model, --url-key-env and --url-concurrency need --url.")
    addresses = [_checked("--url", "url", url) for url in urls]
    if len(set(addresses)) < len(addresses):
        raise JobError("--url: one address is given twice.")
    names_at = _by_address("--url-model", names, addresses)
    variables_at = _by_address("--url-key-env", variables, addresses)
    servers = []
    for url in addresses:
        if len(variables_at[url]) > 1:
            raise JobError(f"--url-key-env is given twice for {url}.")
        checked = [_checked("--url-key-env", "key_env", each) for each in variables_at[url]]
        key_env = checked[0] if checked else None
        servers.append(Server(url, names_at[url], key_env, concurrency or _CONCURRENCY))
    return servers


def _by_address(flag: str, values: tuple[str, ...], addresses: list[str]) -> dict[str, list[str]]:
    """Among several servers none is guessed at, so that no key goes to the wrong one."""
    found: dict[str, list[str]] = {url: [] for url in addresses}
    for given in values:
        if re.match("https?://", given):
            url, _, value = given.partition("=")
            url = _checked(flag, "url", url)
        elif len(addresses) == 1:
            url = addresses[0]
            value = given
        else:
            raise JobError(f"{flag}: say which server this is for, as in {addresses[0]}=NAME")
        if url not in found:
            raise JobError(f"{flag}: {url} is not given as a --url.")
        if not value:
            raise JobError(f"{flag}: expected a name, as in {url}=NAME")
        found[url].append(value)
    return found


def _checked(flag: str, key: str, value: str) -> str:
    """By the rules of that key under a job's `model`."""
    from pydantic import ValidationError

    from pipeline.job.generation import ModelSpec

    try:
        return getattr(ModelSpec.model_validate({key: value}), key)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise JobError(f"{flag}: {message.replace('key_env', '--url-key-env')}") from None
