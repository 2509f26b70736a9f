"""The two places where a call can run: a worker process, or a thread for what exists only here."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Protocol

from pipeline.records import values
from pipeline.records.calls import Code, FileNews, Layers, common_layers, merged
from pipeline.records.values import Columns
from pipeline.system.children import ConnectedChild, describe_exit, was_killed
from pipeline.usercode.calling import Action, CallReply, perform
from pipeline.usercode.file_watch import FileWatch

EXIT_SECONDS = 1.0  # for an idle process to flush its files


class Died(Exception):
    """The process ended during a call."""

    def __init__(self, code: int) -> None:
        super().__init__(f"its process ended ({describe_exit(code)})")
        self.was_killed = was_killed(code)


class Interpreter(Protocol):
    """Makes one call at a time."""

    files: FileNews  # gathered until they are taken

    def send(self, action: Action, code: Code, layers: Layers) -> None:
        """The first action for each code is to load it."""

    def receive(self, timeout: float) -> CallReply | None:
        """None if the call goes on. Raises `Died` or `KeyboardInterrupt`."""

    def close(self, idle: bool) -> None: ...


def start(code: Code) -> Interpreter:
    return _WorkerProcess(code) if code.live is None else _WorkerThread(code)


class _WorkerProcess:
    def __init__(self, code: Code) -> None:
        self.files: FileNews = {}
        self._sent: Layers = ()
        self._child = ConnectedChild("pipeline.usercode.child", subprocess.PIPE, "-u")
        self._connection = self._child.connection
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        with suppress(OSError):  # `receive` says why
            self._connection.send((code.folder, code.output, sys.path, sys.argv))

    def send(self, action: Action, code: Code, layers: Layers) -> None:
        same, self._sent = common_layers(self._sent, layers), layers
        named = code.reference, code.source if action == "load" else None
        with suppress(OSError):
            self._connection.send_bytes(values.dumps([action, *named, same, layers[same:]]))

    def receive(self, timeout: float) -> CallReply | None:
        process = self._child.process
        try:
            if self._connection.poll(timeout):
                reply, files = self._connection.recv()
                self.files |= files
                return CallReply(*reply)
            if process.poll() is None:
                return None
        except (EOFError, OSError):
            self._wait()
        raise Died(process.returncode or 0)

    def close(self, idle: bool) -> None:
        self._connection.close()
        if idle:
            self._wait()
        self._child.close()
        self._relay.join(0.2)

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(EXIT_SECONDS)

    def _relay_output(self) -> None:
        """Through here, a `print` cannot spoil `--json`, or fail because the terminal closed."""
        assert self._child.process.stdout
        with self._child.process.stdout as output:
            while line := output.readline(65536):
                with suppress(OSError, ValueError, AttributeError):
                    sys.stderr.write(line.decode(errors="replace"))


class _WorkerThread:
    """A call that is given up on cannot be stopped. It runs on, and its result is dropped."""

    def __init__(self, code: Code) -> None:
        self.files: FileNews = {}
        self._watch = FileWatch(code.folder, code.output)
        self._calls: SimpleQueue[tuple[object, str, Action, Columns] | None] = SimpleQueue()
        self._replies: SimpleQueue[CallReply | None] = SimpleQueue()
        # During `os.system` this whole process ignores Ctrl-C. Another one in its group does not.
        self._witness = subprocess.Popen(
            ["/bin/cat"], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, action: Action, code: Code, layers: Layers) -> None:
        if action == "load" and isinstance(code.live, FunctionType):
            self._watch.note_names_in(code.live.__code__)
        self._calls.put((code.live, code.reference, action, merged(layers)))

    def receive(self, timeout: float) -> CallReply | None:
        try:
            if (reply := self._replies.get(timeout=timeout)) is None:
                raise KeyboardInterrupt
        except Empty:
            reply = None
        if not self._witness_answers() and self._witness.wait() == -signal.SIGINT:
            raise KeyboardInterrupt
        return reply

    def close(self, idle: bool) -> None:
        self._calls.put(None)
        with self._witness:
            self._witness.kill()

    def _witness_answers(self) -> bool:
        assert self._witness.stdin and self._witness.stdout
        with suppress(BrokenPipeError):
            self._witness.stdin.write(b".")
        return bool(self._witness.stdout.read(1))

    def _serve(self) -> None:
        self._watch.watch_this_thread()
        try:
            while call := self._calls.get():
                reply = perform(*call)
                self.files |= self._watch.take_news()
                self._replies.put(reply)
        except KeyboardInterrupt:
            self._replies.put(None)
