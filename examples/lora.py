"""The round trip: generate a chat dataset, train a LoRA adapter on it, and generate with that.

python examples/lora.py

A regex holds the generated answers to one style. The last job has no regex, so it can have that
style only from the adapter.
"""

import json
import subprocess
import sys
from pathlib import Path

import pipeline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("out/lora").resolve()
THINGS = ["comet", "lever", "virus", "glacier", "magnet", "desert", "battery", "volcano", "fossil"]
QUESTIONS = ["Why is the sea salty?", "What do bees eat?"]


def generate() -> None:
    job = pipeline.Job(
        model=MODEL,
        input={"grid": {"thing": THINGS}},
        prompt="What is a {{ thing }}? Answer in one short sentence.",
        regex=r"In short: [A-Z][^.\n]+\.",
        sampling={"max_tokens": 48},
        output={"path": OUT / "data", "format": "chat", "prompt": "What is a {{ thing }}?"},
    )
    pipeline.run(job)


def mlx_lm(*arguments: str | Path) -> None:
    # On Linux the first import gives MLX a fast BLAS. On a Mac, run `mlx_lm.lora` as it is.
    program = "import pipeline.engine, mlx_lm.cli; mlx_lm.cli.main()"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)


def train() -> None:
    weights: str | Path = MODEL
    if sys.platform != "darwin":  # a CPU is fast only in float32
        weights = OUT / "float32"
        if not weights.exists():
            mlx_lm("convert", "--hf-path", MODEL, "--mlx-path", weights, "--dtype", "float32")
    mlx_lm(
        *("lora", "--train", "--model", weights, "--mask-prompt"),
        *("--data", OUT / "data", "--adapter-path", OUT / "adapter"),
        *("--iters", "10", "--batch-size", "2", "--num-layers", "8", "--learning-rate", "7e-5"),
    )


def ask(name: str, model: dict[str, str | Path]) -> None:
    output = OUT / f"{name}.jsonl"
    job = pipeline.Job(
        model=model,
        input={"grid": {"prompt": QUESTIONS}},
        sampling={"max_tokens": 32},
        output=output,
    )
    pipeline.run(job, fresh=True)  # the adapter is new at every run of this script
    for line in output.read_text("utf-8").splitlines():
        print(f"{name}: {json.loads(line)['response']!r}")


if __name__ == "__main__":
    generate()
    train()
    ask("before", {"name": MODEL})
    ask("after", {"name": MODEL, "adapter_path": OUT / "adapter"})
