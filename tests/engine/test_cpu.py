"""Each CPU kernel against the MLX operation that it replaces, at awkward sizes."""

import ctypes
import os
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.activations import swiglu
from mlx_lm.models.rope_utils import Llama3RoPE

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.fixture
def layers():
    from pipeline.engine.backends.cpu import layers

    return layers


def close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_products(layers, dtype):
    for inputs, outputs in (1, 1), (33, 17), (700, 96):
        stock = nn.Linear(inputs, outputs)
        stock.set_dtype(dtype)
        for rows in (*range(1, 14), 200):
            x = mx.random.normal((rows, 1, inputs))
            close(layers.Linear(stock)(x), stock(x))


def test_elementwise(layers):
    x = 30 * mx.random.normal((5, 3, 1, 22))
    close(layers.swiglu(x, x + 1), swiglu(x, x + 1))
    norm = nn.RMSNorm(22)
    norm.weight = mx.random.normal((22,))
    close(layers.RMSNorm(norm)(x), norm(x))
    offsets = mx.array([0, 1, 7, 90, 300])
    for rope in nn.RoPE(22), nn.RoPE(8, scale=0.5), Llama3RoPE(22, scaling_config={"factor": 8}):
        close(layers.RoPE(rope)(x / 30, offsets), rope(x / 30, offset=offsets))


def test_a_fast_blas_comes_before_mlxs_own():
    code = "import ctypes, pipeline.engine; ctypes.CDLL(None).sgemm_"
    subprocess.run([sys.executable, "-c", code], check=True)


_COUNT_THREADS = """
import sys, psutil
from pipeline.engine.pool import Pool
from pipeline.records import EngineSettings, Model
import mlx.core as mx

Pool(EngineSettings((Model(sys.argv[1]),), batch_size=1, prefill_step=64))
loaded = psutil.Process().num_threads()
mx.eval(mx.ones((512, 512)) @ mx.ones((512, 512)))
print(psutil.Process().num_threads() - loaded)
"""


def test_loading_starts_no_blas_threads_and_leaves_them_to_later_products(tiny_model, tmp_path):
    if not hasattr(ctypes.CDLL(None), "mkl_serv_get_max_threads") or os.cpu_count() < 2:
        pytest.skip("only MKL starts its threads at their first use")
    model = tiny_model(config={"num_hidden_layers": 1, "head_dim": 128})
    variables = {"MKL_NUM_THREADS": "2", "MLX_DISABLE_COMPILE": "1", "XDG_CACHE_HOME": tmp_path}
    command = [sys.executable, "-c", _COUNT_THREADS, model.name]
    assert subprocess.check_output(command, env=os.environ | variables).split() == [b"1"]


def test_openmp_is_told_to_spin_briefly_before_it_loads():
    code = "import pipeline.engine, torch"
    variables = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    variables["OMP_DISPLAY_ENV"] = "verbose"
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert set(re.findall(rb"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {b"3000"}
