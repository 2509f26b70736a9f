"""Calls the user's code within a time limit: in a child, or in a thread if it exists only here."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Protocol

from pipeline.feedback.wording import duration
from pipeline.records import values
from pipeline.records.calls import (
    Code,
    Embed,
    FileNews,
    Invocation,
    Layers,
    Returned,
    ToolInvocation,
    Validation,
    common_layers,
    merged,
)
from pipeline.system.children import MOST_ATTEMPTS, ConnectedChild, Died, Stopwatch, print_line
from pipeline.system.threads import Closed
from pipeline.usercode.calling import Action, CallReply, Target
from pipeline.usercode.file_watch import FileWatch

DEFAULT_TIMEOUT = 600.0
_POLL_SECONDS = 0.05


class _Loading(Invocation):
    """Imports the code."""


class Inspection(Invocation):
    """Asks what the code is."""


class ToolInspection(Invocation):
    """Asks how a model would call it."""


_ACTIONS: dict[type[Invocation], Action] = {
    Invocation: "call",
    Embed: "call",
    Validation: "validate",
    ToolInvocation: "call tool",
    _Loading: "load",
    Inspection: "inspect",
    ToolInspection: "inspect tool",
}


class Caller:
    """Makes one call at a time, in an interpreter that it replaces when that is lost or hung."""

    def __init__(self, is_ending: Callable[[], bool]) -> None:
        self.slowest = 0.0  # seconds, among the calls that ended by themselves
        self._is_ending = is_ending
        self._interpreter: _Interpreter | None = None
        self._loaded: set[Code] = set()
        self._waiting: set[str] = set()  # the keys at which the interpreter holds generators
        self._is_idle = True

    def call(self, call: Invocation, timeout: float) -> Returned:
        """Raises `Closed` once the run is ending."""
        for _ in range(MOST_ATTEMPTS):
            result = self._attempt(call, timeout)
            if not result.transient:
                break
        return result

    def close(self) -> None:
        if self._interpreter:
            self._interpreter.close(self._is_idle)
        self._interpreter = None
        self._loaded = set()
        self._waiting = set()

    def _attempt(self, call: Invocation, timeout: float) -> Returned:
        interpreter = self._interpreter or _start(call.code)
        self._interpreter = interpreter
        if call.code not in self._loaded:
            self._loaded.add(call.code)
            # Importing is not part of a call's time.
            loading = _Loading(call.key, call.code, [call.code.options or {}])
            loaded = self._exchange(interpreter, loading, DEFAULT_TIMEOUT)
            if loaded.error is not None:
                self.close()
                # Only the inspection before a run has no key. If that loaded it, a later run may.
                return replace(loaded, transient=loaded.transient or bool(call.key))
        result = self._exchange(interpreter, call, timeout * self._stretches(call))
        if result.kind == "asked":
            self._waiting.add(call.key)
        # An inspection is not stored, so what it read goes with the first result.
        if call.key and interpreter.files:
            result = replace(result, files=interpreter.files)
            interpreter.files = {}
        if not self._is_idle:
            self.close()
        return result

    def _stretches(self, call: Invocation) -> int:
        """A generator that is not waiting here must first be run again through its earlier ones."""
        if not call.stretch:
            return 1
        self._waiting.difference_update(call.stretch["abandoned"])
        if call.stretch["after"] in self._waiting:
            self._waiting.remove(call.stretch["after"])
            return 1
        return 1 + len(call.stretch["history"])

    def _exchange(self, interpreter: _Interpreter, call: Invocation, timeout: float) -> Returned:
        action = "call and track" if call.tracks_reads else _ACTIONS[type(call)]
        interpreter.send(action, call)
        self._is_idle = False
        stopwatch = Stopwatch(_POLL_SECONDS)
        reference = call.code.reference
        result = None
        while result is None:
            try:
                reply = interpreter.receive(_POLL_SECONDS)
            except Died as died:
                error = f"{reference}: its process ended ({died})"
                result = Returned(call.key, error=error, transient=died.was_killed)
            else:
                if reply:
                    self._is_idle = True
                    if action != "load":
                        self.slowest = max(self.slowest, stopwatch.read())
                    value = json.loads(reply.json)
                    result = Returned(
                        call.key,
                        value,
                        reply.error,
                        reads=reply.reads,
                        kind=reply.kind,
                        images=reply.images,
                    )
                elif stopwatch.read() > timeout:
                    error = f"{reference} took more than its timeout of {duration(timeout)}"
                    result = Returned(call.key, error=error, timed_out=timeout)
            if self._is_ending():  # what the call returned may be the work of the same signal
                raise Closed
        return result


class _Interpreter(Protocol):
    """Makes one call at a time."""

    files: FileNews  # gathered until they are taken

    def send(self, action: Action, call: Invocation) -> None:
        """The first action for each code is to load it."""

    def receive(self, timeout: float) -> CallReply | None:
        """None if the call goes on. Raises `Died` or `KeyboardInterrupt`."""

    def close(self, idle: bool) -> None: ...


def _start(code: Code) -> _Interpreter:
    return _ChildInterpreter(code) if code.live is None else _ThreadInterpreter(code)


class _ChildInterpreter:
    def __init__(self, code: Code) -> None:
        self.files: FileNews = {}
        self._sent: Layers = ()
        self._child = ConnectedChild("pipeline.usercode.child", print_line)
        self._child.send((code.folder, code.outputs, sys.path, sys.argv))

    def send(self, action: Action, call: Invocation) -> None:
        code = call.code
        same = common_layers(self._sent, call.layers)
        self._sent = call.layers
        source = code.source if action == "load" else None
        message = [action, code.reference, source, same, call.layers[same:], call.stretch]
        self._child.send(values.dumps(message))

    def receive(self, timeout: float) -> CallReply | None:
        if not self._child.poll(timeout):
            return None
        reply, files = self._child.receive()
        self.files |= files
        return CallReply(*reply)

    def close(self, idle: bool) -> None:
        if idle:
            self._child.dismiss()
        self._child.close()


class _ThreadInterpreter:
    """A call that is given up on cannot be stopped. It runs on, and its result is dropped."""

    def __init__(self, code: Code) -> None:
        self.files: FileNews = {}
        self._watch = FileWatch(code.folder, code.outputs)
        self._calls: SimpleQueue[Callable[[], CallReply] | None] = SimpleQueue()
        self._targets: dict[Code, Target] = {}
        self._replies: SimpleQueue[CallReply | None] = SimpleQueue()
        # During `os.system` this whole process ignores Ctrl-C. Another one in its group does not.
        self._bystander = subprocess.Popen(
            ["/bin/cat"], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, action: Action, call: Invocation) -> None:
        code = call.code
        if code not in self._targets:
            options = code.options or {}
            self._targets[code] = Target(code.live, code.reference, options, code.folder)
            self._watch.note_names_in(options)
        if action == "load" and isinstance(code.live, FunctionType):
            self._watch.note_names_in(code.live.__code__)
        self._calls.put(
            partial(self._targets[code].perform, action, merged(call.layers), call.stretch)
        )

    def receive(self, timeout: float) -> CallReply | None:
        try:
            if (reply := self._replies.get(timeout=timeout)) is None:
                raise KeyboardInterrupt
        except Empty:
            reply = None
        if not self._bystander_answers() and self._bystander.wait() == -signal.SIGINT:
            raise KeyboardInterrupt
        return reply

    def close(self, idle: bool) -> None:
        self._calls.put(None)
        with self._bystander:
            self._bystander.kill()

    def _bystander_answers(self) -> bool:
        assert self._bystander.stdin and self._bystander.stdout
        with suppress(BrokenPipeError):
            self._bystander.stdin.write(b".")
        return bool(self._bystander.stdout.read(1))

    def _serve(self) -> None:
        self._watch.watch_this_thread()
        try:
            while call := self._calls.get():
                reply = call()
                self.files |= self._watch.take_news()
                self._replies.put(reply)
        except KeyboardInterrupt:
            self._replies.put(None)
