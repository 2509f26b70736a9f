"""Flips a bit of a checkpoint or truncates it, and sees what becomes of the dataset.

    python -m benchmarks.damage --trials 200    # for each state

The fake engine never gives a stored answer a second time, so one that is generated again changes
the dataset. Each trial damages a copy of a run folder, gives one command, and then runs the job.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

import pipeline
from pipeline.cli import main as command_line
from pipeline.records import Answer, Request
from pipeline.runner.walk import Walk
from tests import fakes

STEPS = [
    {"name": "piece", "explode": "parts"},
    {
        "name": "answer",
        "prompt": "{{ piece }} of {{ topic }}",
        "sampling": {"n": 3, "temperature": 1},
    },
    {"name": "share", "vote": "answer[0] < 'm'"},
    {"dedup": "{{ answer[:3] }}"},
    {"cap": 8, "by": "answer[0]"},
]
COMMANDS = ("run", "export", "prune --yes --force", "preview", "report", "status")
# A `copied` checkpoint lacks its digest, as an older format does. `shared` is generate's file.
STATES = ("finished", "stopped", "killed", "copied", "killed and copied", "shared", "killed shared")
_FILES = ("checkpoint.sqlite", "checkpoint.sqlite-wal", "checkpoint.sqlite-digest")
_SHARED_FILES = ("answers.sqlite", "answers.sqlite-wal")


@dataclass(frozen=True)
class Trial:
    damage: str
    is_flip: bool
    is_told: bool
    is_different: bool
    lost: int  # answers that were generated again

    @property
    def is_silently_different(self) -> bool:
        return not self.is_told and (self.is_different or self.lost > 0)


class Model:
    """Every fifth answer is longer than a page."""

    def __init__(self) -> None:
        self.stored: set[str] = set()
        self.asked: set[str] = set()

    def answer(self, request: Request, budget: int) -> Answer:
        self.asked.add(request.key)
        rng = random.Random(f"{request.key} {request.key in self.stored}")
        words = rng.choices(fakes.WORDS, k=rng.choice([8, 8, 8, 30, rng.randrange(800, 2500)]))
        return Answer(request.key, " ".join(words), "stop", 5, 5)


class Campaign:
    """A job in one state, in the current folder, to which each trial comes back."""

    def __init__(self, state: str, rows: int, model: Model) -> None:
        self._state = state
        self._model = model
        self._is_shared = "shared" in state
        self._rows = [{"topic": f"topic {n}", "parts": ["start", "end"]} for n in range(rows)]
        self._keys = {"model": fakes.fake_model("model"), "steps": STEPS, "run": {"batch_size": 6}}
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self._rows))
        job = self._keys | {"input": "in.jsonl", "output": "out/rows.jsonl"}
        Path("job.yaml").write_text(json.dumps(job))
        self._reach_state()
        self._exported = self._undamaged("export")
        self._dataset = self._undamaged("run")

    def _reach_state(self) -> None:
        tick = Walk.tick

        def tick_until_stop(walk: Walk, *arguments: object) -> None:
            if walk.recorder.answers_generated >= 4 * len(self._rows):
                walk.index.commit()
                if "killed" in self._state:  # which leaves the files just as they are now
                    shutil.copytree("out", "saved", ignore=shutil.ignore_patterns("*-shm"))
                raise KeyboardInterrupt
            tick(walk, *arguments)
            walk.index.commit()

        is_cut_short = "killed" in self._state or self._state == "stopped"
        patched = tick_until_stop if is_cut_short else tick
        with mock.patch.object(Walk, "tick", patched), suppress(KeyboardInterrupt):
            self._give("run")
        if "killed" not in self._state:
            shutil.copytree("out", "saved")
        if "copied" in self._state:
            Path("saved/rows.run/checkpoint.sqlite-digest").unlink()
        for folder in Path("saved").glob("pipeline/generate/*.run"):
            shutil.rmtree(folder)  # or the rows would come from the call's own index
        self._restore()
        answered = set(self._model.asked)
        self._model.asked.clear()
        self._give("run")
        self._model.stored = answered - self._model.asked

    def _restore(self) -> None:
        shutil.rmtree("out")
        shutil.copytree("saved", "out")
        Path("out/rows.jsonl").unlink(missing_ok=True)

    def _undamaged(self, command: str) -> bytes | None:
        self._restore()
        said = self._give(command)
        assert "damaged" not in said, said
        return self._written()

    def _written(self) -> bytes | None:
        path = Path("out/rows.jsonl")
        return path.read_bytes() if path.exists() else None

    def _is_right_so_far(self, export: bytes | None) -> bool:
        """An index that is built anew may have rows that a killed run had yet to record."""
        if export is None:
            return True
        return export.startswith(self._exported or b"") and (self._dataset or b"").startswith(
            export
        )

    def _give(self, command: str) -> str:
        """Returns what the user is told. A traceback is raised."""
        if self._is_shared:
            with redirect_stderr(StringIO()) as said:
                result = pipeline.generate(self._rows, **self._keys)
            Path("out/rows.jsonl").write_text(json.dumps(list(result)))
            return said.getvalue()
        arguments = [*command.split(), "job.yaml"]
        result = CliRunner().invoke(command_line, arguments, catch_exceptions=False)
        return result.output.replace(str(Path.cwd()), "")

    def trial(self, rng: random.Random) -> Trial:
        self._restore()
        self._model.asked.clear()
        names = _SHARED_FILES if self._is_shared else _FILES
        files = [path for name in names for path in Path("out").rglob(name)]
        # With no digest, a log that was truncated cannot be told from one that ended there.
        may_cut_log = "copied" not in self._state and not self._is_shared
        damage, is_flip = _damage(files, rng, may_cut_log)
        command = "run" if self._is_shared else rng.choice(COMMANDS)
        try:
            said = self._give(command)
            is_export_wrong = command == "export" and not self._is_right_so_far(self._written())
            if command != "run":
                said = self._give("run")
        except Exception as error:
            error.add_note(f"{self._state}, {command}: {damage}")
            raise
        trial = Trial(
            f"{self._state}, {command}: {damage}",
            is_flip,
            is_told="damaged" in said,
            is_different=self._written() != self._dataset,
            lost=len(self._model.asked & self._model.stored),
        )
        assert self._written(), f"{trial}: {said}"
        return replace(trial, is_told=False, is_different=True) if is_export_wrong else trial


def _damage(files: list[Path], rng: random.Random, may_cut_log: bool) -> tuple[str, bool]:
    """Most bytes are text, so many flips are aimed at the headers and pointers instead."""
    (file,) = rng.choices(files, [1 if "digest" in file.name else 10 for file in files])
    data = bytearray(file.read_bytes())
    is_log = file.name.endswith("-wal")
    if rng.random() < 0.15 and (may_cut_log or not is_log):
        size = rng.choice([0, *(rng.randrange(len(data)) for _ in range(4))])
        if rng.random() < 0.5:
            size -= size % 4096
        file.write_bytes(data[:size])
        return f"{file.name} cut to {size} bytes", False
    pages = range(32, len(data), 24 + 4096) if is_log else range(0, len(data), 4096)
    anywhere = rng.randrange(len(data))
    filled = [at for at in rng.choices(range(len(data)), k=200) if data[at]]
    in_use = rng.choice(filled or [anywhere])
    at = rng.choice([anywhere, in_use, in_use, rng.choice(pages) + rng.randrange(40)])
    if rng.random() < 0.1:
        at = rng.randrange(100)
    at %= len(data)
    bit = rng.randrange(8)
    data[at] ^= 1 << bit
    file.write_bytes(data)
    return f"bit {bit} of byte {at} of {file.name}", True


@contextmanager
def campaign(state: str, rows: int) -> Iterator[Campaign]:
    model = Model()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        variables = {
            "_PIPELINE_ENGINE": fakes.ENGINE,
            "_PIPELINE_INLINE": "1",
            "XDG_CACHE_HOME": f"{folder}/out",
        }
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(fakes, "answer", model.answer),
        ):
            try:
                yield Campaign(state, rows, model)
            finally:
                pipeline.unload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    options = parser.parse_args()
    print("| State | Flips | Truncations | Told | Silently different | Most that a flip cost |")
    print("|---" * 6 + "|")
    failures = []
    for state in options.states:
        rng = random.Random(f"{options.seed} {state}")
        with campaign(state, options.rows) as job:
            trials = [job.trial(rng) for _ in range(options.trials)]
        kinds = Counter(trial.is_flip for trial in trials)
        told = sum(trial.is_told for trial in trials)
        silent = [trial for trial in trials if trial.is_silently_different]
        most = max(trial.lost for trial in trials if trial.is_flip)
        row = [state, kinds[True], kinds[False], told, len(silent), most]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        failures += silent
    if failures:
        sys.exit("\n".join(map(str, failures)))


if __name__ == "__main__":
    main()
