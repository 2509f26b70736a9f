"""What a run reports: the object that `--json` prints and `pipeline.run` returns."""

from __future__ import annotations

from typing import Literal, TypedDict

State = Literal["complete", "stopped", "running", "failed"]

_Flow = TypedDict("_Flow", {"step": str, "in": int, "out": int, "filtered": int, "failed": int})


class Stage(_Flow, total=False):
    """The finished rows that went into one step, and what became of them."""

    skipped: int  # by its `when`; they are among those that came out
    rounds: list[int]  # of a loop: the rows that ran each


class Summary(TypedDict):
    """`rows`, `funnel` and `truncated` cover the whole job, and the rest one run."""

    state: State
    rows: dict[str, int]
    requests: dict[str, int]
    tokens: dict[str, int]
    seconds: dict[str, float]
    peak_memory_bytes: int
    funnel: list[Stage]
    truncated: int  # kept rows with free text cut at max_tokens
    departed: int  # rows of the previous run that are no longer in the input
    restarts: int
    target: int | None
    output: str | None
    error: str | None


def blank(state: State, error: str | None = None) -> Summary:
    tokens = ("prompt", "prompt_computed", "completion", "drafted", "draft_accepted")
    return {
        "state": state,
        "rows": dict.fromkeys(("kept", "filtered", "failed", "pending"), 0),
        "requests": dict.fromkeys(("generated", "reused"), 0),
        "tokens": dict.fromkeys(tokens, 0),
        "seconds": dict.fromkeys(("load", "generate", "total"), 0.0),
        "peak_memory_bytes": 0,
        "funnel": [],
        "truncated": 0,
        "departed": 0,
        "restarts": 0,
        "target": None,
        "output": None,
        "error": error,
    }
