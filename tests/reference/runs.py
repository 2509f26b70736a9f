"""Runs a case through `pipeline.run`, in this process."""

import json
import logging
import os
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import pipeline
from tests import fakes
from tests.reference import functions  # noqa: F401  once imported, they run in threads
from tests.reference.jobs import Case
from tests.reference.model import Engine, Script

MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@contextmanager
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="reference-", dir=MEMORY))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def run(case, folder, by_seed=False):
    """Its dataset, rejected rows and summary. A folder that has been used is resumed."""
    if not (folder / "in.jsonl").exists():
        fakes.fake_model(folder / "model")
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in case.rows))
    script = Script(random.Random(case.order), by_seed)
    with _surroundings(folder, script, case.window):
        job = pipeline.Job(**case.job)
        summary = None
        for stop in case.stops:
            script.stop_after = stop
            with suppress(KeyboardInterrupt):
                summary = pipeline.run(job)
                break
        script.stop_after = None
        summary = summary or pipeline.run(job)
    return {
        "kept": _lines(folder / "out.jsonl"),
        "rejected": _lines(folder / "out.run/rejected.jsonl"),
        "summary": summary,
        "most_pending": script.most_pending,
    }


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def _surroundings(folder, script, window):
    variables = {
        "_PIPELINE_ENGINE": f"{Engine.__module__}:Engine",
        "_PIPELINE_INLINE": "1",
        "XDG_STATE_HOME": str(folder / ".state"),
        "XDG_CACHE_HOME": str(folder / ".cache"),
    }
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        stack.enter_context(mock.patch.object(Engine, "script", script))
        stack.enter_context(mock.patch.object(logging.getLogger("pipeline"), "disabled", True))
        if window:
            for owner, name in _capacities():
                stack.enter_context(mock.patch.object(owner, name, window))
        yield


@cache
def _capacities():
    """Where the package says how many requests an engine wants, and so how many rows to open.

    No key of a job makes the window small, so this is all that is known here of the package's
    inside. `test_a_small_window_holds_rows_back` fails if it stops working.
    """
    with scratch() as folder:  # a run imports what it needs
        run(Case([{"prompt": "Hello"}], [{"id": "r0"}]), folder)
    places = []
    for name, module in list(sys.modules.items()):
        if name.startswith("pipeline.") and "ENGINE_CAPACITY" in vars(module):
            places.append((module, "ENGINE_CAPACITY"))
            for each in vars(module).values():
                if isinstance(each, type) and type(vars(each).get("capacity")) is int:
                    places.append((each, "capacity"))
    return places
