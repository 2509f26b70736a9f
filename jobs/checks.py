"""The `python` steps of the jobs in this folder. Each takes a row and returns a new column."""

import re
from typing import Any


def support(row: dict[str, Any]) -> float:
    """The share of the answer's words that the note has too; 0 if it only echoes the question."""
    question, answer = _stems(row["card"]["question"]), _stems(row["card"]["answer"])
    known = answer & _stems(row["note"])
    return round(len(known) / len(answer), 2) if known - question else 0.0


def is_correct(row: dict[str, Any]) -> bool:
    """Whether the last number in the solution is the known answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", row["solution"].replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == float(row["answer"])


def _stems(text: str) -> set[str]:
    return {word[:4] for word in re.findall(r"\w{4,}|\d+", text.lower())}
