"""The step before a `dedup` with `embedding`. Its calls may end in any order; `dedup`'s may not."""

from __future__ import annotations

import base64
import math
from functools import cached_property
from typing import cast

import numpy as np

from pipeline.feedback.errors import RunError
from pipeline.job.generation import EmbedderSpec
from pipeline.records import keys
from pipeline.records.calls import Code, Embed
from pipeline.records.values import Columns, composed
from pipeline.steps.base import Coroutine, Step, result_of
from pipeline.steps.dedup.cosine import CosineIndex, windows_from
from pipeline.steps.dedup.index import encoded
from pipeline.steps.dedup.step import Dedup
from pipeline.steps.item import Item

EMBEDDER = "pipeline.system.embedder:embed"
_REFERENCES = 64  # in one call
_SHORT = 120  # bytes of text, which fit a window of 128 tokens however they are split


class EmbedStep(Step):
    calls = True

    def __init__(self, dedup: Dedup, spec: EmbedderSpec) -> None:
        super().__init__(dedup.context, dedup.location, dedup.name)
        self._text, self._index = dedup.text, cast(CosineIndex, dedup.index)
        model = self.context.pin(spec)
        self._model: Columns = {key: getattr(model, key) for key in EmbedderSpec.model_fields}
        self._identity = keys.model_identity(model)
        # No time limit, since the first call may download the model.
        self._code = Code(EMBEDDER, self.context.job.folder, "", timeout=math.inf)
        self._references: list[tuple[bytes, int, str]] | None = None  # the next to be embedded

    @cached_property
    def _version(self) -> str:
        return keys.digest([self._identity, *self.redone])

    def apply(self, item: Item) -> Coroutine[None]:
        text = composed(self._text.render(item))
        yield from self._embed_references()
        (windows,) = yield from self._embed([text], item.block or 0, item.row_name)
        item.embedded = text, windows

    def _embed_references(self) -> Coroutine[None]:
        """Every row waits for the same calls, and the first to get a result adds its vectors."""
        if self._references is None:
            self._references = self._index.unembedded(_REFERENCES)
        while references := self._references:
            vectors = yield from self._embed([text for *_, text in references])
            if references is self._references:
                for (sort_key, number, _), windows in zip(references, vectors, strict=True):
                    self._index.vectors.append(sort_key, number, windows)
                self._references = self._index.unembedded(_REFERENCES)

    def _embed(
        self, texts: list[str], block: int = 0, row: str = ""
    ) -> Coroutine[list[np.ndarray]]:
        """For each text, a vector for each of its windows."""
        asked: list[object] = [self._version, texts]
        if any(len(encoded(text)) > _SHORT for text in texts):
            asked.append("windows")  # a vector that is stored without this may be of a text's start
        key = keys.digest(asked)
        call = Embed(key, self._code, [self._model, {"texts": texts}], block, row)
        if (returned := (yield from result_of(call))).error is not None:
            raise RunError(f"{self.where('embedding')}: the model failed: {returned.error}")
        if isinstance(returned.value, list):
            return [windows_from(base64.b64decode(cast(str, each))) for each in returned.value]
        data = base64.b64decode(cast(str, returned.value))
        return list(np.frombuffer(data, np.float32).reshape(len(texts), 1, -1))
