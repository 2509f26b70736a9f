"""A layer's weights, packed for the kernels in no more bits than they were stored in."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pipeline.engine.devices.cpu import dots, matmul, quantized
from pipeline.engine.devices.cpu.arrays import host
from pipeline.engine.devices.cpu.simd import BFLOAT16, FLOAT16, LANES, aligned
from pipeline.engine.devices.cpu.threads import team

_HALVES = {mx.bfloat16: BFLOAT16, mx.float16: FLOAT16}
_LEAST_VALUES = {4: 2**-1, 8: 2**-9}  # of E2M1 and E4M3
_NVFP4_RANGE = 6 * 448  # its largest code times its largest scale


class Weights:
    """One matrix, or one for each expert."""

    activations: type | None = None  # the integers that its inputs are rounded to

    def __init__(self, *parts: mx.array | np.ndarray) -> None:
        self.outputs: int = parts[0].shape[-2]
        self._inputs: int = parts[0].shape[-1]
        self._panels = matmul.pack(*(_raw(x).reshape(-1, *x.shape[-2:]) for x in parts))

    def times(self, x: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
        """x @ weight.T. `counts` is how many of the rows go to each expert, in order."""
        if x.shape[1] != self._inputs or len(counts) > len(self._panels):  # no kernel checks
            raise ValueError(f"inputs of size {x.shape[1]} do not fit weights for {self._inputs}")
        # Threads that write halves of one cache line would slow each other.
        out = aligned((len(x), self._panels.shape[1] * LANES))
        row_bytes = x.shape[1] * np.dtype(self.activations or np.float32).itemsize
        self._multiply(x, matmul.blocks(counts, row_bytes), out)
        return out[:, : self.outputs]

    def _multiply(self, x: np.ndarray, blocks: np.ndarray, out: np.ndarray) -> None:
        matmul.multiply(team(), x, blocks, self._panels, out)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        rows = matmul.unpack(self._panels, indices)
        if rows.dtype == BFLOAT16:
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return host(rows.view(np.float16) if rows.dtype == FLOAT16 else rows)


class QuantizedWeights(Weights):
    def __init__(self, layer: nn.Module) -> None:
        self._bits, self._group, self._affine = layer.bits, layer.group_size, layer.mode == "affine"
        super().__init__(*self._parts(layer))
        self._inputs = self._inputs * 32 // layer.bits
        if layer.mode in ("affine", "mxfp4"):
            self.activations = dots.ACTIVATIONS.get(layer.bits)

    def _parts(self, layer: nn.Module) -> list[np.ndarray]:
        codes = np.array(layer.weight, copy=False).view(np.float32)  # to lie beside the scales
        if self._affine:
            return [codes, host(layer.scales), host(layer.biases)]
        if layer.mode == "nvfp4":
            scales = host(mx.from_fp8(layer.scales, mx.float32))
            if (whole := layer.get("global_scale")) is not None:
                scales = scales * host(whole).reshape(-1, 1, 1) / _NVFP4_RANGE
        else:
            scales = np.ldexp(np.float32(1), np.array(layer.scales).astype(np.int32) - 127)
        return [codes, scales * _LEAST_VALUES[self._bits]]

    def _multiply(self, x: np.ndarray, blocks: np.ndarray, out: np.ndarray) -> None:
        given = team(), x, blocks, self._panels, out
        if self.activations is None:
            quantized.multiply_exactly(*given, self._bits, self._group, self._affine)
        else:
            quantized.multiply(*given, np.empty(0, self.activations), self._group, self._affine)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        out = np.empty((len(indices), self._inputs), np.float32)
        quantized.look_up(self._panels, indices, out, self._bits, self._group, self._affine)
        return out


def _raw(x: mx.array | np.ndarray) -> np.ndarray:
    if isinstance(x, mx.array) and (half := _HALVES.get(x.dtype)):
        return np.array(x.view(mx.uint16), copy=False).view(half)
    return host(x)


def packed(layer: nn.Module) -> Weights:
    return QuantizedWeights(layer) if "scales" in layer else Weights(layer.weight)
