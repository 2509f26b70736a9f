"""What a step gave, once the host has read it."""

from typing import NamedTuple

import numpy as np

from pipeline.engine.schedule.scored import ScoredSequence

# For each sampled token, (token, log probability): its own, and then the likeliest tokens'.
Logprobs = list[list[tuple[int, float]]]


class Scores(NamedTuple):
    """The log probabilities of what a sequence's search asked for at its next positions."""

    sequence: ScoredSequence
    positions: int
    logprobs: np.ndarray


class StepOutput(NamedTuple):
    tokens: list[int]  # in the order of the plan
    logprobs: Logprobs  # empty unless a request asks for them
    scores: list[Scores]
    likeliest: list[int]  # before any mask or penalty; empty unless a sequence needs them
    is_sound: list[bool]  # for each position that has logits, whether they are numbers
