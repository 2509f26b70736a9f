"""Runs a routine on every core.

OpenMP ends a parallel loop by waiting for all its threads, even one that a busy process kept from
starting. Here the caller offers each worker a ticket, works through the tasks itself, and takes
back the tickets that are left. So it waits only for threads that hold a task.
"""

import ctypes
import os
import threading
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from pipeline.engine.devices.cpu.jit import (
    Compiled,
    Memory,
    Pointer,
    instruction,
    kernel,
    pointer,
    routine,
)
from pipeline.engine.devices.cpu.simd import aligned
from pipeline.system import machine

# A team is an array. These are its fields: three semaphores, and then numbers.
_TICKETS, _DONE, _FREE, _SIZE, _ROUTINE, _ARGUMENTS, _NEXT_TASK = 0, 8, 16, 24, 25, 26, 32
_SPINS = 1000  # before a thread sleeps: enough to bridge the Python between two kernels

_post, _wait, _try_wait = (
    types.ExternalFunction(name, types.int32(types.CPointer(types.int64)))
    for name in ("sem_post", "sem_wait", "sem_trywait")
)
_yield = types.ExternalFunction("sched_yield", types.int32())
_INT = ir.IntType(64)
_ENTRY = ir.FunctionType(ir.VoidType(), [_INT, _INT])  # a thread, and its arguments' address


@cache
def team() -> np.ndarray:
    """The process's threads, which kernels take as their first argument."""
    state = aligned((_NEXT_TASK + 8,), np.int64)
    for semaphore, value in (_TICKETS, 0), (_DONE, 0), (_FREE, 1):
        ctypes.CDLL(None).sem_init(state[semaphore:].ctypes, 0, value)
    state[_SIZE] = int(os.environ.get("NUMBA_NUM_THREADS") or machine.usable_cores())
    _work(state, 0)  # compiles it in this thread
    for thread in range(1, state[_SIZE]):
        threading.Thread(target=_work, args=(state, thread), daemon=True).start()
    return state


@instruction(types.int64)
def size(builder: ir.IRBuilder, team: Memory) -> ir.Value:
    return builder.load(team.at(builder, _INT(_SIZE), _INT))


@instruction(types.int64)
def claim(builder: ir.IRBuilder, team: Memory) -> ir.Value:
    """The next task's number. Threads take tasks as they finish, since cores differ in speed."""
    counter = team.at(builder, _INT(_NEXT_TASK), _INT)
    return builder.atomic_rmw("add", counter, _INT(1), "monotonic")


@routine
def claim_range(team: np.ndarray, count: int, each: int) -> tuple[int, int]:
    """The next few of `count` things. Past the last, an empty range."""
    first = claim(team) * each
    return first, min(first + each, count)


@intrinsic
def parallel(
    typing: Context, team: types.Type, body: types.Type, arguments: types.Type
) -> tuple[Signature, Compiled]:
    """Calls `body(thread, *arguments)` on some of the team's threads. It must `claim` its tasks."""
    called = body.get_call_type(typing, (types.int64, *arguments), {})
    compiled = body.dispatcher.overloads[called.args]
    share = typing.resolve_value_type(_share)
    shared = share.get_call_type(typing, (team, types.int64, types.int64), {})

    def build(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]
    ) -> None:
        # The arguments stay on this stack, and `entry` calls the body with them.
        kept = cgutils.alloca_once_value(builder, args[2])
        entry = ir.Function(builder.module, _ENTRY, builder.module.get_unique_name("entry"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        given = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(entry.args[1], kept.type)))
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(inner, compiled.fndesc, called, [entry.args[0], *given])
        inner.ret_void()

        addresses = [builder.ptrtoint(x, _INT) for x in (entry, kept)]
        context.get_function(share, shared)(builder, [args[0], *addresses])

    return types.void(team, body, arguments), build


@routine
def _share(team: np.ndarray, entry: int, arguments: int) -> None:
    _take(pointer(team, _FREE))
    team[_ROUTINE], team[_ARGUMENTS], team[_NEXT_TASK] = entry, arguments, 0
    for _ in range(1, size(team)):
        _post(pointer(team, _TICKETS))
    _enter(entry, 0, arguments)
    for _ in range(1, size(team)):
        if _try_wait(pointer(team, _TICKETS)):
            _take(pointer(team, _DONE))
    _post(pointer(team, _FREE))


@kernel
def _work(team: np.ndarray, thread: int) -> None:
    while thread:
        _take(pointer(team, _TICKETS))
        _enter(team[_ROUTINE], thread, team[_ARGUMENTS])
        _post(pointer(team, _DONE))


@routine
def _take(semaphore: Pointer) -> None:
    for _ in range(_SPINS):
        if not _try_wait(semaphore):
            return
        _yield()
    while _wait(semaphore):  # a signal interrupted it
        pass


@instruction(types.void)
def _enter(builder: ir.IRBuilder, entry: ir.Value, thread: ir.Value, arguments: ir.Value) -> None:
    builder.call(builder.inttoptr(entry, _ENTRY.as_pointer()), [thread, arguments])
