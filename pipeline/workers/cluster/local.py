"""A Dask scheduler and workers on this machine, which open no port.

Whoever reaches a Dask process can run code in it, and every user of a machine can reach a port on
loopback. So these talk through Unix sockets, in a folder that only their user can enter.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Scheduler, Worker
from distributed.comm.core import Comm, CommClosedError, Connector, Listener
from distributed.comm.registry import Backend, backends
from distributed.comm.tcp import MAX_BUFFER_SIZE, TCP
from distributed.node import ServerNode
from tornado.iostream import IOStream
from tornado.netutil import add_accept_handler, bind_unix_socket

from pipeline.feedback.errors import RunError
from pipeline.system.children import ChildProcess

_PREFIX = "unix://"
_SCHEDULER = "scheduler"
_MAX_TEMPORARY_PATH = 70  # bytes. macOS allows a socket's whole path 103

_Handler = Callable[[Comm], Awaitable[None]]


@contextmanager
def local_cluster(
    workers: int, secrets: Sequence[str], sleep: Callable[[float], None]
) -> Iterator[str]:
    """Yields its address. Dask's LocalCluster would need a `__main__` guard in a user's script."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TEMPORARY_PATH:
        parent = "/tmp"
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        log = stack.enter_context((folder / "dask.log").open("wb"))

        def start(name: str) -> ChildProcess:
            arguments = ["-c", f"from {__name__} import main; main()", str(folder / name)]
            child = ChildProcess(arguments, log, secrets=secrets)
            stack.callback(child.close)
            return child

        scheduler = start(_SCHEDULER)
        for number in range(workers):
            start(f"local-{number}")
        while not (folder / _SCHEDULER).exists():
            if scheduler.process.poll() is not None:
                last = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
                raise RunError(f"A local Dask scheduler could not be started: {last}")
            sleep(0.05)
        yield f"{_PREFIX}{folder / _SCHEDULER}"


def main() -> None:
    """Runs the scheduler or a worker, as the name of the socket in its argument says."""
    # Dask logs that it cannot set TCP's options, for each connection.
    logging.getLogger("distributed.comm.tcp").setLevel(logging.CRITICAL)
    asyncio.run(_serve(Path(sys.argv.pop())))


async def _serve(path: Path) -> None:
    node: _Portless
    if path.name == _SCHEDULER:
        node = _LocalScheduler(protocol=_PREFIX, dashboard=False)
    else:
        scheduler = f"{_PREFIX}{path.with_name(_SCHEDULER)}"
        folder = str(path.parent)
        node = _LocalWorker(
            scheduler, name=path.name, nthreads=1, memory_limit=0, local_directory=folder
        )
    node.socket_path = path
    await node
    await node.finished()


class _Portless(ServerNode):
    socket_path: Path

    async def listen(self, *_: object, **options: object) -> None:
        await super().listen(f"{_PREFIX}{self.socket_path}", **options)

    def start_http_server(self, *_: object, **__: object) -> None:
        """Dask would serve status pages even with no dashboard."""


class _LocalScheduler(_Portless, Scheduler):
    pass


class _LocalWorker(_Portless, Worker):
    pass


class _UnixListener(Listener):
    prefix = _PREFIX

    def __init__(self, path: str, handler: _Handler, deserialize: bool) -> None:
        self._path = path
        self._handler = handler
        self._deserialize = deserialize
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    @property
    def listen_address(self) -> str:
        return _PREFIX + self._path

    @property
    def contact_address(self) -> str:
        return self.listen_address

    async def start(self) -> None:
        self._socket = bind_unix_socket(self._path)
        self._stop_accepting = add_accept_handler(self._socket, self._accept)

    def stop(self) -> None:
        if self._socket.fileno() >= 0:
            self._stop_accepting()
            self._socket.close()

    def _accept(self, connection: socket.socket, _: object) -> None:
        stream = IOStream(connection, max_buffer_size=MAX_BUFFER_SIZE)
        comm = TCP(stream, self.listen_address, _PREFIX, self._deserialize)
        task = asyncio.create_task(self._handle(comm))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, comm: Comm) -> None:
        with suppress(CommClosedError):
            await self.on_connection(comm)
            await self._handler(comm)


class _UnixConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **_: object) -> Comm:
        stream = IOStream(socket.socket(socket.AF_UNIX), max_buffer_size=MAX_BUFFER_SIZE)
        await stream.connect(address)
        return TCP(stream, _PREFIX, _PREFIX + address, deserialize)


class _UnixBackend(Backend):
    """Dask has no such transport, but its TCP framing works on any stream."""

    def get_connector(self) -> Connector:
        return _UnixConnector()

    def get_listener(
        self, loc: str, handle_comm: _Handler, deserialize: bool, **_: object
    ) -> Listener:
        return _UnixListener(loc, handle_comm, deserialize)

    def get_address_host(self, loc: str) -> str:
        return "localhost"

    def resolve_address(self, loc: str) -> str:
        return loc

    def get_local_address_for(self, loc: str) -> str:
        return loc


backends["unix"] = _UnixBackend()
