"""What the engine would make of requests, found with no weights loaded."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, islice

from pipeline.engine.scoring.spellings import trie_of
from pipeline.feedback.errors import Tell
from pipeline.records import Constraint, Model, Request, Score
from pipeline.text import cautions
from pipeline.text.grammar import check_constraint, without_weights
from pipeline.text.tokenizer import Prompt, tokenizer_of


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
                    yield self._measure(request, prompt)

    def _measure(self, request: Request, prompt: Prompt) -> int | str:
        if isinstance(prompt, ValueError):
            return str(prompt)
        tokenizer = tokenizer_of(request.model)
        constraint = request.constraint
        try:
            tokenizer.check_nothing_is_lost(request)
            for caution in cautions.about_request(request, prompt, tokenizer):
                self._warn(caution)
            if isinstance(request, Score):
                return len(prompt) + trie_of(request, prompt, tokenizer).longest
            # A constraint that came with the row may not compile. Choices always do.
            if constraint and constraint.kind != "choices" and not constraint.origin:
                self._grammars(request.model).matcher(constraint)
        except ValueError as error:
            return str(error)
        return len(prompt)
