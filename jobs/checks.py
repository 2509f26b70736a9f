"""The `python` steps of the jobs in this folder. Each takes a row and returns a new column."""

import re
import subprocess
import sys
from typing import Any


def support(row: dict[str, Any]) -> float:
    """The share of the answer's words that the note has too; 0 if it only echoes the question."""
    question, answer = _stems(row["card"]["question"]), _stems(row["card"]["answer"])
    known = answer & _stems(row["note"])
    return round(len(known) / len(answer), 2) if known - question else 0.0


def run_tests(row: dict[str, Any]) -> str | None:
    """The first way in which the row's code fails, or None. It runs in a process of its own."""
    checks = [f"assert {test}, {test + ' is not true'!r}" for test in row["tests"]]
    program = "\n".join([row["code"], *checks, "print('passed')"])
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-"], input=program, capture_output=True, text=True, timeout=5
        )
    except subprocess.TimeoutExpired:
        return "It never ends."
    if done.stdout.endswith("passed\n"):
        return None
    return done.stderr.strip().rpartition("\n")[2] or "It exits before its tests have run."


def _stems(text: str) -> set[str]:
    return {word[:4] for word in re.findall(r"\w{4,}|\d+", text.lower())}
