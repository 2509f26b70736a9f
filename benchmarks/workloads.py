"""Five kinds of workload, generated from a seed.

A folder of workloads holds NAME.jsonl, with a `messages` column, and workloads.json, with each
one's `max_tokens` and `schema`. Every benchmark takes such a folder as --workloads.

    python -m benchmarks.workloads FOLDER --rows 1000 --seed 1
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

PLACES = ["harbour", "orchard", "observatory", "railway", "library", "mill", "market", "canal"]
TRADES = ["surveyor", "baker", "printer", "ferry pilot", "glass blower", "botanist", "weaver"]
GOODS = ["timber", "salt", "wool", "copper", "paper", "barley", "rope", "lamp oil", "slate"]
EVENTS = ["a flood", "a long drought", "a fire", "a new toll", "a hard winter", "a strike"]
SENTENCES = [
    "The {place} was built in {year}, when the town had {number} houses.",
    "After {event} in {year}, a {trade} paid for its repair with {number} loads of {good}.",
    "Most of the {good} that reached the {place} came by road, and took {small} days.",
    "A {trade} who kept a diary there counted {number} visitors in a single week.",
    "Trade in {good} fell by {small} tenths because of {event}, and never quite recovered.",
    "The council gave the {place} to a {trade} for {small} years, on condition that it stay open.",
    "Today {number} people work near the {place}, and few remember the age of {good}.",
]
TASKS = [
    "Write a short story about a {trade} and {event}.",
    "Explain to a child how {good} is made and sold.",
    "Draft a letter that asks the council to repair the {place}.",
    "List the arguments for and against closing the {place}.",
]
SCHEMA = {
    "type": "object",
    "properties": {
        "main_theme": {"enum": ["trade", "building", "disaster", "people", "government"]},
        "headline": {"type": "string", "maxLength": 40},
        "names_a_year": {"type": "boolean"},
        "difficulty_level": {"type": "integer", "minimum": 1, "maximum": 5},
        "topics": {
            "type": "array",
            "items": {"type": "string", "maxLength": 20},
            "minItems": 2,
            "maxItems": 3,
        },
    },
    "required": ["main_theme", "headline", "names_a_year", "difficulty_level", "topics"],
    "additionalProperties": False,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "chat": {"max_tokens": 96},
    "fewshot": {"max_tokens": 64},
    "docqa": {"max_tokens": 32},
    "extract": {"max_tokens": 160, "schema": SCHEMA},
    "rewrite": {"max_tokens": 160},
}


def fill(rng: Random, pattern: str) -> str:
    words = {"place": PLACES, "trade": TRADES, "good": GOODS, "event": EVENTS}
    numbers = {"year": range(1650, 1950), "number": range(20, 900), "small": range(2, 9)}
    return pattern.format(**{name: rng.choice(xs) for name, xs in (words | numbers).items()})


def passage(rng: Random, sentences: int) -> str:
    return " ".join(fill(rng, pattern) for pattern in rng.choices(SENTENCES, k=sentences))


def problem(rng: Random) -> tuple[str, str]:
    a, b, c = rng.randrange(3, 12), rng.randrange(10, 60), rng.randrange(5, 25)
    question = fill(
        rng,
        f"A {{trade}} buys {a} crates of {{good}} at the {{place}}. Each crate holds {b} bundles, "
        f"and {c} bundles are lost in {{event}}. How many bundles are left to sell?",
    )
    answer = (
        f"The crates hold {a} * {b} = {a * b} bundles. Then {a * b} - {c} = {a * b - c} remain."
    )
    return f"Question: {question}\nAnswer:", answer


def distinct(make: Callable[[], tuple[str, str]], count: int) -> list[tuple[str, str]]:
    """A job answers a repeated prompt once, which would flatter it beside other engines."""
    prompts: dict[tuple[str, str], None] = {}
    while len(prompts) < count:
        prompts[make()] = None
    return list(prompts)


def generate(folder: Path, rows: int = 64, seed: int = 0) -> Path:
    rng, helpful = Random(seed), "You are a helpful assistant."
    examples = "\n\n".join(" ".join(problem(rng)) for _ in range(10))
    documents = [passage(rng, 30) for _ in range(math.ceil(rows / 16))]
    questions = ["What happened to the {place}?", "Who sold {good}?", "When was there {event}?"]
    makers: dict[str, Callable[[], tuple[str, str]]] = {
        "chat": lambda: (
            helpful,
            f"{fill(rng, rng.choice(TASKS))} {passage(rng, rng.randrange(6))}",
        ),
        "fewshot": lambda: (f"Work it out as in these examples.\n\n{examples}", problem(rng)[0]),
        "docqa": lambda: (
            helpful,
            f"{rng.choice(documents)}\n\n{fill(rng, rng.choice(questions))}",
        ),
        "extract": lambda: (f"Fill in this schema: {json.dumps(SCHEMA)}", passage(rng, 6)),
        "rewrite": lambda: ("Copy the user's text exactly, but fix any typos.", passage(rng, 6)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in makers.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            for prompt in distinct(make, 4 if name == "rewrite" else rows):
                pairs = zip(("system", "user"), prompt, strict=True)
                messages = [{"role": role, "content": content} for role, content in pairs]
                print(json.dumps({"messages": messages}), file=file)
    (folder / "workloads.json").write_text(json.dumps(SETTINGS))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    generate(**vars(parser.parse_args()))
