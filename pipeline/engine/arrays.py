"""The two kinds of array that a pass may hold.

The CPU kernels take NumPy arrays, and converting at every layer would cost more than some kernels
do. So on that device a model's own code runs on NumPy arrays, wherever it works with them.
"""

from typing import TypeAlias, cast

import mlx.core as mx
import numpy as np

Array: TypeAlias = mx.array | np.ndarray


def to_mlx(x: Array) -> mx.array:
    return x if isinstance(x, mx.array) else mx.array(x)


def take(x: Array, rows: np.ndarray) -> Array:
    return x[mx.array(rows)] if isinstance(x, mx.array) else x[rows]


def pad_indices(rows: np.ndarray, multiple: int) -> np.ndarray:
    """The last is repeated up to a multiple, unless there are so few that each one costs."""
    spare = -len(rows) % multiple if 2 * len(rows) > multiple else 0
    return np.pad(rows, (0, spare), "edge") if spare else rows


def pad_rows(x: mx.array, multiple: int) -> mx.array:
    rows = pad_indices(np.arange(len(x)), multiple)
    return x[mx.array(rows)] if len(rows) > len(x) else x


def read_tokens(tokens: Array) -> list[int]:
    """Waits until the device has them."""
    return cast(list[int], tokens.tolist())
