"""How kernels are compiled, and how they reach instructions that numba has no name for."""

import zlib
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Signature

from pipeline.feedback import errors

Compiled: TypeAlias = Callable[..., Any]  # numba works out a function's types when it is called
Decorator: TypeAlias = Callable[[Compiled], Compiled]
Pointer: TypeAlias = np.ndarray  # inside a kernel: indexed like a flat array, with no bounds

# What numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can change.
FEATURES = frozenset(
    flag[1:] for flag in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    if flag.startswith("+")
)  # fmt: skip

_njit = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)
# Only compiled code calls these.
allocating: Decorator = _njit(no_cpython_wrapper=True)
_bare = partial(_njit, no_cpython_wrapper=True, _nrt=False)  # counts no references to its arrays
routine: Decorator = _bare()
inline: Decorator = _bare(forceinline=True)
loose: Decorator = _bare(fastmath={"reassoc", "contract", "nsz"})  # LLVM may vectorize its sums

_HERE = Path(__file__).parent
_VERSION = zlib.crc32(b"".join(file.read_bytes() for file in sorted(_HERE.glob("*.py"))))


def kernel(function: Compiled) -> Compiled:
    """Python calls it, and it is kept on disk.

    numba notices a change to the kernel's own file only, so each version of them all gets a folder.
    """
    base = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(Path(base or _HERE / "__pycache__", f"kernels-{_VERSION:08x}"))
    try:
        return _njit(cache=True, nogil=True)(function)
    finally:
        numba.config.CACHE_DIR = base


class _Announcer(event.Listener):
    """Says why nothing seems to happen, the first time that a kernel is not on disk."""

    _said = False

    def on_start(self, started: event.Event) -> None:
        if not self._said and started.data["dispatcher"].__module__.startswith(__package__):
            self._said = True
            errors.waiting.warning(
                "Compiling CPU kernels, which takes up to a minute. They are kept for next time."
            )

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())


class Memory(NamedTuple):
    """A contiguous array or a pointer, as an instruction sees it."""

    start: ir.Value
    dtype: types.Type

    def at(self, builder: ir.IRBuilder, offset: ir.Value, kind: ir.Type) -> ir.Value:
        """The address of an element, as that of a `kind`."""
        return builder.bitcast(builder.gep(self.start, [offset]), kind.as_pointer())


def instruction(result: types.Type | Callable[[types.Type], types.Type]) -> Decorator:
    """Makes a function that writes LLVM code callable from kernels, without its first argument.

    `result` is its type, or gives that from the first argument's. Integers arrive as 64 bits, and
    floats as 32.
    """

    def decorate(emit: Compiled) -> Compiled:
        def build(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
        ) -> ir.Value:
            def operand(kind: types.Type, value: ir.Value) -> ir.Value | Memory:
                if isinstance(kind, types.Array):
                    value = context.make_array(kind)(context, builder, value).data
                return Memory(value, kind.dtype) if hasattr(kind, "dtype") else value

            return emit(builder, *map(operand, signature.args, args))

        @wraps(emit)
        def resolve(_: object, *kinds: types.Type) -> tuple[Signature, Compiled]:
            returned = result if isinstance(result, types.Type) else result(kinds[0])
            return returned(*map(_widened, kinds)), build

        return numba.extending.intrinsic(resolve)

    return decorate


def _widened(kind: types.Type) -> types.Type:
    if isinstance(kind, types.Integer):
        return types.int64
    return types.float32 if isinstance(kind, types.Float) else kind


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=("reassoc", "nnan") if "reduce.f" in name else ())


@instruction(lambda memory: types.CPointer(memory.dtype))
def pointer(builder: ir.IRBuilder, memory: Memory, offset: ir.Value) -> ir.Value:
    """To an element of a contiguous array, counted as if it were flat."""
    return builder.gep(memory.start, [offset])


@instruction(lambda example: types.CPointer(example.dtype))
def like_memory(builder: ir.IRBuilder, example: Memory, memory: Memory) -> ir.Value:
    """The second's bytes, as elements of the first's type."""
    return builder.bitcast(memory.start, example.start.type)


@instruction(types.void)
def prefetch(builder: ir.IRBuilder, memory: Memory, offset: ir.Value) -> None:
    """Start fetching a cache line. The offset may lie past the end."""
    word, address = ir.IntType(32), memory.at(builder, offset, ir.IntType(8))
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, word(0), word(2), word(1))
