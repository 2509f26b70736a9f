"""What the engine would make of requests, found with no weights loaded."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, islice

from pipeline.engine.text import cautions
from pipeline.engine.text.grammar import check_constraint, without_weights
from pipeline.engine.text.prompts import tokenizer_of
from pipeline.feedback.notices import Tell
from pipeline.records import Constraint, Model, Request


class DryRun:
    def __init__(self, warn: Tell) -> None:
        self._warn = warn
        self._grammars = cache(lambda model: without_weights(model, warn))

    def constraint(self, model: Model, constraint: Constraint) -> None:
        """Raises `JobError`."""
        check_constraint(self._grammars(model), constraint)

    def requests(self, requests: Iterable[Request]) -> Iterator[int | str]:
        """Each request's prompt length in tokens, or what is wrong with it."""
        for model, group in groupby(requests, key=lambda request: request.model):
            while batch := list(islice(group, 512)):
                for request, prompt in zip(batch, tokenizer_of(model).prompts(batch), strict=True):
                    yield prompt if isinstance(prompt, str) else self._measure(request, prompt)

    def _measure(self, request: Request, prompt: list[int]) -> int | str:
        for caution in cautions.about_request(request, prompt, tokenizer_of(request.model)):
            self._warn(caution)
        return self._fault(request) or len(prompt)

    def _fault(self, request: Request) -> str | None:
        """Why a constraint that came with the row does not compile. Choices always do."""
        constraint = request.constraint
        try:
            if constraint and constraint.kind != "choices" and not constraint.origin:
                self._grammars(request.model).matcher(constraint)
        except ValueError as error:
            return str(error)
        return None
