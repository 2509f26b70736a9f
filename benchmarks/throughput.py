"""`pipeline run` on each workload, beside its peers and the limit that matrix products set.

    python -m benchmarks.throughput --pure --mlx-lm > results.jsonl
    python -m benchmarks.throughput --plot results.jsonl docs/throughput.png

The plot needs matplotlib.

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
from pathlib import Path

import numpy as np

from benchmarks import harness
from pipeline.engine.baseline import MlxLm
from pipeline.engine.text.tokenizer import tokenizer_of
from pipeline.records import EngineSettings, Model, Request
from pipeline.system import hub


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


def peer(command: str, workload: Path) -> tuple[float, list[str], int | None]:
    texts = harness.scratch() / "texts.json"
    words = [word.format(workload=workload, texts=texts) for word in shlex.split(command)]
    printed = subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    said, written = json.loads(printed), json.loads(texts.read_text()) if texts.exists() else []
    return said["seconds"], written, said.get("output_tokens")


def measure(options: argparse.Namespace, name: str) -> None:
    rate = product_rate()
    summary, texts = harness.run_job(options, name, *options.set)
    seconds, batch = summary["seconds"]["generate"], harness.requests(options, name)
    distinct, flop = least_work(batch, summary["tokens"]["completion"])
    harness.report(
        workload=name,
        engine="pipeline",
        seconds=seconds,
        limit=flop / max(rate, product_rate()),
        kept=summary["rows"]["kept"],
        distinct=distinct,
        **summary["tokens"],
        peak_gb=summary["peak_memory_bytes"] / 1024**3,
    )

    def beside(
        engine: str, theirs: float, their_texts: list[str], output: int | None = None
    ) -> None:
        figures = {"ratio": theirs / seconds, "agree": harness.agreeing(texts, their_texts)}
        if output:
            tokens = (distinct + summary["tokens"]["completion"]) / (distinct + output)
            figures["per_token"] = theirs / seconds * tokens
        harness.report(workload=name, engine=engine, seconds=theirs, **figures)

    for label, _, command in (spec.partition("=") for spec in options.peer):
        beside(label, *peer(command, options.workloads / f"{name}.jsonl"))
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
        model: Model = batch[0].model
        constraints = ((model, batch[0].constraint),) if batch[0].constraint else ()
        engine = MlxLm(EngineSettings((model,), constraints, batch_size=64), batched=True)
        beside("mlx-lm", *harness.drain(engine, batch))


def plot(results: Path, picture: Path) -> None:
    from matplotlib import pyplot

    rows = [json.loads(line) for line in results.open()]
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure, panels = pyplot.subplots(1, len(names), figsize=(11, 2.3), sharey=True, layout="tight")
    for panel, name in zip(np.atleast_1d(panels), names, strict=True):
        times = {row["engine"]: row["seconds"] for row in rows if row["workload"] == name}
        colours = ["#2563eb" if engine.startswith("pipeline") else "#9ca3af" for engine in times]
        panel.bar_label(panel.barh(list(times), list(times.values()), color=colours), fmt=" %.0f s")
        panel.set(title=name, xticks=[], xlim=(0, 1.3 * max(times.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.invert_yaxis()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", default=harness.FOUR)
    parser.add_argument("--set", action="append", default=[], help="as in `pipeline run`")
    parser.add_argument("--pure", action="store_true", help="also with no CPU kernels")
    parser.add_argument("--busy", action="store_true", help="also beside one busy process")
    parser.add_argument("--mlx-lm", action="store_true", help="also mlx-lm's batch generator")
    parser.add_argument("--peer", action="append", default=[])
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RESULTS", "PICTURE"))
    arguments = parser.parse_args()
    if arguments.plot:
        plot(*arguments.plot)
    else:
        for workload in arguments.names:
            measure(arguments, workload)
