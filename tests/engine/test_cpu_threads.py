"""The CPU kernels' threads, and those of the BLAS."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.nn as nn
import numpy as np
import pytest

from pipeline.system import machine

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_cores_follow_a_containers_quota(tmp_path, monkeypatch, files, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == count


_MULTIPLY = """
import os, sys, threading
if sys.argv[1] == "pinned":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from pipeline.engine.devices.cpu import matmul, threads
import numpy as np

def right():
    x, out = np.ones((50, 64), "f"), np.zeros((50, 256), "f")
    panels = matmul.pack(np.ones((1, 256, 64), "f"))
    matmul.multiply(threads.team(), x, matmul.blocks((50,), 256), panels, out)
    return (out == 64).all()

before = threading.active_count()
assert all(right() for _ in range(200))
if not os.fork():  # a child has the team, and none of its workers
    os._exit(not right())
assert os.wait()[1] == 0
print(threading.active_count() - before + 1)
"""


@pytest.mark.parametrize(("how", "asked", "count"), [("pinned", "", 1), ("free", "5", 5)])
def test_threads_follow_affinity_or_the_users_word(how, asked, count):
    variables = {k: v for k, v in os.environ.items() if k != "NUMBA_NUM_THREADS"}
    variables |= {"NUMBA_NUM_THREADS": asked} if asked else {}
    command = [sys.executable, "-c", _MULTIPLY, how]
    assert int(subprocess.check_output(command, env=variables, timeout=120)) == count


def test_two_engines_in_one_process_take_turns_with_the_team():
    from pipeline.engine.devices.cpu import layers

    layer = layers.Linear(nn.Linear(256, 256))
    inputs = np.random.default_rng(0).random((400, 9, 256), np.float32)
    with ThreadPoolExecutor(3) as engine:
        assert (np.stack(list(engine.map(layer, inputs))) == layer(inputs)).all()


_COMPILE = """
from pipeline.engine.devices.cpu import threads
threads.team()
"""


def test_compiling_is_announced_and_happens_once(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for notices in 1, 0:
        done = subprocess.run([sys.executable, "-c", _COMPILE], env=variables, capture_output=True)
        assert (done.returncode, done.stderr.count(b"Compiling CPU kernels")) == (0, notices)


def test_a_fast_blas_comes_before_mlxs_own():
    code = "import ctypes, pipeline.engine; ctypes.CDLL(None).sgemm_"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_openmp_is_told_to_spin_briefly_before_it_loads():
    code = "import pipeline.engine, torch"
    variables = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    variables["OMP_DISPLAY_ENV"] = "verbose"
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert set(re.findall(rb"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {b"3000"}
