"""The engine's process: it takes commands between steps, and reports after them."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, fields
from itertools import starmap
from multiprocessing.connection import Connection
from operator import attrgetter
from queue import SimpleQueue
from typing import NoReturn

from pipeline.feedback.errors import PipelineError
from pipeline.feedback.notices import waiting
from pipeline.feedback.wording import size
from pipeline.records import Answer, Engine, EngineSettings, Model, Usage
from pipeline.system import hub
from pipeline.workers.background import Cancel, Check, Submit
from pipeline.workers.base import Notice, Saved, load_engine, refusals

HEARTBEAT_SECONDS = 0.25
DOWNLOAD_NOTICE_SECONDS = 30
_ANSWER, _USAGE = (attrgetter(*(f.name for f in fields(kind))) for kind in (Answer, Usage))


@dataclass(frozen=True, slots=True)
class Progress:
    """The first one means that the model is loaded."""

    events: list[Answer | Notice]
    usage: Usage
    running: list[str]  # the suspects, should this be the last report


def decode(data: bytes) -> object:
    """A message from the child. Progress travels as plain tuples, since the model waits
    while it is pickled, and records pickle slowly."""
    message = pickle.loads(data)
    if not isinstance(message, tuple):
        return message
    answers, notices, usage, running = message
    return Progress([*starmap(Answer, answers), *map(Notice, notices)], Usage(*usage), running)


@dataclass(frozen=True, slots=True)
class Crash:
    """An exception that the engine did not expect."""

    summary: str
    traceback: str


class _Relay(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(Notice(record.getMessage()))


def main() -> NoReturn:
    connection = Connection(int(sys.argv[1]))
    waiting.addHandler(_Relay(connection))
    try:
        engine = _load(connection.recv())
        commands: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
        _serve(engine, connection, commands)
    except PipelineError as error:
        connection.send(error)
    except Exception as error:
        connection.send(Crash(f"{type(error).__name__}: {error}", traceback.format_exc()))
    finally:
        os._exit(1)  # a broken engine's threads could hold up an orderly exit


def _load(settings: EngineSettings) -> Engine:
    """Download every model first, so that the night needs no network."""
    for model in filter(None, (*settings.models, settings.draft)):
        if not hub.on_disk(model):
            _download(model)
    return load_engine(settings)


def _download(model: Model) -> None:
    waiting.warning("Downloading %s. This happens once.", model.name)
    download = ThreadPoolExecutor(1).submit(hub.folder, model)
    while wait([download], DOWNLOAD_NOTICE_SECONDS).not_done:
        waiting.warning("Downloaded %s so far.", size(hub.cached_bytes(model)))
    download.result()


def _listen(connection: Connection, commands: SimpleQueue[bytes]) -> None:
    """Take commands in while a step runs, so that the next step need not wait for them."""
    try:
        while True:
            commands.put(connection.recv_bytes())
    finally:
        os._exit(0)


def _serve(engine: Engine, connection: Connection, commands: SimpleQueue[bytes]) -> NoReturn:
    reported: list[str] | None = None
    heartbeat = 0.0

    def report(answers: list[Answer], running: list[str]) -> None:
        nonlocal reported, heartbeat
        notices = engine.notices()
        if answers or notices or running != reported or time.monotonic() > heartbeat:
            progress = list(map(_ANSWER, answers)), notices, _USAGE(engine.usage), running
            connection.send_bytes(pickle.dumps(progress))
            reported, heartbeat = running, time.monotonic() + HEARTBEAT_SECONDS

    report([], [])
    while True:
        while not (commands.empty() and engine.pending):
            command = pickle.loads(commands.get())
            if isinstance(command, Submit):
                report([], [request.key for request in command.requests])
                engine.submit(command.requests)
            elif isinstance(command, Cancel):
                engine.cancel(command.keys)
            elif isinstance(command, Check):
                for refusal in refusals(engine, command.model, command.constraint):
                    connection.send(refusal)
            else:
                running = engine.running()
                for answer in engine.unfinished():  # one by one, since each may be large
                    report([answer], running)
                connection.send(Saved())
            report([], engine.running())
        report(engine.step(), engine.running())
