"""Paces the first batch of a resumed run.

An unfinished answer is saved without its KV, so it is prefilled again. A short run could spend all
its time on that, night after night, and finish nothing. So until the batch has filled once, as much
time goes to decoding the answers that are back as went to bringing them back.
"""

from pipeline.engine.schedule.costs import StepCosts


class SlowStart:
    def __init__(self, costs: StepCosts, batch_size: int) -> None:
        self._costs, self._places = costs, batch_size
        self._owed = 0.0  # seconds of decoding

    @property
    def is_pausing(self) -> bool:
        return self._owed > 0

    def note_start(self, repeated_tokens: int) -> None:
        self._places -= 1
        if repeated_tokens and self._places > 0:
            self._owed = float(self._costs.seconds(repeated_tokens))

    def note_decoding(self, tokens: int) -> None:
        if tokens and self.is_pausing:
            self._owed -= float(self._costs.seconds(tokens))
