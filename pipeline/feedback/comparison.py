"""What `pipeline compare` reports on each variant."""

from __future__ import annotations

from typing import Literal, TypedDict

from pipeline.feedback.summary import Metrics, Stage

_Yield = TypedDict("_Yield", {"yield": float})  # the share of rows that were kept


class Cost(TypedDict):
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Difference(TypedDict):
    """A step's accuracy less that in the first variant, on the input rows that both counted."""

    rows: int
    accuracy: float
    interval: list[float]
    verdict: Literal["better", "worse", "same", "undecided"]
    rows_needed: int | None  # to decide a difference of this size


class VariantSummary(_Yield):
    vary: dict[str, str]  # as typed
    rows: dict[str, int]
    funnel: list[Stage]
    failure: str | None  # an example of the commonest
    cost: Cost  # as if no answer had been stored
    generated: int  # the requests whose answers were not
    metrics: dict[str, Metrics]
    differences: dict[str, Difference]
