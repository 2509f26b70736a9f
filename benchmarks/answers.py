"""How many rows a job with default settings keeps whole, and how many of its tokens are in them.

    python -m benchmarks.answers prompts.jsonl

Each row of a file is a request, such as `{"prompt": "..."}`. Beside the defaults stands the same
job with nothing to stop a loop.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pipeline
from benchmarks import harness

SETTINGS = {"defaults": {}, "loops run on": {"stop_repetition": False}}


def measure(file: Path, model: str, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "answers.jsonl")
        job = pipeline.Job(model=model, input=file, sampling=SETTINGS[name], output=output)
        summary = pipeline.run(job)
        usages = [
            json.loads(line)["_meta"]["response"] for line in output.read_bytes().splitlines()
        ]
    whole = [usage for usage in usages if usage["finish_reason"] == "stop"]
    tokens = summary["tokens"]["completion"]
    harness.report(
        file=file.name,
        settings=name,
        rows=sum(summary["rows"].values()),
        whole=len(whole),
        retried=sum("retry_temperature" in usage for usage in whole),
        tokens=tokens,
        share_in_whole_rows=sum(usage["completion_tokens"] for usage in whole) / tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    for name in SETTINGS:
        for file in options.files:
            measure(file, options.model, name)


if __name__ == "__main__":
    main()
