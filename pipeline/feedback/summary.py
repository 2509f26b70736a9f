"""What a run reports: the object that `--json` prints and `pipeline.run` returns."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

State = Literal["complete", "stopped", "running", "failed"]

_Flow = TypedDict("_Flow", {"step": str, "in": int, "out": int, "filtered": int, "failed": int})


class Stage(_Flow, total=False):
    """The finished rows that went into one step, and what became of them."""

    skipped: int  # by its `when`; they are among those that came out
    rounds: list[int]  # of a loop: the rows that ran each


# In `confusion`: for rows that have no answer, and for the rarer answers that are no row's gold.
NO_ANSWER, OTHER_ANSWERS = "(no answer)", "(other answers)"


class Mistake(TypedDict):
    """Its values are text, and long ones are cut."""

    file: str
    line: int
    row: dict[str, str]  # the input's first columns
    gold: str
    answer: str | None
    confidence: float | None


class Threshold(TypedDict):
    """The share of rows that have at least this confidence, and how many of those are right."""

    confidence: float
    kept: float
    accuracy: float


class Metrics(TypedDict):
    """A step against its `gold`. A statistic that the rows leave undefined is None."""

    rows: int
    accuracy: float | None
    interval: list[float] | None
    majority: float | None  # the accuracy of always giving the commonest gold
    unanswered: NotRequired[int]
    macro_f1: NotRequired[float]
    kappa: NotRequired[float | None]
    confusion: NotRequired[dict[str, dict[str, int]]]  # rows by gold, then by answer
    mae: NotRequired[float | None]
    spearman: NotRequired[float | None]
    fields: NotRequired[dict[str, Metrics]]
    thresholds: NotRequired[list[Threshold]]
    mistakes: NotRequired[list[Mistake]]
    sampled: NotRequired[float]  # the share of finished rows that was read, if not all


class ServerUsage(TypedDict):
    """What one host answered, and the tokens that it reported."""

    requests: int
    prompt_tokens: int
    completion_tokens: int
    without_usage: int  # replies that did not say how many tokens they took


class Summary(TypedDict):
    """`rows`, `funnel`, `metrics` and `truncated` cover the whole job, and the rest one run."""

    state: State
    rows: dict[str, int]
    requests: dict[str, int]
    tokens: dict[str, int]  # of local models
    servers: dict[str, ServerUsage]  # by host
    seconds: dict[str, float]
    peak_memory_bytes: int
    funnel: list[Stage]
    metrics: dict[str, Metrics]  # by step
    truncated: int  # kept rows in which some text is cut or loops
    departed: int  # rows of the previous run that are no longer in the input
    restarts: int
    target: int | None
    output: str | None
    error: str | None


def statistics(metrics: Metrics) -> dict[str, float | None]:
    """Those that it has beside accuracy, by the names that people know."""
    found: dict[str, float | None] = {}
    if "macro_f1" in metrics:
        found |= {"macro F1": metrics["macro_f1"], "kappa": metrics["kappa"]}
    if "mae" in metrics:
        found |= {"MAE": metrics["mae"], "Spearman": metrics["spearman"]}
    return found


def completion_tokens(summary: Summary) -> int:
    """Those written here and on servers, together."""
    served = sum(usage["completion_tokens"] for usage in summary["servers"].values())
    return summary["tokens"]["completion"] + served


def new_summary(state: State, error: str | None = None) -> Summary:
    tokens = ("prompt", "prompt_computed", "completion", "drafted", "draft_accepted")
    return {
        "state": state,
        "rows": dict.fromkeys(("kept", "filtered", "failed", "pending"), 0),
        "requests": dict.fromkeys(("generated", "reused"), 0),
        "tokens": dict.fromkeys(tokens, 0),
        "servers": {},
        "seconds": dict.fromkeys(("load", "generate", "total"), 0.0),
        "peak_memory_bytes": 0,
        "funnel": [],
        "metrics": {},
        "truncated": 0,
        "departed": 0,
        "restarts": 0,
        "target": None,
        "output": None,
        "error": error,
    }
