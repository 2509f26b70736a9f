"""Cuts a step down to whole tiles, on a device where a part of one costs as much as all of it."""

from pipeline.engine.schedule.costs import StepCosts
from pipeline.engine.schedule.sequence import Scheduled

_NEARLY = 0.97  # of a step's rate: a size that comes again is worth the rest, in reused buffers


def fit_to_tiles(
    decoding: list[Scheduled],
    prefilling: list[Scheduled],
    more_prefill: bool,
    costs: StepCosts,
    rests_freely: bool,
) -> None:
    """Takes tokens from the end of one list. They lose nothing but their turn."""
    decoded, prefilled = (sum(entry.size for entry in part) for part in (decoding, prefilling))
    total = decoded + prefilled
    if not (excess := total - costs.whole_tiles(total)):
        return
    pays = costs.rate(total - excess) > _NEARLY * costs.rate(total)
    if more_prefill and excess < prefilled:
        _cut(prefilling, excess)
    elif pays and rests_freely and excess <= decoded:
        _cut(decoding, excess)
    elif pays and decoding and excess < prefilled:
        _cut(prefilling, excess)


def _cut(entries: list[Scheduled], excess: int) -> None:
    while excess and excess >= entries[-1].size:
        excess -= entries.pop().size
    if excess and (last := entries[-1]).draft:
        last.draft = last.draft[:-excess]
    elif excess:
        last.end, last.samples = last.end - excess, False
