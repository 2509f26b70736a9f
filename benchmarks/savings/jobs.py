"""Jobs that throw answers away at known rates, whatever the model.

A small model is no judge. So an answer is right if a hash of it is under its row's `rate`: its
length plus a draw that the row, the sample and the seed decide.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.records.values import Columns

LABELS = ["red", "green", "blue", "white", "black"]
TOPICS = ["hard", "plain", "easy", "simple"]
ROOT = Path(__file__).parents[2]
NOTES = ROOT / "data/notes.jsonl"
TIME_NOISE = 0.02
LONGEST = 80  # characters


@dataclass(frozen=True)
class Workload:
    about: str
    rows: int
    steps: list[Columns]
    rate: Callable[[int, random.Random], int] = lambda number, rng: 100  # by the row's number
    keys: Columns = field(default_factory=dict)  # the job's others
    limits: dict[str, float] = field(default_factory=dict)  # by the name of a share
    is_settled: Callable[[str], bool] | None = None  # whether this beginning fails the filter

    def input(self, scale: float = 1) -> list[Columns]:
        rng = random.Random(0)
        notes = [json.loads(line)["note"] for line in NOTES.read_text().splitlines()]
        rows = []
        for number in range(max(round(self.rows * scale), 1)):
            row = {
                "id": number,
                "problem": f"{rng.randrange(10, 100)} + {rng.randrange(10, 100)}",
                "note": f"{number}. {rng.choice(notes)}",
                "document": " ".join(rng.sample(notes, 14)),
                "topic": TOPICS[number % len(TOPICS)],
                "kind": "rare" if number % 20 == 0 else TOPICS[number % 3],
                "wanted": LABELS[number % len(LABELS)],
                "rate": self.rate(number, rng),
            }
            rows.append(row)
        return rows


def _answer(prompt: str, max_tokens: int, **sampling: int) -> Columns:
    sampling = {"temperature": 0.7, "max_tokens": max_tokens, **sampling}
    return {"name": "answer", "prompt": prompt, "sampling": sampling}


def _solve(max_tokens: int = 12, **sampling: int) -> Columns:
    return _answer("What is {{ problem }}?", max_tokens, **sampling)


def _hash(*columns: str) -> Columns:
    lengths = " + ".join(f"{name} | length" for name in columns)
    return {"name": "hash", "set": f"({lengths} + range(100) | random) % 100"}


def _mostly_right(number: int, rng: random.Random) -> int:
    return rng.randint(45, 95)


def _one_hard_topic(number: int, rng: random.Random) -> int:
    return 90 if number % len(TOPICS) else 25


_RIGHT = {"keep": "hash < rate"}
_JUDGE = {
    "name": "verdict",
    "prompt": "{{ problem }}: {{ answer }}\nRight, yes or no?",
    "choices": ["yes", "no"],
    "sampling": {"temperature": 0.7},  # or else equal prompts would share one request
}
_FIRST_TWO_RIGHT = [_solve(n=16), _hash("answer"), _RIGHT, {"cap": 2, "by": "id"}]
_SIMPLIFY = _answer("Say this more simply: {{ note }}", 160)
_CARD = {
    "type": "object",
    "properties": {"label": {"enum": LABELS}, "story": {"type": "string", "maxLength": 300}},
    "required": ["label", "story"],
}
_WRITE_CARD = (
    "{{ note }}\nIn JSON, give this a colour as its label, and tell a long story about it."
)

WORKLOADS = {
    "filter": Workload(
        "a clause that reads only the input passes a fifth of the rows",
        rows=600,
        steps=[_solve(), {"keep": 'answer | length > 0 and wanted == "red"'}],
        limits={"requests": 0.21},
    ),
    "cap": Workload(
        "generate, judge, and cap at 20 each of 4 topics; 25% of one pass, and 90% of the others",
        rows=1200,
        steps=[_solve(6), _JUDGE, _hash("answer", "verdict"), _RIGHT, {"cap": 20, "by": "topic"}],
        rate=_one_hard_topic,
        limits={"requests": 0.20},
    ),
    "samples": Workload(
        "the first 2 right answers of 16, where 45 to 95% are right",
        rows=120,
        steps=_FIRST_TWO_RIGHT,
        rate=_mostly_right,
        limits={"requests": 0.27},
    ),
    "vote": Workload(
        "a vote of 11, where 45 to 95% are right and the rest give one of 3 wrong answers",
        rows=120,
        steps=[_solve(n=11), _hash("answer"), {"vote": "0 if hash < rate else 1 + hash % 3"}],
        rate=_mostly_right,
        limits={"requests": 0.78},
    ),
    "schema": Workload(
        "a first field passes a fifth of the rows, before a long second field",
        rows=200,
        steps=[_answer(_WRITE_CARD, 400) | {"schema": _CARD}, {"keep": "answer.label == wanted"}],
        limits={"completion tokens": 0.40},
    ),
    "length": Workload(
        f"an answer may have {LONGEST} characters",
        rows=200,
        steps=[_SIMPLIFY, {"keep": f"answer | length <= {LONGEST}"}],
        is_settled=lambda text: len(text) > LONGEST,
    ),
    "forbidden": Workload(
        'an answer may not hold " and"',
        rows=200,
        steps=[_SIMPLIFY, {"keep": '" and" not in answer'}],
        is_settled=lambda text: " and" in text,
    ),
    "document": Workload(
        "four steps, of which three begin with the row's long document",
        rows=80,
        steps=[
            {"name": "question", "prompt": "{{ document }}\n\nAsk one question about this."},
            {"name": "answer", "prompt": "{{ document }}\n\n{{ question }}"},
            {"name": "shorter", "prompt": "Say this briefly: {{ answer }}"},
            {"name": "check", "prompt": "{{document}}\n\nDoes this follow? {{ shorter }}"},
        ],
        keys={"sampling": {"max_tokens": 12}},
        limits={"computed of all prompt tokens": 0.42},
    ),
    "target": Workload(
        "a target of 15 for each of 4 kinds, of which one is a twentieth of the input",
        rows=600,
        steps=[_solve(), _hash("answer"), _RIGHT],
        rate=lambda number, rng: 70,
        keys={"target": {"rows": 15, "by": "kind"}},
    ),
    "small": Workload(
        "as samples, but 2 problems, which leave the batch room for all their samples",
        rows=2,
        steps=[_solve(48, n=16), *_FIRST_TWO_RIGHT[1:]],
        rate=lambda number, rng: 45,
        limits={"steps": 1.0, "seconds generating": 1 + TIME_NOISE},
    ),
    "nothing": Workload(
        "a filter that needs the whole of every answer, so that nothing can be saved",
        rows=600,
        steps=[_solve(24), _hash("answer"), _RIGHT],
        rate=_mostly_right,
        limits={"steps": 1 + TIME_NOISE, "seconds generating": 1 + TIME_NOISE},
    ),
}
