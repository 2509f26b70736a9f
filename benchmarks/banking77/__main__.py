"""Whether a generated dataset teaches: SmolLM2-135M, trained on a teacher's rows, on Banking77.

    python -m benchmarks.banking77 test.csv

test.csv is the test set of Banking77 (Casanueva et al. 2020, CC BY 4.0), from banking_data/ in
github.com/PolyAI-LDN/task-specific-datasets. Its messages are only scored. Run the same
command again to go on after an interruption.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.banking77 import baseline, tables

STUDENT, TEACHER = harness.SMOL.format("135M"), harness.SMOL.format("1.7B")
# Each dataset's job, and its rows for each intent.
DATASETS = {"few": ("plain", 20), "plain": ("plain", 150), "varied": ("varied", 150)}
BATCH_SIZE = 8
LEARNING_RATE = 2e-4


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def write_rows(path: Path, rows: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, *arguments], stdout=sys.stderr, check=True)


def prepare(test: list[dict], folder: Path) -> None:
    write_rows(folder / "test.jsonl", test)
    write_rows(folder / "intents.jsonl", [{"intent": name} for name in baseline.intents_of(test)])
    for job in Path(__file__).parent.glob("*.yaml"):
        shutil.copy(job, folder)


def generate(folder: Path, job: str, rows_each: int) -> list[dict]:
    python("-m", "pipeline", "run", folder / f"{job}.yaml", f"--set=target.rows={rows_each}")
    return read_rows(folder / job / "train.jsonl")


def train(weights: Path, rows: list[dict], seed: int, adapter: Path) -> Path:
    """One pass over the rows. Returns the adapter."""
    if (adapter / "adapters.safetensors").exists():
        return adapter
    # mlx_lm.lora makes each batch from neighbouring rows, which here share an intent.
    write_rows(adapter / "train.jsonl", random.Random(seed).sample(rows, len(rows)))
    steps = len(rows) // BATCH_SIZE
    settings = {
        "model": str(weights),
        "data": str(adapter),
        "adapter_path": str(adapter),
        "mask_prompt": True,
        "num_layers": 16,
        "batch_size": BATCH_SIZE,
        "iters": steps,
        "save_every": steps,
        "lr_schedule": {"name": "cosine_decay", "arguments": [LEARNING_RATE, steps]},
        "seed": seed,
    }
    (adapter / "lora.yaml").write_text(json.dumps(settings))
    python("-m", "benchmarks.banking77.lora", "--train", "--config", adapter / "lora.yaml")
    return adapter


def score(folder: Path, job: str, **model: str) -> np.ndarray:
    """Whether each test row's answer is right."""
    python("-m", "pipeline", "run", folder / f"{job}.yaml", f"--set=model={json.dumps(model)}")
    rows = read_rows(folder / f"{job}.jsonl")
    if len(rows) != len(read_rows(folder / "test.jsonl")):
        raise SystemExit("Some test rows failed, so the models would not be scored on the same.")
    return np.array([row["guess"] == row["intent"] for row in rows])


def main(test_set: Path, offset: int, seeds: int, out: Path) -> None:
    folder = out.resolve() / f"offset-{offset}"
    test = baseline.messages_to_score(test_set, offset)
    prepare(test, folder)
    teacher = harness.convert(TEACHER, out / "teacher", "--quantize", "--q-bits=8")
    # float32 is the fastest to train on a CPU.
    weights = harness.convert(STUDENT, out / "student", "--dtype=float32")
    results = {
        "no model": [baseline.nearest_name_is_right(test)],
        "untrained": [score(folder, "zero-shot", name=STUDENT)],
        "teacher": [score(folder, "zero-shot", name=str(teacher))],
    }
    for name, (job, rows_each) in DATASETS.items():
        rows = generate(folder, job, rows_each)
        results[f"regression on {name}"] = [baseline.regression_is_right(rows, test)]
        results[name] = []
        for seed in range(seeds):
            adapter = train(weights, rows, seed, folder / f"{name}-adapter-{seed}")
            results[name].append(score(folder, "score", name=STUDENT, adapter_path=str(adapter)))
    tables.accuracies(results)
    tables.gains(results, ["no model", *DATASETS])
    tables.by_intent(results, [row["intent"] for row in test])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test_set", type=Path)
    parser.add_argument(
        "--offset", type=int, default=2, choices=range(baseline.STRIDE), help="the first intent"
    )
    parser.add_argument("--seeds", type=int, default=5, help="adapters trained on each dataset")
    parser.add_argument("--out", type=Path, default=Path("out/banking77"))
    main(**vars(parser.parse_args()))
