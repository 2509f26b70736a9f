"""Time, memory and disk for one long text that is split into pieces, by its size.

    python -m benchmarks.pieces --megabytes 1 10 50

A step makes the text, and each piece goes to a python step and to the fake engine. Half are
filtered, and only the pieces are written.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.scale import run
from tests.fakes import ENGINE, WORDS, fake_model

SPLITS = {
    "chunk": [{"name": "clean", "set": "text | trim"}, {"name": "piece", "chunk": "clean"}],
    "explode": [
        {"name": "parts", "set": "text.split('\\n')"},
        {"name": "piece", "explode": "parts"},
    ],
}
AFTER = [
    {"name": "odd", "python": "tools:odd"},
    {"name": "summary", "prompt": "Sum up: {{ piece }}"},
    {"keep": "odd"},
]


def measure(kind: str, megabytes: int) -> list[str]:
    rng, spawn = random.Random(0), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as pool:
        folder = Path(name)
        lines = (" ".join(rng.choices(WORDS, k=500))[:1999] for _ in range(megabytes * 524))
        with (folder / "book.txt").open("w") as book:  # a child's peak starts at its parent's
            book.writelines(f"\n{line}" if number else line for number, line in enumerate(lines))
        (folder / "tools.py").write_text("def odd(row):\n    return ord(row['piece'][0]) % 2")
        job = {
            "model": fake_model(folder / "model"),
            "input": "book.txt",
            "steps": [*SPLITS[kind], *AFTER],
            "output": {"path": "out/rows.jsonl", "columns": ["piece", "summary"]},
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        result = pool.submit(run, folder / "job.yaml", None).result()
        stored = (folder / "out/rows.run/checkpoint.sqlite").stat().st_size
    rows = result["summary"]["rows"]
    assert rows["kept"] and not rows["failed"]
    figures = f"{result['ended']:.1f} s", f"{result['megabytes']:.0f} MB", f"{stored >> 20} MB"
    return [f"`{kind}`", f"{megabytes} MB", f"{sum(rows.values()):,}", *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 10, 50])
    os.environ["_PIPELINE_ENGINE"] = ENGINE
    print("| Step | Text | Pieces | Time | Peak memory | Checkpoint |\n" + "|---" * 6 + "|")
    for kind in SPLITS:
        for megabytes in parser.parse_args().megabytes:
            print("|", " | ".join(measure(kind, megabytes)), "|", flush=True)
