"""Runs the real engine on a simulated Mac, over a model that only allocates and takes time."""

import json
import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from pipeline.engine import hardware
from pipeline.engine.decode import sampler
from pipeline.engine.decode.draws import Draws
from pipeline.engine.devices.metal.device import MetalDevice
from pipeline.engine.engine import Engine
from pipeline.engine.kv.buffer import token_bytes
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.kv.recurrent import PackedState
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.model.network import pad_indices
from pipeline.engine.model.specs import AttentionSpec, RecurrentSpec
from pipeline.records import EngineSettings, Model, Request
from tests.engine import fake_model, mac, oracle
from tests.engine.night.allocator import Allocator, Buffer
from tests.engine.night.shapes import MACS, MODELS, WORKLOADS, Shape, Workload
from tests.helpers import scratch

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)
import numpy as np  # isort: skip
from scipy.stats import binom  # isort: skip

EXPERT_TILE = 16  # rows; each expert's are rounded up to these
SUBMISSION = 1024  # requests, as the run loop sends them


@dataclass
class Night:
    """What a run did."""

    shape: Shape
    tile: int
    allocator: Allocator
    tokens: list[int] = field(default_factory=list)  # in each pass
    copied: int = 0  # rows of one layer's recurrent state
    advanced: int = 0  # those that went through a recurrence
    states: int = 0  # those that exist
    most_states: int = 0
    resizes: int = 0  # of one layer's pages

    def paid(self, tokens: int) -> int:
        return 32 if tokens <= 32 else tokens + -tokens % self.tile

    def seconds(self, tokens: int) -> float:
        """A step costs a quarter of a tile of 32 more than its tiles. A few tokens need none."""
        if tokens <= 12:
            return 0.01 + tokens * 0.001
        paid: float = self.paid(tokens)
        if self.shape.experts:  # which do two thirds of the multiplying
            paid = paid / 3 + 2 * expert_rows(self.shape.experts, self.shape.chosen, tokens) / 24
        return (0.25 + paid / 32) * 0.02


@cache
def expert_rows(experts: int, chosen: int, tokens: int) -> float:
    """The rows of experts' tiles that a step can expect to pay for, if routing is random."""
    rows = np.arange(tokens + 1)
    chances = binom.pmf(rows, tokens, chosen / experts)
    return experts * float(chances @ (rows + -rows % EXPERT_TILE))


class StateArray:
    """Some rows of one layer's recurrent state. It does what `kv/states.py` asks of an array."""

    dtype, ndim = mx.float32, 4

    def __init__(self, night: Night, rows: int, base: "StateArray | None" = None) -> None:
        self.night, self.shape, self._base = night, (rows,), base
        if not base:
            self._buffer = Buffer(night.allocator, rows * night.shape.state_bytes)
            night.states += rows
            night.most_states = max(night.most_states, night.states)

    def __del__(self) -> None:
        self.night.states -= 0 if self._base else self.shape[0]

    def __getitem__(self, rows: Any) -> "StateArray":
        if isinstance(rows, list):
            self.night.copied += len(rows)
            return StateArray(self.night, len(rows))
        count = self.shape[0] if rows is ... else rows.stop - rows.start
        return StateArray(self.night, count, self._base or self)

    def __setitem__(self, _: slice, rows: "StateArray") -> None:
        self.night.copied += rows.shape[0]


class Pages:
    def __init__(self, night: Night, spec: AttentionSpec) -> None:
        self._night, self._allocator = night, night.allocator
        self._page_bytes = PAGE * token_bytes(spec) // 2
        self._buffers: list[Buffer | None] = [None, None]
        self._pages = 0

    def attention_bytes(self, tokens: int) -> int:
        return 0

    def pending(self) -> list[mx.array]:
        return []

    def resize(self, pages: int) -> None:
        for part in range(2) if pages != self._pages else ():
            self._buffers[part] = Buffer(self._allocator, pages * self._page_bytes or 1)
            self._allocator.synchronize()
        self._night.resizes += pages != self._pages
        self._pages = pages


class Network:
    def __init__(self, night: Night, logit_rows: int) -> None:
        self._night, self._logit_rows = night, logit_rows
        shape = night.shape
        self.vocab_size = shape.vocab

        class Recurrent(RecurrentSpec):
            nbytes = shape.state_bytes

        zeros = StateArray(night, 1) if shape.recurrent else None
        self.specs = [*shape.attention, *[Recurrent((zeros,))] * shape.recurrent]

    def __call__(self, tokens: mx.array, caches: list[Any], picks: list[int], _: bool) -> Any:
        night, shape = self._night, self._night.shape
        night.tokens.append(tokens.size)
        states = [cache for cache in caches if isinstance(cache, PackedState)]
        widths = 6 * shape.hidden, 2 * shape.mlp
        for layer in range(shape.layers):
            for width in widths:
                Buffer(night.allocator, 2 * tokens.size * width)
            if layer % 4 < 3 and states:
                states.pop(0).scan(self._recurrence, [])
            night.allocator.end_layer()
        if not picks:
            return None
        rows = len(pad_indices(np.array(picks), self._logit_rows))
        Buffer(night.allocator, 2 * rows * shape.vocab)
        return np.zeros((len(picks), 1))

    def _recurrence(self, _: list[mx.array], state: StateArray) -> tuple[None, StateArray]:
        self._night.advanced += state.shape[0]
        return None, StateArray(self._night, state.shape[0])


class SimulatedDevice(MetalDevice):
    def __init__(self, night: Night) -> None:
        super().__init__(0, print, False)
        self._night = night

    def load(self, module: Any, model: Model) -> Any:
        self.prepare(module, model)
        return Network(self._night, self.logit_rows)

    def peaks(self, logits: Any) -> Any:
        return logits[:, 0]

    def sample(self, logits: Any, draws: Draws) -> Any:
        for size in _sampling(len(logits), self._night.shape.vocab, self.logit_rows):
            Buffer(self._night.allocator, size)
        return np.zeros(len(logits), np.int32)


@cache
def _sampling(rows: int, vocab: int, multiple: int) -> list[int]:
    """The large buffers of the real sampler's graph, for rows that have a temperature."""
    ones = np.ones(rows, np.float32)
    draws = Draws(0.8 * ones, ones, 1e9 * ones, 0 * ones, np.zeros((rows, 2), np.uint32), None)
    logits = mx.zeros((rows, vocab), mx.bfloat16)
    arrays = mac.lifetimes(lambda x: sampler.sample(x, draws, multiple), logits)
    ends = {(last, size) for _, last, size in arrays}  # an output may take an input's buffer
    return [size for made, _, size in arrays if size >= vocab and (made, size) not in ends]


def _weights(shape: Shape) -> list[SimpleNamespace]:
    """An embedding, and for each layer seven matrices and two norms, none of them read yet."""
    embedding, norm = shape.vocab * shape.hidden * 9 // 16, 2 * shape.hidden
    matrix = int(shape.weights - embedding) // (7 * shape.layers)
    sizes = [embedding, *([matrix] * 7 + [norm] * 2) * shape.layers]
    return [SimpleNamespace(nbytes=size, itemsize=4, buffer=None) for size in sizes]


@contextmanager
def _simulated(night: Night) -> Iterator[None]:
    allocator, ballast = night.allocator, []

    def evaluate(x: Any = None, *_: Any) -> None:
        if isinstance(x, SimpleNamespace) and not x.buffer:
            x.buffer = Buffer(allocator, x.nbytes)
        elif any(x is array for array in hardware._ballast):
            ballast.append(Buffer(allocator, x.nbytes))

    def layouts(*_: Any) -> Iterator[Any]:
        def build(network: Any, budget: int) -> SharedLayout:
            pages = lambda spec, _: Pages(night, spec)  # noqa: E731
            return SharedLayout(network, network.specs, budget, pages, narrows=False)

        yield "shared", build

    def seconds(layout: SharedLayout, feeds: list[Any]) -> float:
        layout.forward(feeds)
        return night.seconds(night.tokens[-1])

    def concatenate(parts: list[StateArray]) -> StateArray:
        night.copied += len(parts)
        return StateArray(night, len(parts))

    state_operations = SimpleNamespace(
        array=list,
        zeros=lambda shape, _: StateArray(night, shape[0]),
        concatenate=concatenate,
        async_eval=lambda _: None,
        depends=lambda arrays, _: arrays,
    )
    swaps = {f"mlx.core.{name}": function for name, function in allocator.as_mlx().items()}
    swaps |= {"mlx.core.eval": evaluate, "mlx.core.async_eval": lambda *_: None}
    engine = {
        "hardware.on_cpu": lambda: False,
        "hardware.on_metal": lambda: True,
        "hardware._most_held": 0,
        "hardware._ballast": [],
        "model.weights.open_lazily": cache(lambda _: _weights(night.shape)),
        "model.weights.arrays": list,
        "engine.device_for": lambda *_: SimulatedDevice(night),
        "assembly.working_layouts": layouts,
        "assembly.measure_once": lambda _, measure: measure(),
        "tuning._seconds": seconds,
        "drafts.speculator.Speculator.observe": lambda *_: None,  # it would learn the host's times
        "kv.states.mx": state_operations,
        "kv.recurrent.RecurrentPass.pack": lambda *_: None,
    }
    swaps |= {f"pipeline.engine.{name}": value for name, value in engine.items()}
    with ExitStack() as stack:
        for target, value in swaps.items():
            stack.enter_context(patch(target, value))
        yield


@cache
def _model(hidden: int) -> Model:
    folder = scratch().resolve()
    model = fake_model.with_tokens(folder, [])
    (folder / "config.json").write_text(json.dumps({"hidden_size": hidden}))
    return model


def _requests(model: Model, workload: Workload) -> list[Request]:
    rng, requests = random.Random(0), []
    for row in range(workload.rows):
        if workload.notes:
            prompt = oracle.text(25, row % workload.notes) + oracle.text(25, 999 + rng.randrange(4))
        else:
            prompt = oracle.text(rng.randint(*workload.prompt), row)
        options = {"max_tokens": rng.randint(*workload.answer), "logprobs": None}
        requests.append(oracle.ask(model, row, prompt, "s" * 20, stop_repetition=False, **options))
    return requests


def fits(model: str, gigabytes: int) -> bool:
    return MODELS[model].weights < 0.8 * MACS[gigabytes]


def simulate(
    model: str, gigabytes: int, workload: str, batch: int | None = None, tile: int = 32
) -> dict[str, float]:
    shape, allocator = MODELS[model], Allocator(MACS[gigabytes])
    night, named = Night(shape, tile, allocator), _model(shape.hidden)
    requests = _requests(named, WORKLOADS[workload])
    with _simulated(night):
        settings = EngineSettings((named,), batch_size=batch, attention="shared", speculate="off")
        engine = Engine(settings)
        night.tokens.clear()
        night.resizes = night.copied = night.advanced = night.most_states = 0
        allocator.fresh = allocator.wirings = allocator.most_held = 0
        for first in range(0, len(requests), SUBMISSION):
            engine.submit(requests[first : first + SUBMISSION])
        scheduler, most_running, fresh = engine.step_loops[named].scheduler, 0, []
        while engine.pending:
            assert not any(answer.error for answer in engine.step())
            most_running = max(most_running, len(scheduler._running))
            fresh += [allocator.fresh] * (len(night.tokens) - len(fresh))
        usage = engine.usage

    tokens = night.tokens
    first, last = len(tokens) // 5, len(tokens) * 3 // 4  # between these the batch is full
    steady = tokens[first:last]
    figures = {
        "batch": scheduler.limits.batch_size,
        "tile_found": scheduler.costs.tile,
        "most_rows": most_running,
        "seconds": sum(map(night.seconds, tokens)),
        "wired_over_weights": allocator.most_wired / sum(x.nbytes for x in _weights(shape)),
        "wirings": allocator.wirings,
        "held_gb": allocator.most_held / 1e9,
        "held_over_used": allocator.most_held / allocator.peak,
        "reported_over_held": usage.peak_memory_bytes / allocator.most_held,
        "new_mb_a_step": allocator.fresh / len(tokens) / 1e6,
        "new_mb_steady": (fresh[last] - fresh[first]) / len(steady) / 1e6,
        "resizes": night.resizes / len(shape.attention),
        "paid_over_used": sum(map(night.paid, steady)) / sum(steady),
        "paid_over_used_whole": sum(map(night.paid, tokens)) / sum(tokens),
    }
    if shape.recurrent:
        figures["states_a_row"] = night.most_states / shape.recurrent / most_running
        figures["copies_a_row"] = night.copied / shape.recurrent / len(requests)
        figures["advances_a_token"] = night.advanced / shape.recurrent / usage.completion
    if shape.experts:
        paid = math.fsum(expert_rows(shape.experts, shape.chosen, count) for count in tokens)
        figures["experts_paid_over_used"] = paid / (shape.chosen * sum(tokens))
    return figures
