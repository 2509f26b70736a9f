"""Runs `mx.fast.metal_kernel`s on the CPU: the source that MLX generates, under metal_shim.h."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

_real = mx.fast.metal_kernel
_FLAGS = ["-std=c++14", "-O1", "-shared", "-fPIC", "-Wno-attributes", "-U_FORTIFY_SOURCE"]
_FLAGS += ["-fsanitize=bounds", "-fsanitize-undefined-trap-on-error"]  # for a thread's own arrays


class Pools:
    """A kernel may index past a view of a pool's beginning, so its bounds are the pool's."""

    def __init__(self, beginning):
        self._beginning, self._pools = beginning, {}

    def beginning(self, pool):
        view = self._beginning(pool)
        self._pools[id(view)] = view, pool
        return view

    def whole(self, x):
        view, pool = self._pools.get(id(x), (x, x))
        if pool is not view:  # MLX would put fewer than eight elements in another address space
            assert _address(view) == _address(pool) and view.size >= 8
        return pool


def _address(x):
    return np.array(x.view(mx.uint8), copy=False).ctypes.data


def metal_kernel(pools, *definition):
    kernel, compiled = _real(*definition), {}

    def call(inputs, **launch):
        inputs = [pools.whole(x) for x in inputs]
        key = repr([launch["template"], [(x.dtype, x.ndim > 0) for x in inputs]])
        if key not in compiled:
            compiled[key] = _compile(_generated(kernel, inputs, launch))
        mx.eval(inputs)
        mx.synchronize()  # a kernel may write to an input that something else is reading
        first, second = (_run(compiled[key], inputs, launch, backward) for backward in (0, 1))
        if not all(np.array_equal(a, b) for a, b in zip(first, second, strict=True)):
            raise RuntimeError("the result depends on the order of the simdgroups")
        outputs = zip(first, launch["output_shapes"], launch["output_dtypes"], strict=True)
        return [mx.array(raw).view(dtype).reshape(shape) for raw, shape, dtype in outputs]

    return call


def _generated(kernel, inputs, launch):
    """Without Metal, a kernel can be called only while a graph is being exported."""
    events = []
    mx.export_function(events.append, lambda *x: kernel(inputs=list(x), **launch), *inputs)
    (event,) = (event for event in events if event.get("name") == "CustomKernel")
    name, source = event["arguments"][:2]
    return source.replace(name, "entry")


@cache
def _compile(generated):
    source, instance = re.fullmatch(
        r"(.*)\ntemplate \[\[host_name.*\) (.*);\n", generated, re.S
    ).groups()
    arguments = []

    def parameter(found):
        """A Buffer is no pointer, so a kernel that names an input's address space fails here."""
        const, kind, sign, name, index = found.groups()
        pointer = f"({const}{kind}*)data[{index}]"
        if sign == "&":
            arguments.append(f"*{pointer}")
            return f"const {kind} {name}"
        arguments.append(f"{{{pointer}, bytes[{index}] / sizeof({kind})}}")
        return f"shim::Buffer<{const}{kind}> {name}"

    buffer = r"(const |)(?:device|constant) (\w+)([*&]) (\w+) \[\[buffer\((\d+)\)\]\]"
    source = re.sub(buffer, parameter, source)
    source = re.sub(r"threadgroup (\w+) (\w+)\[(.*)\];", r"auto \2 = shim::shared<\1>(\3);", source)
    arguments += [f"shim::{name}" for name in re.findall(r"(\w+) \[\[\1\]\]", source)]
    program = f"""#include "metal_shim.h"
        \n{source}
        static void** data;
        static size_t* bytes;
        extern "C" const char* launch(void** d, size_t* b, uint* grid, uint width, int backward) {{
          data = d, bytes = b;
          auto body = [] {{ {instance}({", ".join(arguments)}); }};
          return shim::dispatch(body, grid, width, backward);
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "c++",
            *_FLAGS,
            "-I",
            Path(__file__).parent,
            "-xc++",
            "-",
            "-o",
            f"{folder}/k.so",
        ]
        done = subprocess.run(command, input=program, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the kernel does not compile: {done.stderr}")
        launch = ctypes.CDLL(f"{folder}/k.so").launch
    launch.restype = ctypes.c_char_p
    return launch


def _run(function, inputs, launch, backward):
    # Views of MLX's own memory, where it is contiguous, so that a write in place is seen.
    views = [np.array(x.flatten().view(mx.uint8), copy=False) for x in map(mx.contiguous, inputs)]
    sizes = zip(launch["output_shapes"], launch["output_dtypes"], strict=True)
    outputs = [np.full(np.prod(shape) * dtype.size, 255, np.uint8) for shape, dtype in sizes]
    arrays = [*map(np.ascontiguousarray, views), *outputs]
    data, sizes = np.array([(x.ctypes.data, x.nbytes) for x in arrays], np.uint64).T.copy()
    grid = np.array(launch["grid"], np.uint32)
    assert launch["threadgroup"][1:] == (1, 1)
    if fault := function(
        data.ctypes, sizes.ctypes, grid.ctypes, launch["threadgroup"][0], backward
    ):
        raise RuntimeError(fault.decode())
    return outputs
