"""The CPU's products against MLX's, for every way that weights are stored."""

import os
import platform
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

pytestmark = pytest.mark.usefixtures("cpu_kernels")

INTEGER = [(group, bits, "affine") for group in (32, 64, 128) for bits in (4, 8)]
INTEGER += [(32, 4, "mxfp4")]
OTHERS = [(64, bits, "affine") for bits in (2, 3, 5, 6)] + [(32, 8, "mxfp8"), (16, 4, "nvfp4")]


@pytest.fixture
def layers():
    from pipeline.engine.devices.cpu import layers

    mx.random.seed(0)
    return layers


def close(ours, theirs, within=1e-5):
    ours, theirs = np.array(ours), np.array(theirs)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= within * np.abs(theirs).max()


def exact(layer):
    layer._weights.activations = None
    return layer


def unpacked(layer):
    how = layer.group_size, layer.bits, layer.mode
    weight = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), *how)
    return np.array(weight.astype(mx.float32)).astype(np.float64)


def rounded(x, group, bits):
    from pipeline.engine.devices.cpu import dots

    if bits not in dots.ACTIVATIONS:
        return x
    groups = x.reshape(-1, min(group, 64))
    largest = np.float32(dots.LARGEST_BYTE if bits == 4 else dots.LARGEST_SHORT)
    scales = np.maximum(np.abs(groups).max(axis=1, keepdims=True), 1e-30) / largest
    return (np.rint(groups * (1 / scales)) * scales).reshape(x.shape)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_plain_weights(layers, dtype):
    for inputs, outputs in (1, 1), (33, 17), (700, 96):
        stock = nn.Linear(inputs, outputs)
        stock.set_dtype(dtype)
        ours = layers.Linear(stock)
        for rows in (*range(1, 14), 200):
            x = mx.random.normal((rows, 1, inputs))
            close(ours(x), stock(x))


@pytest.mark.parametrize("how", INTEGER + OTHERS, ids=str)
def test_quantized_weights_multiply_exactly_on_request(layers, how):
    stock = nn.Linear(896, 41, bias=False).to_quantized(*how)
    x = np.array(mx.random.normal((9, 896)))
    close(exact(layers.Linear(stock))(x), x @ unpacked(stock).T)


@pytest.mark.parametrize("how", INTEGER, ids=str)
def test_integer_products_lose_only_the_rounding_of_their_inputs(layers, how):
    stock = nn.Linear(896, 41, bias=False).to_quantized(*how)
    ours, x = layers.Linear(stock), np.array(mx.random.normal((700, 896)))
    x[1] = 0
    whole = ours(x)
    close(whole, rounded(x, *how[:2]) @ unpacked(stock).T)
    for rows in range(1, 10):
        assert (ours(x[5 : 5 + rows]) == whole[5 : 5 + rows]).all()


@pytest.mark.parametrize("how", INTEGER, ids=str)
def test_the_largest_codes_and_inputs_overflow_nothing(layers, how):
    stock = nn.Linear(128, 6, bias=False).to_quantized(*how)
    words = [0, 0xFFFFFFFF, 0x77777777, 0x0000FFFF, 0xF0F0F0F0, 0xFF00FF00]
    stock.weight = mx.broadcast_to(mx.array(words, mx.uint32)[:, None], stock.weight.shape) + 0
    signs = [np.where(np.arange(128) // run % 2, -1, 1) for run in (1, 2, 4, 128)]
    x = np.array([*signs, *(-row for row in signs)], np.float32)
    close(layers.Linear(stock)(x), x @ unpacked(stock).T)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_no_number_spoils_its_own_row_only(layers, bad):
    x = np.ones((2, 64), np.float32)
    x[0, 5] = bad
    out = layers.Linear(nn.Linear(64, 8).to_quantized())(x)
    assert np.isfinite(out).tolist() == [[False] * 8, [True] * 8]


@pytest.mark.parametrize(
    "how", [mx.float32, mx.bfloat16, mx.float16, *INTEGER[2:], *OTHERS], ids=str
)
def test_an_embedding_looks_rows_up_in_its_head(layers, how):
    stock = nn.Embedding(70, 896)
    if isinstance(how, tuple):
        stock = stock.to_quantized(*how)
    else:
        stock.set_dtype(how)
    ours, tokens = exact(layers.Embedding(stock)), mx.array([[69, 0, 17], [8, 33, 8]])
    close(ours(tokens), stock(tokens).astype(mx.float32))
    x = mx.random.normal((2, 896))
    close(ours.as_linear(x), x @ stock(mx.arange(70)).T)
    with pytest.raises(IndexError):
        ours(np.array([70]))


@pytest.mark.parametrize("how", [None, INTEGER[2], INTEGER[-1], OTHERS[-1]], ids=str)
def test_experts(layers, how):
    stock = SwitchLinear(64, 21, 7)
    stock.bias = mx.random.normal((7, 21))
    stock = stock.to_quantized(*how) if how else stock
    ours = layers.Experts(stock)
    # A token for all its experts, each with its own inputs, and sorted.
    for x, indices in ((3, 1, 1), (3, 2)), ((3, 2, 1), (3, 2)), ((90, 1), (90,)):
        x, indices = mx.random.normal((*x, 64)), mx.random.randint(1, 6, indices)
        seen = mx.array(rounded(np.array(x), *how[:2])) if how in INTEGER else x
        close(ours(x, indices), stock(seen, indices))


def test_experts_with_a_scale_each(layers):
    """MLX runs these on a GPU only. An expert's scale is its largest weight, over 6 times 448."""
    stock = SwitchLinear(64, 21, 2, bias=False).to_quantized(16, 4, "nvfp4")
    x, indices = mx.random.normal((2, 1, 64)), mx.arange(2)
    expected = stock(x, indices) * mx.array([1, 3])[:, None, None]
    stock.global_scale = mx.array([2688.0, 8064.0])
    close(layers.Experts(stock)(x, indices), expected)


def test_inputs_of_another_size_are_refused(layers):
    for stock in nn.Linear(64, 8), nn.Linear(64, 8).to_quantized():
        with pytest.raises(ValueError, match="size 128 do not fit weights for 64"):
            layers.Linear(stock)(np.ones((1, 128), np.float32))


def test_weights_stay_near_their_stored_size(layers):
    for how in INTEGER + OTHERS[:-1]:
        stock = nn.Linear(256, 64, bias=False)
        stock.set_dtype(mx.bfloat16)
        stock = stock.to_quantized(*how)
        held = layers.Linear(stock)._weights._panels.nbytes
        assert held == layers.size(stock) < 1.3 * sum(x.nbytes for x in stock.parameters().values())


_COMPILE = """
import numpy as np
from numba import typeof
from pipeline.engine.devices.cpu import dots, quantized, simd
floats, numbers = np.ones((1, 1), "f"), np.ones((1, 1), int)
given = numbers[0], floats, numbers, floats[None, None], floats, np.ones(0, np.int8), 64, True
quantized.multiply.compile(signature := tuple(map(typeof, given)))
print(dots.NAME, simd.LANES, quantized.multiply.inspect_asm(signature).count("vpdpbusd"))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for another x86")
@pytest.mark.parametrize(("features", "lanes"), [("+avxvnni", 16), ("+avx512bw,+avx512vnni", 32)])
def test_vnni_is_used_where_there_is_some(tmp_path, features, lanes):
    variables = {"NUMBA_CPU_FEATURES": f"+avx2,+fma,{features}", "NUMBA_CPU_NAME": "haswell"}
    variables["NUMBA_CACHE_DIR"] = str(tmp_path)
    said = subprocess.check_output([sys.executable, "-c", _COMPILE], env=os.environ | variables)
    assert said.split()[:2] == [b"VNNI", b"%d" % lanes]
    assert int(said.split()[2]) >= 16
