"""Counts the stored answers that a correction in this release would have changed."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.feedback.errors import PipelineError
from pipeline.feedback.wording import count
from pipeline.records import Answer, Model, Request
from pipeline.store import Store


class Outdated:
    """The counts are kept in the index, so they last as long as its finished rows do."""

    def __init__(self, index: Store) -> None:
        self._index, self._unknown = index, set[Model]()

    def note(self, step: str, request: Request, answer: Answer) -> None:
        if not answer.is_format_1 or answer.error or not self._would_change(request, answer):
            return
        if self._index.seen.is_new(int(request.key[:15], 16)):  # a resumed row asks again
            counts = self._index.facts.outdated
            self._index.facts.outdated = {**counts, step: counts.get(step, 0) + 1}

    def notices(self) -> Iterator[str]:
        for step, answers in self._index.facts.outdated.items():
            yield (
                f"{step} keeps {count(answers, 'answer')} from release 0.1.0 that this one would "
                "have prompted, constrained or split from reasoning otherwise. "
                f"To generate the step anew, run with --redo {step}."
            )

    def _would_change(self, request: Request, answer: Answer) -> bool:
        from pipeline.engine.text.corrections import would_change  # seconds to import

        try:
            return request.model not in self._unknown and would_change(request, answer)
        except PipelineError:  # a finished job needs no model, so its tokenizer may be gone
            self._unknown.add(request.model)
            return False
