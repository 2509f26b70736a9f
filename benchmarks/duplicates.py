"""How long `dedup` takes to compare embeddings, when they are stored already.

    python -m benchmarks.duplicates --rows 100000

A first run stores a random vector of 384 numbers for each row. The second, under another
`similarity`, is timed whole. No row is a duplicate, so each is compared with all before it.

Then a few blocks of rows are timed against a million vectors. An average row of a million meets
half of them, which gives the time of that job's products without running it.
"""

import json
import time

import numpy as np

import pipeline
from benchmarks import harness
from pipeline.steps.dedup import embedding
from pipeline.steps.dedup.cosine import Vectors
from tests import fakes

MILLION, BLOCK, BLOCKS = 1_000_000, 256, 8


def seconds_for_a_million() -> float:
    vectors, block = Vectors(), np.random.default_rng(0).random((BLOCK, 384), np.float32)
    for number in range(MILLION):
        vectors.append(b"", number, block[None, number % BLOCK])
    started = time.perf_counter()
    for _ in range(BLOCKS):
        vectors.nearest(block, 0, MILLION)
    return (time.perf_counter() - started) / (BLOCKS * BLOCK) * MILLION / 2


if __name__ == "__main__":
    rows, folder = harness.parser(__doc__).parse_args().rows or 100_000, harness.scratch()
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": f"Text number {n}"}) + "\n" for n in range(rows))
    embedding.EMBEDDER = "tests.fakes:embed"
    step = {"dedup": "{{ text }}", "embedding": fakes.fake_model(folder / "model")}
    for similarity in 0.01, 0.9:  # the first keeps few rows, so it compares little
        job = pipeline.Job(
            input=folder / "in.jsonl",
            steps=[step | {"similarity": similarity}],
            output=folder / "out.jsonl",
        )
        started = time.perf_counter()
        summary = pipeline.run(job)
    harness.report(
        rows=rows,
        kept=summary["rows"]["kept"],
        seconds=time.perf_counter() - started,
        peak_memory_mb=harness.peak_megabytes(),
        checkpoint_mb=(folder / "out.run/checkpoint.sqlite").stat().st_size // 1024**2,
    )
    harness.report(rows=MILLION, estimated_seconds_of_products=seconds_for_a_million())
