"""Reaches a Dask scheduler, after starting one on this machine if the job asks for that."""

from __future__ import annotations

import logging
import re
import ssl
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client, Security

from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Cluster, Tls
from pipeline.workers.cluster.local import local_cluster

CONNECT_SECONDS = 10
PORT = 8786  # Dask's default
ADDRESS = re.compile(
    r"((?P<scheme>tcp|tls)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?/?"
)


@contextmanager
def connect(
    cluster: Cluster, secrets: Sequence[str], sleep: Callable[[float], None]
) -> Iterator[Client]:
    """`sleep` may raise, to give up on a start."""
    # Dask prints a traceback for each broken connection, where the user gets one line from us.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    with ExitStack() as stack:
        if cluster.workers:
            address = stack.enter_context(local_cluster(cluster.workers, secrets, sleep))
            client = _client(address, None)
        else:
            address = _full_address(cluster.address or "", cluster.tls)
            client = _client(address, cluster.tls)
        try:
            yield client
        finally:
            with suppress(OSError):
                client.close(timeout=0.5)


def _full_address(address: str, tls: Tls | None) -> str:
    found = ADDRESS.fullmatch(address.strip())
    if not found or int(found["port"] or PORT) > 65535 or (tls and found["scheme"] == "tcp"):
        example = f"{'tls' if tls else 'tcp'}://host:{PORT}"
        raise JobError(f"run.cluster: expected an address such as {example}, not {address}")
    scheme = found["scheme"] or ("tls" if tls else "tcp")
    return f"{scheme}://{found['host']}:{found['port'] or PORT}"


def _client(address: str, tls: Tls | None) -> Client:
    security = _security(tls) if address.startswith("tls:") else None
    try:
        return Client(address, security=security, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        advice = (
            "and that one authority signed its certificate and ours"
            if security
            else "and whether it needs run.cluster.tls"
        )
        if sys.platform == "darwin" and "No route to host" in str(cause):
            advice = "and whether macOS keeps this program off the local network"
        raise RunError(
            f"The Dask scheduler at {address} could not be reached ({str(cause) or 'no answer'}). "
            f"Check that `dask scheduler` runs there, {advice}."
        ) from error


def _security(tls: Tls | None) -> Security:
    """From the job's files, or else from Dask's own configuration."""
    files = {}
    if tls:
        given = {"tls_ca_file": tls.ca, "tls_client_cert": tls.cert, "tls_client_key": tls.key}
        files = {name: str(path) for name, path in given.items() if path}
    if missing := [path for path in files.values() if not Path(path).is_file()]:
        raise JobError(f"run.cluster.tls: there is no file {missing[0]}.")
    security = Security(require_encryption=True, **files)
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except (ssl.SSLError, OSError) as error:
        raise JobError(f"run.cluster.tls: a file is not the PEM it should be: {error}") from error
    if context is None:
        raise JobError("A tls:// address needs the files ca, cert and key under run.cluster.tls.")
    return security
