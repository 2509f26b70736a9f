"""Reaches a Dask scheduler, after starting one on this machine if the job asks for that."""

from __future__ import annotations

import json
import logging
import re
import ssl
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client, Security

from pipeline.feedback.errors import JobError, RunError
from pipeline.job import Cluster, Tls
from pipeline.system.children import ChildProcess

CONNECT_SECONDS = 10
PORT = 8786  # Dask's default
ADDRESS = re.compile(
    r"((?P<scheme>tcp|tls)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?/?"
)
# Whoever reaches these ports can run code. Dask serves HTTP even with no dashboard.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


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
            client = _client(_start_local(cluster.workers, secrets, stack, sleep), None)
        else:
            client = _client(cluster.address or "", cluster.tls)
        try:
            yield client
        finally:
            with suppress(OSError):
                client.close(timeout=0.5)


def _client(address: str, tls: Tls | None) -> Client:
    found = ADDRESS.fullmatch(address.strip())
    if not found or int(found["port"] or PORT) > 65535 or (tls and found["scheme"] == "tcp"):
        example = f"{'tls' if tls else 'tcp'}://host:{PORT}"
        raise JobError(f"run.cluster: expected an address such as {example}, not {address}")
    scheme = found["scheme"] or ("tls" if tls else "tcp")
    address = f"{scheme}://{found['host']}:{found['port'] or PORT}"
    security = _security(tls) if scheme == "tls" else None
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


def _start_local(
    workers: int, secrets: Sequence[str], stack: ExitStack, sleep: Callable[[float], None]
) -> str:
    """Dask's LocalCluster would need a `__main__` guard in the user's script."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    log = stack.enter_context((folder / "dask.log").open("wb"))
    contact = folder / "scheduler.json"

    def start(command: str, *options: str) -> ChildProcess:
        arguments = ["-m", "dask", command, *LOOPBACK, "--scheduler-file", str(contact), *options]
        started = ChildProcess(arguments, log, secrets=secrets)
        stack.callback(started.close)
        return started

    scheduler = start("scheduler", "--port", "0")
    start(
        "worker",
        *("--nworkers", str(workers), "--name", "local", "--nthreads", "1"),
        *("--memory-limit", "0", "--local-directory", str(folder)),
    )
    while scheduler.process.poll() is None:
        with suppress(OSError, ValueError):  # it is not written yet
            return json.loads(contact.read_text())["address"]
        sleep(0.05)
    last = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
    raise RunError(f"A local Dask scheduler could not be started: {last}")
