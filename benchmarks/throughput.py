"""`pipeline run` on each workload, beside its peers and the limit that matrix products set.

    python -m benchmarks.throughput --mlx-lm
    python -m benchmarks.throughput chat docqa --bits 4

It prints a JSON line for each run, and then a table. llama.cpp runs too, if llama-cpp-python is
installed.

--peer NAME=COMMAND times any other program. {workload} becomes the input file, and {texts} a file
in which it may leave a JSON list of its texts. It must print a JSON object with `seconds`.
Where it writes other texts, as with another quantizer, its `output_tokens` gives a ratio for each
token computed.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import harness
from pipeline.engine.baseline import MlxLm
from pipeline.engine.hardware import on_cpu
from pipeline.records import EngineSettings, Request
from pipeline.system import hub
from pipeline.text.tokenizer import tokenizer_of


def product_rate() -> float:
    """The best float32 rate that NumPy's BLAS reaches just now, in FLOP/s."""
    a, times = np.ones((1536, 1536), np.float32), []
    for _ in range(12):
        started = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - started)
    return 2 * 1536**3 / min(times)


def least_work(batch: list[Request], output_tokens: int) -> tuple[int, float]:
    """The prompts' distinct tokens, and the FLOP of the products that no engine can avoid."""
    config = json.loads((hub.folder(batch[0].model) / "config.json").read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv = width * config["num_key_value_heads"] // config["num_attention_heads"]
    per_token = 2 * layers * width * (2 * width + 2 * kv + 3 * config["intermediate_size"])
    prompts = tokenizer_of(batch[0].model).prompts(batch)
    positions = harness.distinct_positions(prompts)
    context = (sum(map(len, prompts)) + output_tokens / 2) / len(prompts)
    attended = sum(positions) + output_tokens * context
    flop = per_token * (len(positions) + output_tokens) + 4 * layers * width * attended
    return len(positions), flop + 2 * width * config["vocab_size"] * output_tokens


@cache
def quantized(model: str, bits: int) -> str:
    return str(
        harness.convert(model, harness.scratch() / "model", "--quantize", f"--q-bits={bits}")
    )


def peers(options: argparse.Namespace, name: str, texts: Path) -> dict[str, list[str]]:
    """The command of each other program."""
    commands, workload = {}, options.workloads / f"{name}.jsonl"
    if find_spec("llama_cpp"):
        passed = {key: vars(options)[key] for key in ("model", "workloads", "rows", "bits")}
        flags = [f"--{key}={value}" for key, value in (passed | {"texts": texts}).items() if value]
        commands["llama.cpp"] = [sys.executable, "-m", "benchmarks.llama", name, *flags]
    for label, _, command in (spec.partition("=") for spec in options.peer):
        commands[label] = [w.format(workload=workload, texts=texts) for w in shlex.split(command)]
    return commands


def run_peer(command: list[str], texts: Path) -> tuple[float, list[str], int | None]:
    texts.write_text("[]")
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    said = json.loads(printed)
    return said["seconds"], json.loads(texts.read_text()), said.get("output_tokens")


def measure(options: argparse.Namespace, name: str) -> dict[str, str]:
    """Reports each run, and returns the workload's row of the table."""
    peer_texts = harness.scratch() / "texts.json"
    commands = peers(options, name, peer_texts)
    if options.bits:
        model = quantized(options.model, options.bits)
        options = argparse.Namespace(**vars(options) | {"model": model})
    rate = product_rate()
    summary, texts = harness.run_job(options, name, *options.set)
    seconds, batch = summary["seconds"]["generate"], harness.requests(options, name)
    distinct, flop = least_work(batch, summary["tokens"]["completion"])
    limit = flop / max(rate, product_rate()) if on_cpu() else None  # the rate is a CPU's
    harness.report(
        workload=name,
        engine="pipeline",
        seconds=seconds,
        limit=limit,
        kept=summary["rows"]["kept"],
        distinct=distinct,
        **summary["tokens"],
        peak_gb=summary["peak_memory_bytes"] / 1024**3,
    )
    cells = {"Workload": f"`{name}`", "pipeline": f"{seconds:.1f} s"}

    def beside(
        engine: str, theirs: float, their_texts: list[str], output: int | None = None
    ) -> None:
        figures = {"ratio": theirs / seconds, "agree": harness.agreeing(texts, their_texts)}
        if output:
            tokens = (distinct + summary["tokens"]["completion"]) / (distinct + output)
            figures["per_token"] = theirs / seconds * tokens
        harness.report(workload=name, engine=engine, seconds=theirs, **figures)
        cells[engine] = f"{theirs:.1f} s ({figures.get('per_token', figures['ratio']):.1f}x)"

    for label, command in commands.items():
        beside(label, *run_peer(command, peer_texts))
    if options.busy:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                slowed, slowed_texts = harness.run_job(options, name, *options.set)
            finally:
                hog.kill()
        beside("pipeline, beside a busy process", slowed["seconds"]["generate"], slowed_texts)
    if options.pure:
        pure, pure_texts = harness.run_job(options, name, *options.set, pure=True)
        beside("pipeline, pure MLX", pure["seconds"]["generate"], pure_texts)
    if options.mlx_lm:
        constraints = ((batch[0].model, batch[0].constraint),) if batch[0].constraint else ()
        engine = MlxLm(EngineSettings((batch[0].model,), constraints, batch_size=64), batched=True)
        beside("mlx-lm", *harness.drain(engine, batch))
    return cells


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", default=harness.FOUR)
    parser.add_argument("--bits", type=int, choices=[4, 8], help="quantize the model first")
    parser.add_argument("--set", action="append", default=[], help="as in `pipeline run`")
    parser.add_argument("--pure", action="store_true", help="also with none of our kernels")
    parser.add_argument("--busy", action="store_true", help="also beside one busy process")
    parser.add_argument("--mlx-lm", action="store_true", help="also mlx-lm's batch generator")
    parser.add_argument("--peer", action="append", default=[])
    arguments = parser.parse_args()
    print(table([measure(arguments, workload) for workload in arguments.names]))
