"""Tries an option on this machine: it must run, give right results, and win a race.

Run as a module, this prints the verdict, so that a kernel that crashes takes no engine with it.
"""

import copyreg
import faulthandler
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from pkgutil import resolve_name
from time import perf_counter
from typing import TypeAlias

import mlx.core as mx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from pipeline.engine.devices.metal.delta import DeltaSpec
from pipeline.engine.devices.metal.scenes import DeltaScene, PagesScene, Scene
from pipeline.engine.model.specs import AttentionSpec

PASSED = "passed"
SLOWER = "was slower"
Spec: TypeAlias = AttentionSpec | DeltaSpec

# Seconds for one stage, which compiles a few kernels at most. Imports and earlier stages do not
# count. It is less than a supervisor waits for an engine that does nothing.
_PATIENCE = 40
_COMMAND = [sys.executable, "-P", "-m", __name__]

copyreg.pickle(mx.Dtype, lambda dtype: (resolve_name, (str(dtype),)))  # a spec has one


class Undecided(Exception):
    """The trial did not reach its end, which may say more of the night than of the option."""


@retry(
    retry=retry_if_exception_type(Undecided),
    stop=stop_after_attempt(3),
    wait=wait_fixed(2),
    reraise=True,
)
def verdict(option: str, spec: Spec, others: Collection[str]) -> str:
    """PASSED, SLOWER, or how wrong it was. The `others` have passed, and are used beside it."""
    given = pickle.dumps((option, spec, others))
    done = subprocess.run(_COMMAND, input=given, capture_output=True)
    said, complaint = (x.decode(errors="replace").strip() for x in (done.stdout, done.stderr))
    if done.returncode == 0:
        return said.rpartition("\n")[2]
    if done.returncode in (-signal.SIGINT, -signal.SIGTERM):
        raise KeyboardInterrupt  # the run is being stopped
    if "Timeout (" in complaint:  # as faulthandler puts it
        raise Undecided("hung")
    cause = complaint.rpartition("\n")[2][:200] or f"exit status {done.returncode}"
    raise Undecided(f"failed ({cause})")


def run(
    option: str, spec: Spec, others: Collection[str], next_stage: Callable[[], None] = lambda: None
) -> str:
    def scene(*options: str) -> Scene:
        next_stage()
        if isinstance(spec, DeltaSpec):
            return DeltaScene(options, spec)
        return PagesScene(options, spec)

    for error in scene(option, *others).errors():
        next_stage()
        if not error <= 1:
            return f"gave wrong results ({error:.2g} times what rounding may cost)"
    rival = scene(*others).work(option)
    ours = scene(option, *others).work(option)
    times = []
    for _ in range(4):
        next_stage()
        times.append((_seconds(rival), _seconds(ours)))
    theirs, own = map(min, zip(*times, strict=True))
    return PASSED if own < theirs else SLOWER


def _seconds(work: Callable[[], None]) -> float:
    started = perf_counter()
    work()
    mx.synchronize()
    return perf_counter() - started


def _main() -> None:
    def next_stage() -> None:
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)

    option, spec, others = pickle.load(sys.stdin.buffer)
    try:
        print(run(option, spec, others, next_stage))
    except (RuntimeError, ValueError) as error:  # a compiler's runs over many lines
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    _main()
