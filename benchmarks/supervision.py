"""What the child process costs: the same requests through it, and through an engine in-process.

    python -m benchmarks.supervision
    python -m benchmarks.supervision --model HuggingFaceTB/SmolLM2-135M-Instruct

With no model the engine is a fake one whose step sleeps for 10 ms, as long as a small model's step
takes on a Mac.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from contextlib import closing

from pipeline.records import Answer, EngineSettings, Model, Request, Sampling
from pipeline.system import hub
from pipeline.workers import Submit, Worker
from pipeline.workers.inline import InlineWorker, load_engine
from pipeline.workers.supervisor import Supervisor
from tests import fakes


def generate(worker: Worker, model: Model, rows: range) -> tuple[float, float]:
    """Seconds on the clock, and of this process's CPU."""
    requests = [
        Request(
            str(i),
            model,
            [{"role": "user", "content": f"Tell a long story about {i} sailors."}],
            Sampling(max_tokens=32),
        )
        for i in rows
    ]
    began, used, answers = time.perf_counter(), time.process_time(), 0
    worker.send(Submit(requests))
    while answers < len(requests):
        answers += sum(isinstance(event, Answer) for event in worker.poll(0.2))
    return time.perf_counter() - began, time.process_time() - used


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    if options.model:
        model, count, batch = hub.pin(Model(options.model)), 32, 32
    else:
        os.environ |= {"_PIPELINE_ENGINE": fakes.ENGINE, "FAKE_STEP_SECONDS": "0.01"}
        model, count, batch = Model("/fake"), 400, 2  # about one answer in each step
    settings = EngineSettings((model,), batch_size=batch, speculate="off")
    ratios, shares = [], []
    inline = InlineWorker(load_engine(settings))
    with closing(Supervisor(settings)) as child:
        for pair in range(1 + options.pairs):
            rows = range(pair * count, (pair + 1) * count)
            order = (inline, child) if pair % 2 else (child, inline)
            times = {worker: generate(worker, model, rows) for worker in order}
            if pair:  # the first warms up
                ratios.append(times[child][0] / times[inline][0] - 1)
                shares.append(times[child][1] / times[child][0])
    print(
        f"The child takes {statistics.median(ratios):+.1%} longer "
        f"(from {min(ratios):+.1%} to {max(ratios):+.1%}), "
        f"and its parent uses {statistics.median(shares):.1%} of a core."
    )


if __name__ == "__main__":
    main()
