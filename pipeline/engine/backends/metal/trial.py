"""Tries a kernel on this machine: it must compile, match the plain path, and win a race.

Run as a module, this prints the verdict, so that a kernel that crashes takes no engine with it.
"""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from time import perf_counter

import mlx.core as mx

from pipeline.engine.backends.metal.pages import KERNELS
from pipeline.engine.kv.page_plan import PagePlan, Span
from pipeline.engine.kv.page_table import PagePool, PageTable
from pipeline.engine.kv.pages import Pages
from pipeline.engine.model.specs import AttentionSpec, Quantization

PASSED, SLOWER = "passed", "was slower"

ROWS, PREFIX, OWN = 32, 1000, 500  # a batch some way into its answers
# Whether all rows or one, tokens for each, a window, and sinks. MLX compiles another kernel for the
# small inputs of one row, and 40 tokens are a prompt, which is read through MLX.
_STEPS = (True, 3, None, False), (True, 1, 100, True), (False, 1, 5, False), (False, 40, None, True)
_TIMEOUT = 40  # seconds; less than a supervisor waits for an engine that does nothing
_COMMAND = [sys.executable, "-P", "-m", __name__]


def verdict(kernel: str, spec: AttentionSpec) -> str:
    """PASSED, SLOWER, or how it failed."""
    shape = json.dumps(vars(spec) | {"dtype": str(spec.dtype).rpartition(".")[2]})
    try:
        done = subprocess.run(
            [*_COMMAND, kernel, shape], capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return "hung"
    if done.returncode == 0:
        return done.stdout.strip().rpartition("\n")[2]
    if done.returncode in (-signal.SIGINT, -signal.SIGTERM):
        raise KeyboardInterrupt  # the run is being stopped, which is no verdict
    cause = done.stderr.strip().rpartition("\n")[2][:200] or f"exit status {done.returncode}"
    return f"crashed ({cause})"


def run(kernel: str, spec: AttentionSpec) -> str:
    """The race is against what would run otherwise: the kernels before this one, or none."""
    kinds: list[type[Pages]] = [Pages, *KERNELS.values()]
    place = kinds.index(KERNELS[kernel])
    plain, rival, ours = (_Scene(kinds[index], spec) for index in (0, place - 1, place))
    try:
        # All are queued before any is read, so that a write that overtakes a read would show.
        results = [[scene.step(*step) for step in _STEPS] for scene in (plain, ours)]
        for expected, got in zip(*results, strict=True):
            if not (error := float(mx.abs(got - expected).max() / mx.abs(expected).max())) < 0.03:
                return f"gave wrong results (off by {error:.2g})"
        times = [(rival.seconds(), ours.seconds()) for _ in range(3)]
    except (RuntimeError, ValueError) as error:
        return f"failed ({' '.join(str(error).split())[:200]})"
    theirs, own = map(min, zip(*times, strict=True))
    return PASSED if own < theirs else SLOWER


class _Scene:
    """One layer's pages, filled with the same random rows whatever their kind."""

    def __init__(self, kind: type[Pages], spec: AttentionSpec) -> None:
        self._spec, self._pages, pool = spec, kind(spec, flash=False), PagePool(None)
        prefix, self._length = PageTable([], [0]), PREFIX + OWN
        size = prefix.missing(PREFIX) + ROWS * prefix.missing(OWN + 64)
        pool.resize(size)
        self._pages.resize(size)
        pool.extend(prefix, PREFIX)
        self._tables = [pool.fork(prefix, PREFIX) for _ in range(ROWS)]
        self._fill(Span(prefix, 0, PREFIX))
        for table in self._tables:
            pool.extend(table, self._length + 64)
            self._fill(Span(table, PREFIX, self._length))

    def _inputs(self, plan: PagePlan) -> list[mx.array]:
        spec, count = self._spec, len(plan.context_lengths)
        sizes = spec.key_size, spec.key_size, spec.value_size
        heads = spec.query_heads, spec.kv_heads, spec.kv_heads
        keys = mx.random.split(mx.random.key(int(plan.places.blocks[0]) + 1000 * count), 3)
        return [
            mx.random.normal((count, *shape), key=key).astype(spec.dtype)
            for *shape, key in zip(heads, sizes, keys, strict=True)
        ]

    def _fill(self, span: Span) -> None:
        plan = PagePlan([span], None)
        self._pages.write(plan.places, *self._inputs(plan)[1:])
        mx.eval(self._pages.pending())

    def _plan(self, everyone: bool, tokens: int, window: int | None) -> PagePlan:
        tables = self._tables if everyone else self._tables[:1]
        return PagePlan([Span(x, self._length, self._length + tokens) for x in tables], window)

    def _layer(self, plan: PagePlan, inputs: list[mx.array], sinks: mx.array | None) -> mx.array:
        self._pages.write(plan.places, *inputs[1:])
        # Sharp enough that a few tokens decide each result, so a misplaced one shows.
        out = self._pages.attend(plan, inputs[0], 3 * self._spec.key_size**-0.5, sinks)
        mx.async_eval(out, self._pages.pending())
        return out

    def step(self, everyone: bool, tokens: int, window: int | None, sinks: bool) -> mx.array:
        plan = self._plan(everyone, tokens, window)
        floors = mx.linspace(0, 12, self._spec.query_heads).astype(self._spec.dtype)
        return self._layer(plan, self._inputs(plan), floors if sinks else None).astype(mx.float32)

    def seconds(self) -> float:
        plan = self._plan(True, 1, self._spec.window)
        mx.eval(inputs := self._inputs(plan))
        started = perf_counter()
        for _ in range(8):
            self._layer(plan, inputs, None)
            mx.synchronize()  # a real step reaches this layer again only much later
        return perf_counter() - started


if __name__ == "__main__":
    given = AttentionSpec(**json.loads(sys.argv[2]))
    how = given.quantization and Quantization(*given.quantization)
    print(run(sys.argv[1], replace(given, dtype=getattr(mx, str(given.dtype)), quantization=how)))
