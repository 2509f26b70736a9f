"""Runs a case through `pipeline.run`, in this process."""

import json
import logging
import os
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pipeline
from tests import fakes
from tests.reference import functions  # noqa: F401  once imported, they run in threads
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
            # A run opens as many rows as its engine can use, and assumes so many until it has one.
            stack.enter_context(mock.patch("pipeline.workers.inline.InlineWorker.capacity", window))
            stack.enter_context(mock.patch("pipeline.executor.model.ENGINE_CAPACITY", window))
        yield
