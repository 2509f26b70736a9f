"""The real engine, with its scheduler, sampler and grammars, over a model that has no weights.

A token is one character. An answer is made-up words, which follow from the prompt alone.
"""

import json
import os
import random
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.savings.jobs import LABELS
from pipeline.engine.engine import Engine
from pipeline.records import Model, Usage
from pipeline.text.tokenizer import tokenizer_of
from tests import fakes
from tests.engine import fake_model, tiny

BATCH_SIZE = 32
_WORDS = [*fakes.WORDS[:7], "and"]


class ScriptedEngine(Engine):
    latest_usage = Usage()  # a summary does not count steps

    def _plan_memory(self) -> None:
        self._all_fit = True

    def _load(self, model: Model) -> None:
        batch_size = self._settings.batch_size or BATCH_SIZE
        step_loop = fake_model.step_loop(model, Script(model).logits, batch_size, step=2048)
        self.step_loops[model] = step_loop
        self._setups[model] = step_loop.setup(model.name)
        self._usage = step_loop.usage
        self._usage.width = step_loop.width
        ScriptedEngine.latest_usage = step_loop.usage


class Script:
    def __init__(self, model: Model) -> None:
        self._tokenizer = tokenizer_of(model)
        self._certain = 50 * np.eye(len(self._tokenizer.vocab))
        self._answer_to = lru_cache(maxsize=1024)(self._answer_to)

    def logits(self, tokens: list[int]) -> np.ndarray:
        last_turn = len(tokens) - tokens[::-1].index(self._tokenizer.vocab["<|im_start|>"])
        start = last_turn + len("assistant\n")
        answer = self._answer_to(tuple(tokens[:start]))
        return self._certain[answer[min(len(tokens) - start, len(answer) - 1)]]

    def _answer_to(self, prompt: tuple[int, ...]) -> list[int]:
        rng = random.Random(zlib.crc32(array("i", prompt)))
        asked = self._tokenizer.decode(prompt)
        if "JSON" in asked:
            story = " ".join(rng.choices(_WORDS, k=40))
            text = json.dumps({"label": rng.choice(LABELS), "story": story})
        elif "yes or no" in asked:
            text = rng.choice(["yes", "no"])
        else:
            text = " ".join(rng.choices(_WORDS, k=rng.randint(2, 40)))
        return [*self._tokenizer.encode(text), min(self._tokenizer.stop_tokens)]


@contextmanager
def scripted_model(folder: Path) -> Iterator[str]:
    """The name of a model that this engine answers for. It runs in this process."""
    model = tiny.save_tokenizer(Path(fakes.fake_model(folder / "model")))
    (model / "config.json").write_text("{}")  # the tokenizer warns of an unknown `model_type`
    variables = {"_PIPELINE_ENGINE": f"{__name__}:ScriptedEngine", "_PIPELINE_INLINE": "1"}
    with mock.patch.dict(os.environ, variables):
        yield str(model)
