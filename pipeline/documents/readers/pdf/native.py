"""Calls a function of PDFium on many glyphs or objects at once.

PDFium answers for one thing at a time, and a page has thousands. Mapping the function over plain
addresses, into arrays, is several times as fast as a loop over ctypes' structures.
"""

import ctypes
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable
from functools import cache
from itertools import repeat

import numpy as np

from pipeline.documents.readers.pdf.geometry import Floats, Indices

Argument = int | Indices  # the same for every call, or one for each


def address(pointer: ctypes._Pointer) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def results(function: CFuncPtr, *arguments: Argument) -> Indices:
    """What each call returns: a number, or an address."""
    return np.array(_call(function, arguments), np.int64)


def outputs(function: CFuncPtr, *arguments: Argument) -> Floats:
    """A row for each call, of what it writes through the pointers that follow these arguments."""
    pointers = function.argtypes[len(arguments) :]
    kinds: list[type[ctypes._SimpleCData]] = [each._type_ for each in pointers]  # type: ignore
    count = max(len(each) for each in arguments if not isinstance(each, int))
    size = ctypes.sizeof(kinds[0])
    # PDFium's structures, for a box and a matrix, are made of floats.
    number = np.dtype("f" if issubclass(kinds[0], ctypes.Structure) else kinds[0])
    written = np.zeros((count, len(kinds) * size // number.itemsize), number)
    start = written.ctypes.data
    places = [
        range(start + size * at, start + written.nbytes, size * len(kinds))
        for at in range(len(kinds))
    ]
    _call(function, arguments, *places)
    return written.astype(np.float64)


def _call(function: CFuncPtr, arguments: Iterable[Argument], *places: range) -> list[int]:
    columns = [repeat(each) if isinstance(each, int) else each.tolist() for each in arguments]
    return list(map(_on_addresses(function.__name__), *columns, *places))  # type: ignore


@cache
def _on_addresses(name: str) -> Callable[..., int]:
    from pypdfium2 import raw

    function = getattr(raw, name)
    kinds = [
        ctypes.c_size_t if issubclass(kind, ctypes._Pointer) else kind
        for kind in (function.restype, *function.argtypes)
    ]
    return ctypes.PYFUNCTYPE(*kinds)(address(function))
