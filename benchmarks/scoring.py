"""Accuracy and speed of `probabilities`, beside plain `choices`, on labelled texts.

    python -m benchmarks.scoring banking77_test.csv --label category --rows 200

The first case offers all of the file's labels, after one example of each from rows that are not
asked. The second offers a handful of one-token choices: it asks whether a label fits the text, and
shows the right one in every other row. Both engines stay loaded and take steps in turn, so that a
machine whose speed drifts treats them alike.
"""

import json
import math
import random
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

from benchmarks import harness
from pipeline.engine.engine import Engine
from pipeline.records import Constraint, EngineSettings, Model, Request, Score
from pipeline.system import hub

Rows = list[tuple[str, str]]  # each text with its label
Case = tuple[list[str], list[tuple[Request, str]]]  # the choices, and requests with right answers


def request(model: Model, prompt: str, raw: bool) -> Request:
    return Request("", model, [{"role": "user", "content": prompt}], thinking=False, raw=raw)


def all_labels(model: Model, rows: Rows, examples: Rows) -> Case:
    """With no chat template, since a small model continues a pattern better than it obeys."""
    shots = "".join(f"Message: {text}\nLabel:\n{label}\n\n" for text, label in examples)
    prompts = [(f"{shots}Message: {text}\nLabel:\n", own) for text, own in rows]
    labels = [label for _, label in examples]
    return labels, [(request(model, prompt, raw=True), own) for prompt, own in prompts]


def yes_or_no(model: Model, rows: Rows, examples: Rows) -> Case:
    chance, asked = random.Random(0), []
    for number, (text, own) in enumerate(rows):
        others = [label for _, label in examples if label != own]
        shown = chance.choice(others) if number % 2 else own
        topic = shown.replace("_", " ")
        prompt = f"Message: {text}\n\nIs this message about {topic}? Answer yes, no or maybe."
        asked.append((request(model, prompt, raw=False), "yes" if shown == own else "no"))
    return ["yes", "no", "maybe"], asked


def measure(name: str, case: Case, model: Model, settings: dict[str, object]) -> None:
    choices, asked = case
    plain = [replace(each, key=str(number)) for number, (each, _) in enumerate(asked)]
    constraint = Constraint("choices", json.dumps(choices))
    batches: list[list[Request]] = [
        [replace(each, constraint=constraint) for each in plain],
        [Score.of(each, tuple(choices)) for each in plain],
    ]
    base = EngineSettings((model,), ((model, constraint),), memory=0.3)
    engines = [Engine(replace(base, **settings)) for _ in batches]  # type: ignore[arg-type]
    seconds, (written, scored) = harness.answers_in_turns(engines, batches)
    likelihoods = [answer.likelihoods or [] for answer in scored]
    answers = {
        "choices": [answer.text for answer in written],
        "probabilities": [choices[each.index(max(each))] for each in likelihoods],
    }
    masses = [sum(map(math.exp, each)) for each in likelihoods]
    for (how, given), engine, taken in zip(answers.items(), engines, seconds, strict=True):
        usage = engine.usage
        harness.report(
            case=name,
            how=how,
            rows=len(asked),
            accuracy=mean(float(a == right) for a, (_, right) in zip(given, asked, strict=True)),
            rows_per_second=len(asked) / taken,
            tokens_a_row=(usage.prompt_computed + usage.completion) / len(asked),
            steps=usage.steps,
            **{"median_mass": median(masses)} if how == "probabilities" else {},
        )


if __name__ == "__main__":
    cases = {"all labels": all_labels, "one token": yes_or_no}
    parser = harness.parser(__doc__)
    parser.add_argument("file", type=Path, help="CSV or JSONL")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="category", help="the column of right labels")
    parser.add_argument("--case", choices=cases, help="run only this one")
    parser.add_argument("--settings", type=json.loads, default={}, help="of EngineSettings")
    options = parser.parse_args()
    every = harness.labelled_texts(options.file, options.text, options.label)
    random.Random(0).shuffle(every)
    held_out = list({label: (text, label) for text, label in every}.values())
    sample = [row for row in every if row not in held_out][: options.rows or None]
    model = hub.pin(Model(options.model))
    for title in [options.case] if options.case else cases:
        measure(title, cases[title](model, sample, held_out), model, options.settings)
