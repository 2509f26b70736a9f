"""One HTTP connection, on which a whole exchange has a time limit."""

from __future__ import annotations

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx2

CONNECT_SECONDS = 10.0


class Connection:
    """httpx limits each read, which a reply that trickles never exceeds. So when the time is up,
    a timer shuts the socket down. One thread at a time may use it.
    """

    def __init__(self, certificates: ssl.SSLContext, uses_proxy: bool) -> None:
        self._http = httpx2.Client(verify=certificates, trust_env=uses_proxy)
        self._socket: socket.socket | None = None
        self._is_late = False

    @contextmanager
    def exchange(self, request: httpx2.Request, seconds: float) -> Iterator[httpx2.Response]:
        """Gives a response whose body is yet to be read. Raises `TimeoutError` or httpx's own."""
        request.extensions["timeout"] = httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict()
        request.extensions["trace"] = self._note_socket
        self._is_late = False
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._hang_up)
        timer.daemon = True
        timer.start()
        try:
            with closing(self._http.send(request, stream=True, follow_redirects=False)) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise  # the server is unreachable, however long it took to find that out
        except httpx2.HTTPError:
            if not self._is_late:
                raise
        finally:
            timer.cancel()
            timer.join()  # or it might cut the next exchange
            self._http.cookies.clear()  # none is sent back, so they would only pile up
        if self._is_late:  # also with no error, since a body may end where its connection does
            raise TimeoutError

    def close(self) -> None:
        self._http.close()

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
            if self._is_late:
                self._hang_up()

    def _hang_up(self) -> None:
        self._is_late = True
        if self._socket:
            with suppress(OSError):  # it is closed already
                # A TLS socket's own method would drop its state under the thread that is reading.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
