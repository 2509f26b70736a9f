"""Runs a sentence-transformers model. A worker process calls it as it would a `python` step."""

from __future__ import annotations

import base64
import functools
import os
from typing import TYPE_CHECKING, TypedDict

import numpy as np

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


class _Arguments(TypedDict):
    name: str
    revision: str | None
    trust_remote_code: bool
    texts: list[str]


def embed(given: _Arguments) -> str:
    """The texts' unit vectors, as float32 in Base64."""
    model = _load(given["name"], given["revision"], given["trust_remote_code"])
    texts = [text.encode(errors="replace").decode() for text in given["texts"]]  # lone surrogates
    # In a batch, a vector's last bits would depend on the other texts.
    vectors = model.encode(texts, batch_size=1, show_progress_bar=False).astype(np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return base64.b64encode(vectors.astype(np.float32).tobytes()).decode()


@functools.cache
def _load(name: str, revision: str | None, trust_remote_code: bool) -> SentenceTransformer:
    # Before torch is imported. Beside a busy engine, threads that spin make it many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from huggingface_hub.utils import disable_progress_bars
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    disable_progress_bars()
    logging.disable_progress_bar()
    return SentenceTransformer(name, revision=revision, trust_remote_code=trust_remote_code)
