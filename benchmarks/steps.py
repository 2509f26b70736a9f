"""A three-step job against the same steps run as three jobs, each on the last one's output.

python -m benchmarks.steps
"""

import json
from typing import Any

import pipeline
from benchmarks import harness

STEPS = [
    {"name": "question", "prompt": "Write a question about {{ good }} for a {{ trade }}."},
    {"name": "answer", "prompt": "{{ question }}"},
    {"name": "title", "prompt": "Give this a title.\n\n{{ answer }}"},
]


def run(model: str, source: Any, steps: list[dict[str, str]], output: str) -> tuple[int, float]:
    """The tokens that were computed, and the seconds that they took."""
    job = {"model": model, "input": source, "steps": steps, "output": output}
    file = (folder / output).with_suffix(".yaml")  # one job file would reuse its answers
    file.write_text(json.dumps(job | {"sampling": {"max_tokens": 24}}))
    summary = pipeline.run(file)
    tokens = summary["tokens"]["prompt_computed"] + summary["tokens"]["completion"]
    return tokens, summary["seconds"]["generate"]


if __name__ == "__main__":
    options, folder = harness.parser(__doc__).parse_args(), harness.scratch()
    grid = {"good": harness.workloads.GOODS, "trade": harness.workloads.TRADES}
    source = {"grid": grid, "limit": options.rows or 32}
    tokens, seconds = run(options.model, source, STEPS, "whole.jsonl")
    apart = [
        run(options.model, f"{index - 1}.jsonl" if index else source, [step], f"{index}.jsonl")
        for index, step in enumerate(STEPS)
    ]
    rate = sum(part[0] for part in apart) / sum(part[1] for part in apart)
    harness.report(together=tokens / seconds, apart=rate, ratio=tokens / seconds / rate)
