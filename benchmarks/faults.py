"""Kills runs at random moments and fills their disk, then compares with an unbroken run.

    python -m benchmarks.faults --kills 200
    python -m benchmarks.faults --kills 12 --model HuggingFaceTB/SmolLM2-135M-Instruct

A full disk is a limit on file size, unless --small-disk names a folder on a file system of a few
dozen megabytes, which is then really filled.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from tests import fakes

ROOT = Path(__file__).parents[1]
KILLS = [
    ("parent", "starting"),
    ("python step", "generating"),
    *(
        (who, when)
        for who in ("parent", "engine")
        for when in ("loading", "generating", "committing")
    ),
]
RESUMED = "unfinished answers continued"
OUTPUTS = [
    {"path": "out/data.jsonl"},
    {"path": "out/data.parquet"},
    {"path": "out/data", "format": "chat", "prompt": "{{ qa.q }}", "completion": "{{ review }}"},
]
QA = {"properties": {"q": {"type": "string"}, "tag": {"type": "integer", "maximum": 2000}}}
FAKE_STEPS = [
    {"name": "qa", "prompt": "{{ text }} [[flaky]]", "schema": {"type": "object", **QA}},
    {"dedup": "{{ qa.tag }}"},
    {"name": "loud", "python": "tools:shout", "concurrency": 2},
    {"name": "review", "prompt": "Judge {{ loud }}{{ ' [[slow]]' if id % 9 == 0 else '' }}"},
    {"keep": "review | length > 35"},
    {
        "while": "id % 5 == 0",
        "rounds": 2,
        "steps": [
            {
                "name": "grade",
                "prompt": "Grade {{ id }}",
                "choices": ["1", "2"],
                "sampling": {"n": 3},
            },
            {"vote": "grade", "name": "share"},
        ],
    },
    {
        "name": "sum",
        "when": "id % 7 == 0",
        "prompt": '[[call add {"a": {{ id }}, "b": 1}]]',
        "tools": ["tools:add"],
    },
    {"name": "pick", "when": "id % 4 == 0", "python": "tools:choose", "with": {"among": 2}},
]
TOOLS = """import os
import pipeline

def add(a: int, b: int):
    "Adds two numbers."
    return a + b

def choose(row, among: int):
    drafts = yield [pipeline.Ask(row["text"])] * among
    letter = yield pipeline.Ask(f"Which of {drafts}?", choices=["0", "1"])
    return drafts[int(letter)]

def shout(row):
    import voice
    if row["id"] % 199 == 0:
        os._exit(1)
    return voice.loud(row["qa"]["q"])
"""
# The command, saving its unfinished answers often enough for kills to fall among the saves.
PROGRAM = """import pipeline.cli, pipeline.executor.engine
pipeline.executor.engine.SAVE_SECONDS = 0.2
pipeline.cli.main()"""
CHILDREN = {"engine": "pipeline.workers.child", "python step": "pipeline.usercode.child"}


class Trial:
    """One job in a folder of its own, and the run of it that is going on."""

    def __init__(self, folder: Path, job: dict[str, Any], rows: int, rng: random.Random) -> None:
        folder.mkdir(parents=True)
        lines = (json.dumps({"id": i, "text": f"Name a use for {i} eggs."}) for i in range(rows))
        (folder / "rows.jsonl").write_text("\n".join(lines))
        (folder / "job.yaml").write_text(json.dumps({**job, "input": "rows.jsonl"}))
        (folder / "tools.py").write_text(TOOLS)
        (folder / "voice.py").write_text("loud = str.upper")
        self.folder, self.output, self.rng = folder, folder / job["output"]["path"], rng
        self.run_folder, self.log = folder / "out/data.run", folder / "requests.log"
        self.is_fake = "steps" in job
        self.process: psutil.Popen | None = None
        self.committed: list[tuple[set[str], int]] = []  # keys, and the log's length by then

    def start(
        self, step_seconds: float = 0, file_limit: int | None = None, logged: bool = True
    ) -> psutil.Popen:
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        if self.is_fake:
            environment |= {
                "_PIPELINE_ENGINE": fakes.ENGINE,
                "FAKE_STEP_SECONDS": str(step_seconds),
                "FAKE_LOG": str(self.log) if logged else "",
            }
        batch = self.rng.choice([8, 16, 24] if self.is_fake else [2, 3, 4])
        command = ["-c", PROGRAM, "run", "job.yaml", "--quiet", f"--set=run.batch_size={batch}"]
        limits = resource.RLIMIT_FSIZE, (file_limit or 0,) * 2
        self.process = psutil.Popen(
            [sys.executable, *command],
            cwd=self.folder,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=(lambda: resource.setrlimit(*limits)) if file_limit else None,
        )
        return self.process

    def end(self, *codes: int) -> str:
        assert self.process
        errors = self.process.communicate(timeout=600)[1].decode()
        code, self.process = self.process.returncode, None
        assert code in codes and "Traceback" not in errors, f"{self.folder}: exit {code}\n{errors}"
        return errors if code else ""

    def kill(self, who: str, when: str) -> bool:
        """False if the run ended before that moment."""
        process = self.process or self.start(step_seconds=0.05)
        self._await(when)
        self._note_committed()
        if who == "python step":
            self._wait(lambda: self._child(who))
        with suppress(psutil.NoSuchProcess):
            family = process.children(recursive=True)
            victim = process if who == "parent" else self._child(who)
            if when == "committing":
                log = self.run_folder / "checkpoint.sqlite-wal"
                with suppress(FileNotFoundError):
                    before = log.stat().st_mtime_ns
                    self._wait(lambda: log.stat().st_mtime_ns != before, pause=0)
            if victim and process.poll() is None:
                victim.kill()
                if who == "parent":
                    self.end(-signal.SIGKILL, 0)
                _wait_until_gone(family if who == "parent" else [victim])
                return True
        self.end(0)
        return False

    def run_short_of_room(self, room: int, small_disk: Path | None) -> bool:
        """False if the room was enough."""
        ballast = small_disk and small_disk / "ballast"
        try:
            if ballast:
                ballast.write_bytes(bytes(max(0, shutil.disk_usage(ballast.parent).free - room)))
            self.start(file_limit=None if ballast else room, logged=False)  # the log has no room
            message = self.end(0, 1)
        finally:
            if ballast:
                ballast.unlink()
        assert not message or any(w in message for w in ("disk", "space", "large")), message
        self._note_committed()
        return bool(message)

    def dataset(self) -> list[Any]:
        if self.output.suffix == ".parquet":
            return pq.read_table(self.output).to_pylist()
        file = self.output / "train.jsonl" if self.output.is_dir() else self.output
        return [json.loads(line) for line in file.read_text().splitlines()]

    def check(self, unbroken: Trial) -> None:
        """The dataset is whole or absent, and nothing committed was asked for again."""
        if self.output.exists():
            ours, theirs = self.dataset(), unbroken.dataset()
            if not self.is_fake:  # near ties may fall either way
                ours, theirs = [row["id"] for row in ours], [row["id"] for row in theirs]
            assert ours == theirs, f"{self.output} differs"
            rejected = [(t.run_folder / "rejected.jsonl").read_text() for t in (self, unbroken)]
            assert rejected[0] == rejected[1], f"{self.run_folder}: other rows were rejected"
        for keys, length in self.committed if self.log.exists() else ():
            later = self.log.read_bytes()[length:]
            assert not keys & set(later.decode().split('"')), f"{self.folder}: a row was redone"

    def _await(self, when: str) -> None:
        if when == "exporting":
            draft = self.output.with_name(f".{self.output.name}.partial")
            left = draft.stat().st_ctime_ns if draft.exists() else None
            self._wait(lambda: draft.exists() and draft.stat().st_ctime_ns != left, pause=0)
        elif when == "loading":
            self._wait(lambda: self._child("engine"))
        elif when != "starting":
            count = len(self._answers())
            self._wait(lambda: len(self._answers()) > count, pause=0.05)
        loading = 0.15 if self.is_fake else 4
        longest = {"starting": 0.7, "loading": loading, "generating": 0.7, "exporting": 0.01}
        time.sleep(self.rng.uniform(0, longest.get(when, 0)))

    def _wait(self, condition: Callable[[], object], pause: float = 0.005) -> None:
        while self.process and self.process.poll() is None:
            with suppress(FileNotFoundError):
                if condition():
                    return
            time.sleep(pause)

    def _child(self, who: str) -> psutil.Process | None:
        with suppress(psutil.Error):
            for child in self.process.children() if self.process else ():
                if CHILDREN[who] in " ".join(child.cmdline()):
                    return child
        return None

    def _answers(self) -> set[str]:
        address = f"{(self.run_folder / 'checkpoint.sqlite').as_uri()}?mode=ro"
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(address, uri=True)) as db:
            query = "SELECT key FROM answers WHERE record NOT LIKE '%unfinished%'"
            return {key for (key,) in db.execute(query)}
        return set()

    def _note_committed(self) -> None:
        self.committed.append(
            (self._answers(), self.log.stat().st_size if self.log.exists() else 0)
        )


def _wait_until_gone(processes: list[psutil.Process]) -> None:
    end = time.monotonic() + 5
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < end, f"{process} outlived its parent"
                time.sleep(0.005)


def kills(struck: Counter[str]) -> int:
    return sum(count for kind, count in struck.items() if "killed" in kind)


def play_round(
    folder: Path, seed: int, model: str | None = None, small_disk: Path | None = None
) -> Counter[str]:
    """One job taken through every kind of fault. Returns how many of each struck."""
    rng, struck = random.Random(seed), Counter[str]()
    job: dict[str, Any] = {"sampling": {"temperature": 0.8, "max_tokens": 24, "seed": seed}}
    if model:
        job |= {"model": model, "prompt": "{{ text }}", "output": OUTPUTS[0]}
    else:
        job |= {"model": fakes.fake_model(folder / "model"), "steps": FAKE_STEPS}
        job |= {"output": OUTPUTS[seed % len(OUTPUTS)], "run": {"max_error_rate": 1}}
    rows = 32 if model else 800
    unbroken = Trial(folder / "unbroken", job, rows, rng)
    trial = Trial(folder / "broken", job, rows, rng)
    try:
        unbroken.start()
        unbroken.end(0)
        size = (unbroken.run_folder / "checkpoint.sqlite").stat().st_size
        struck["full disk"] += trial.run_short_of_room(rng.randint(1, size // 2), small_disk)
        for who, when in rng.sample(KILLS, len(KILLS)):
            struck[f"{who} killed in {when}"] += trial.kill(who, when)
            trial.check(unbroken)
        if trial.process:
            struck["parent killed in generating"] += trial.kill("parent", "generating")
        struck["full disk"] += trial.run_short_of_room(rng.randint(1, size), small_disk)
        trial.check(unbroken)
        trial.start()
        struck["parent killed in exporting"] += trial.kill("parent", "exporting")
        trial.check(unbroken)
        trial.start()
        trial.end(0)
        trial.check(unbroken)
        assert trial.dataset()
        struck[RESUMED] = sum(bool(each["resumed"]) for each in fakes.read_log(trial.log))
    finally:
        if trial.process:
            trial.process.kill()
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--model", help="a real model, in place of the fake engine")
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    struck, seed = Counter[str](), options.seed
    while kills(struck) < options.kills:
        folder = Path(tempfile.mkdtemp(dir=options.small_disk))  # kept if the round fails
        struck += play_round(folder, seed, options.model, options.small_disk)
        shutil.rmtree(folder)
        seed += 1
    print(json.dumps({"rounds": seed - options.seed, **dict(sorted(struck.items()))}, indent=1))


if __name__ == "__main__":
    main()
