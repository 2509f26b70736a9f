"""Between MLX's arrays and NumPy's, which the kernels take.

Converting at every layer would cost more than some kernels do. So a model's own code runs on NumPy
arrays, wherever it works with them.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias, TypeVar, cast

import mlx.core as mx
import numpy as np

from pipeline.engine.model.network import Forward
from pipeline.engine.model.specs import MlxLmCache

Array: TypeAlias = mx.array | np.ndarray
X = TypeVar("X", bound=Array)


_graphs: list[io.StringIO] = []


@contextmanager
def watching() -> Iterator[io.StringIO]:
    """Collects the graph of all that MLX computes for the kernels, in Graphviz's language."""
    _graphs.append(graph := io.StringIO())
    try:
        yield graph
    finally:
        _graphs.remove(graph)


def on_numpy(forward: Forward) -> Forward:
    """Feed a model NumPy tokens. Each stand-in returns the kind of array that it was given."""

    def run(
        tokens: mx.array, caches: list[MlxLmCache], picks: list[int], narrows: bool = False
    ) -> mx.array | None:
        return forward(cast(mx.array, np.array(tokens)), caches, picks, narrows)

    return run


def view(x: Array) -> np.ndarray:
    """As float32, with no copy if it is that already."""
    if isinstance(x, mx.array):
        for graph in _graphs:
            mx.export_to_dot(graph, x)
        return np.array(x if x.dtype == mx.float32 else x.astype(mx.float32), copy=False)
    return x


def host(x: Array) -> np.ndarray:
    return np.ascontiguousarray(x if type(x) is np.ndarray else view(x), np.float32)


def like(given: X, result: np.ndarray) -> X:
    return result if type(given) is np.ndarray else mx.array(result)  # type: ignore[return-value]


def padded(x: np.ndarray, multiple: int) -> np.ndarray:
    """With zeros along its last axis."""
    spare = -x.shape[-1] % multiple
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x
