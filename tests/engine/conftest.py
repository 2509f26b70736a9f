import shutil
import sys
from functools import cache, partial

import mlx.core as mx
import pytest

from pipeline.engine import hardware, tuning
from pipeline.engine.devices.metal import kernels
from pipeline.records import Model
from pipeline.system import hub
from tests.engine import constrained, metal_shim, tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @cache
    def folder(*args, **kwargs):
        return str(tiny.checkpoint(tmp_path_factory.mktemp("model"), *args, **kwargs))

    def make(family="llama", precision="float32", config=None, **options):
        return hub.pin(Model(folder(family, precision, **(config or {})), **options))

    return make


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return constrained.save_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(autouse=True)
def pure_mlx(request, monkeypatch):
    """MLX's own operations are the default here. `cpu_kernels` and `mac` ask for the others.

    They run on the CPU, whose rounding and freeing of memory the limits here go by, unless a test
    asks for the `gpu`.
    """
    monkeypatch.setenv("PIPELINE_CPU_KERNELS", "0")
    monkeypatch.setattr("pipeline.engine.assembly.on_metal", lambda: False)
    with mx.stream(mx.default_device() if "gpu" in request.fixturenames else mx.cpu):
        if mx.default_device() == mx.cpu:
            mx.disable_compile()  # each new function would wait seconds for g++
            monkeypatch.setattr(mx, "gather_mm", partial(_in_float32, mx.gather_mm))
        else:
            mx.enable_compile()
        yield


@pytest.fixture
def gpu():
    """Where there is one."""


def _in_float32(gather_mm, a, b, *args, **kwargs):
    """MLX's CPU build has this one operation in float32 only. Metal has it in every type."""
    out = gather_mm(a.astype(mx.float32), b.astype(mx.float32), *args, **kwargs)
    return out.astype(mx.result_type(a, b))


@pytest.fixture
def cpu_kernels(monkeypatch, pure_mlx):
    monkeypatch.delenv("PIPELINE_CPU_KERNELS")
    if sys.platform != "linux" or mx.default_device() != mx.cpu:
        pytest.skip("the CPU kernels run on Linux")


@pytest.fixture(params=["mlx", "kernels"])
def either_path(request):
    if request.param == "kernels":
        request.getfixturevalue("cpu_kernels")


@pytest.fixture(autouse=True)
def steady_costs(request, monkeypatch):
    """Timings would make drafting differ between runs, so tests get a device with spare compute."""
    if request.module.__name__.endswith(("test_tuning", "test_night")):
        return
    monkeypatch.setattr(tuning, "decode_curve", lambda *_: [(1, 1.0), (64, 1.5)])
    monkeypatch.setattr("pipeline.engine.assembly.measure_once", lambda _, measure: measure())


@pytest.fixture
def metal(monkeypatch, gpu):
    """Metal kernels run: on the GPU where there is one, and else under the shim."""
    if not hardware.on_metal():
        if not shutil.which("c++"):
            pytest.skip("the shim needs a C++ compiler")
        pools = metal_shim.Pools(kernels.beginning)
        monkeypatch.setattr(kernels, "beginning", pools.beginning)
        monkeypatch.setattr(mx.fast, "metal_kernel", partial(metal_shim.metal_kernel, pools))
    kernels._kernel.cache_clear()
    yield
    kernels._kernel.cache_clear()


@pytest.fixture
def mac(monkeypatch, tmp_path, pure_mlx):
    """The engine takes itself to be on a Mac, and has measured nothing there."""
    monkeypatch.setattr("pipeline.engine.assembly.on_metal", lambda: True)
    monkeypatch.setattr("pipeline.system.measurements.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def plant(metal, monkeypatch):
    """Puts a fault into one kernel's source."""

    def plant(file, right, wrong):
        source = kernels.source
        assert right in source(file)
        planted = source(file).replace(right, wrong)
        monkeypatch.setattr(kernels, "source", lambda x: planted if x == file else source(x))

    return plant


@pytest.fixture(scope="session")
def smol():
    return hub.pin(Model("HuggingFaceTB/SmolLM2-135M-Instruct"))
