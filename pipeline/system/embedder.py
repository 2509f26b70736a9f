"""Runs a sentence-transformers model. A child process calls it as it would a `python` step."""

from __future__ import annotations

import base64
import functools
import math
import os
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from pipeline.system import extras

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_SLACK = 4  # tokens. Cut out of its text, a window may take a few more


class _Arguments(TypedDict):
    name: str
    revision: str | None
    trust_remote_code: bool
    texts: list[str]


def embed(given: _Arguments) -> str | list[str]:
    """Unit vectors, as float32 in Base64: one string for all texts if each fits the model's
    window, and otherwise a string for each text, with a vector for each of its windows."""
    model = _load(given["name"], given["revision"], given["trust_remote_code"])
    texts = [text.encode(errors="replace").decode() for text in given["texts"]]  # lone surrogates
    vectors = [_unit_vectors(model, _windows(model, text)) for text in texts]
    if all(len(each) == 1 for each in vectors):
        return _in_base64(np.concatenate(vectors))
    return [_in_base64(each) for each in vectors]


def _windows(model: SentenceTransformer, text: str) -> list[str]:
    """The text, or else parts that each fill the model's window and overlap by half or more."""
    if not model.max_seq_length or math.isinf(model.max_seq_length):
        return [text]
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    room = model.max_seq_length - len(model.tokenizer(prompt)["input_ids"])
    tokens = model.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    spans = tokens["offset_mapping"]
    if len(spans) <= room:
        return [text]
    size = max(room - _SLACK, 1)
    last = len(spans) - size
    starts = np.linspace(0, last, math.ceil(2 * last / size) + 1).round().astype(int)
    return [text[spans[start][0] : spans[start + size - 1][1]] for start in starts]


def _unit_vectors(model: SentenceTransformer, texts: list[str]) -> np.ndarray:
    # In a batch, a vector's last bits would depend on the other texts.
    vectors = model.encode(texts, batch_size=1, show_progress_bar=False).astype(np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return vectors.astype(np.float32)


def _in_base64(vectors: np.ndarray) -> str:
    return base64.b64encode(vectors.tobytes()).decode()


@functools.cache
def _load(name: str, revision: str | None, trust_remote_code: bool) -> SentenceTransformer:
    extras.require("embeddings", "sentence_transformers", "dedup's `embedding`")
    # Before torch is imported. Beside a busy engine, threads that spin make it many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from huggingface_hub.utils import disable_progress_bars
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    disable_progress_bars()
    logging.disable_progress_bar()
    # The library would pick a GPU, whose time and memory are the engine's.
    return SentenceTransformer(
        name, device="cpu", revision=revision, trust_remote_code=trust_remote_code
    )
