"""Builds on a CPU the graphs that a Mac would run, and watches what is queued and waited for.

Each operation that is one kernel on Metal, but a composite or an error on a CPU, becomes one graph
node of the right shape. Its values are zeros, so only counts mean anything here.
"""

import io
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from pipeline.engine import tuning
from pipeline.engine.devices.metal import kernels, trial
from tests.engine.fake_model import STEPPED

import mlx.core as mx  # isort: skip  (after the engine, which loads the BLAS)
import numpy as np  # isort: skip
from mlx.utils import tree_flatten  # isort: skip
from mlx_lm.models import gated_delta  # isort: skip

# These share their input's memory, and launch nothing.
VIEWS = {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Transpose", "Broadcast"}
VIEWS |= {"Slice", "Split", "AsStrided", "StopGradient", "Depends"}

_evaluate, _attention = mx.eval, mx.fast.scaled_dot_product_attention


@dataclass
class CountingQueue:
    """A queue that runs nothing until the host waits for it, so that every wait is seen."""

    nodes: Counter[str] = field(default_factory=Counter)
    waits: int = 0  # those that left nothing queued
    state_copies: int = 0  # recurrences that were not handed the last one's own output
    _queued: int = 0
    _done: int = 0
    _tickets: dict[int, tuple[mx.array, int]] = field(default_factory=dict)
    _states: dict[int, mx.array] = field(default_factory=dict)

    @property
    def kernels(self) -> int:
        return sum(count for name, count in self.nodes.items() if name not in VIEWS)

    def reset(self) -> None:
        self.nodes, self.waits, self.state_copies = Counter(), 0, 0
        self._tickets = {k: v for k, v in self._tickets.items() if v[1] > self._queued - 200}

    def queue(self, *trees: Any) -> None:
        graph, arrays = io.StringIO(), _arrays(trees)
        mx.export_to_dot(graph, *arrays)
        if labels := re.findall(r'label ="(\w+)', graph.getvalue()):
            self.nodes.update(labels)
            self._queued += 1
            for x in arrays:
                self._tickets.setdefault(id(x), (x, self._queued))
        _evaluate(*trees)

    def wait(self, *trees: Any) -> None:
        """An array that was never queued by itself is taken to be the last thing in the queue."""
        self.queue(*trees)
        tickets = [self._tickets.get(id(x), (x, self._queued))[1] for x in _arrays(trees)]
        if (ticket := max(tickets, default=self._queued)) > self._done:
            self.waits += ticket == self._queued
            self._done = ticket

    def recurrence(self, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, *mask: Any) -> Any:
        self.state_copies += self._states.pop(id(state), None) is None
        out = _node(v, [q, k, v, g, beta, state, mask])
        after = mx.depends([_blank(state)], [out])[0]  # the same kernel's second output
        self._states[id(after)] = after
        return out, after


def _arrays(tree: Any) -> list[mx.array]:
    return [x for _, x in tree_flatten(tree) if isinstance(x, mx.array)]


def _blank(like: Any) -> mx.array:
    raw = np.zeros((*like.shape[:-1], like.shape[-1] * like.dtype.size), np.uint8)
    _evaluate(blank := mx.array(raw).view(like.dtype))
    return blank


def _node(like: Any, inputs: Any) -> mx.array:
    return mx.square(mx.depends([_blank(like)], _arrays(inputs))[0])


def _one_kernel(operation: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda *args, **options: _node(operation(*args, **options), [args, options])


def _metal_kernel(*_: Any) -> Callable[..., list[mx.array]]:
    def call(inputs: Any, output_shapes: Any, output_dtypes: Any, **_: Any) -> list[mx.array]:
        return [_node(mx.zeros(*output_shapes, *output_dtypes), inputs)]

    return call


def _metal_attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Fused where MLX's Metal back end fuses it. Its fallback is the graph that a CPU builds."""
    count, group = q.shape[2], q.shape[1] // k.shape[1]
    sizes = (64, 72, 80, 96, 128) if count > 8 else (64, 96, 128, 256) * (count * group <= 32)
    sizes += (192, 256) * options.pop("force_fused", False)
    fused = q.shape[3] == v.shape[3] in sizes
    return (_one_kernel(_attention) if fused else _attention)(q, k, v, **options)


@contextmanager
def as_on_a_mac() -> Iterator[CountingQueue]:
    """Our kernels have passed their trials, and a step costs what `STEPPED` says."""
    device = CountingQueue()

    def reading(read: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Any, *args: Any, **options: Any) -> Any:
            if isinstance(x, mx.array):
                device.wait(x)
            return read(x, *args, **options)

        return call

    reads = [(mx.array, name) for name in ("tolist", "item", "__int__", "__float__", "__bool__")]
    reads += [(np, "array"), (np, "asarray")]
    fused = [(mx.fast, "rms_norm"), (mx.fast, "rope"), (mx, "dequantize"), (mx, "gather_mm")]
    compiled = type(mx.compile(abs))
    fused += [
        (module, name)
        for title, module in list(sys.modules.items())
        if title.startswith(("mlx_lm.models.", "mlx.nn", "pipeline.engine."))
        for name, value in vars(module).items()
        if type(value) is compiled
    ]
    swaps = [(owner, name, reading(getattr(owner, name))) for owner, name in reads]
    swaps += [(owner, name, _one_kernel(getattr(owner, name))) for owner, name in fused]
    swaps += [
        (mx, "async_eval", device.queue),
        (mx, "eval", device.wait),
        (mx, "synchronize", lambda *_: device.wait()),
        (mx.fast, "scaled_dot_product_attention", _metal_attention),
        (mx.fast, "metal_kernel", _metal_kernel),
        (gated_delta, "gated_delta_ops", device.recurrence),  # what a CPU calls
        (gated_delta, "gated_delta_kernel", device.recurrence),  # and what a Mac does
        (mx.fast, "gated_delta_update", device.recurrence),
        (trial, "verdict", lambda *_: trial.PASSED),
        (tuning, "decode_curve", lambda *_: STEPPED),
    ]
    mx.disable_compile()
    with ExitStack() as stack:
        # On a Mac too, the graphs are counted on its CPU, and no trial or measurement is kept.
        stack.enter_context(mx.stream(mx.cpu))
        stack.enter_context(patch("pipeline.engine.devices.metal.device.waiting"))
        for swap in swaps:
            stack.enter_context(patch.object(*swap))
        for module in "assembly", "kv.attention":
            stack.enter_context(patch(f"pipeline.engine.{module}.on_metal", lambda: True))
        for module in "assembly", "devices.metal.device":  # nothing here may be remembered
            stack.enter_context(patch(f"pipeline.engine.{module}.measure_once", lambda _, f: f()))
        # Zeros would fail the check at load.
        stack.enter_context(patch("pipeline.engine.layout_check.LayoutCheck.verify"))
        kernels._kernel.cache_clear()
        stack.callback(kernels._kernel.cache_clear)
        yield device


def lifetimes(function: Callable[..., mx.array], *inputs: mx.array) -> list[tuple[int, int, int]]:
    """For each array in a function's graph: the node that makes it, its last reader, its bytes."""
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, *inputs)
    nodes = [event for event in events if event["type"] == "primitive"]
    owner, sizes, last = {}, {}, {}
    for time, node in enumerate(nodes):
        for name, *_ in node["inputs"]:
            last[owner.get(name, name)] = time
        for name, shape, dtype in node["outputs"]:
            if node["name"] in VIEWS:
                owner[name] = owner.get(source := node["inputs"][0][0], source)
            else:
                sizes[name] = time, math.prod(shape) * dtype.size
    return [(made, last.get(name, len(nodes) - 1), size) for name, (made, size) in sizes.items()]


def peak_bytes(function: Callable[..., mx.array], *inputs: mx.array) -> int:
    """The most that a function's graph holds at once, if each array goes after its last use."""
    arrays = lifetimes(function, *inputs)
    changes = np.zeros(max(last for _, last, _ in arrays) + 2, np.int64)
    for made, last, size in arrays:
        changes[made] += size
        changes[last + 1] -= size
    return int(changes.cumsum().max())


def bytes_moved(
    function: Callable[..., mx.array], queries: mx.array, pools: list[mx.array]
) -> tuple[int, int]:
    """What a graph reads of the pools and of copies of them, and all else that it reads or writes.

    A function that `mx.compile` fuses counts as its separate operations.
    """
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, queries, *pools)
    (inputs,) = (event["inputs"] for event in events if event["type"] == "inputs")
    is_kv, kv, others = {name for name, *_ in inputs[1:]}, 0, 0
    for node in (event for event in events if event["type"] == "primitive"):
        sizes = {x: math.prod(shape) * kind.size for x, shape, kind in node["inputs"]}
        ((out, shape, dtype),) = node["outputs"]
        source, written = node["inputs"][0][0], math.prod(shape) * dtype.size
        if source in is_kv and node["name"] in (*VIEWS, "Gather", "AsType"):
            is_kv.add(out)
        if node["name"] == "Gather":
            sizes[source] = written
        if node["name"] not in VIEWS:
            kv += sum(size for name, size in sizes.items() if name in is_kv)
            others += written + sum(size for name, size in sizes.items() if name not in is_kv)
    return kv, others
