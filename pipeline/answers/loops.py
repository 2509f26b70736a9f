"""Whether a text repeats itself as a model that is stuck does.

A loop is a long, unbroken stretch that says nothing new: every passage in it has just been said
twice or more. A refrain is broken by the next verse, a table by the next value, and code by the
next name. Text around a stretch can only lengthen it, so a loop in the last `WINDOW` characters of
an answer is a loop in the whole. docs/loops.md has the measurements behind the sizes.
"""

import re
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_TOKENS = 200  # an answer of no more than this is never taken for a loop
WINDOW = 6000  # the latest characters of an answer that are enough to show one

_Codes = NDArray[np.uint32]  # a text's code points
_Weights = NDArray[np.float64]  # what each character adds to the size of a stretch


class _Stretch(NamedTuple):
    """A stretch of this `size`, in which every passage comes so many `times` within `reach`."""

    size: int
    times: int
    reach: int  # in characters


# The fewer its copies and the further apart, the longer a stretch must be, as a chorus returns too.
_SENTENCES = [
    _Stretch(size=30, times=7, reach=1000),
    _Stretch(size=55, times=5, reach=1500),
    _Stretch(size=100, times=3, reach=1500),
    _Stretch(size=160, times=3, reach=3000),
]
_CYCLES = [
    _Stretch(size=500, times=3, reach=1500),
    _Stretch(size=1000, times=3, reach=3000),
    _Stretch(size=1400, times=3, reach=4400),
]
_TEMPLATE = _Stretch(size=150, times=3, reach=1500)
_LONGEST_COUNT = 200

# The lengths of a passage, in characters. Outside sentences it must be long, because a few cells
# of a table recur by chance.
_PHRASE = 32
_PARAGRAPH = 256

_NUMBER = re.compile(r"([0-9]+)")
# The number of an item in a list, or what may become one when the text goes on.
_ITEM_NUMBER = re.compile(r"\n[ \t#*]{0,8}(?:[0-9]{1,4}(?=[.):])|[0-9]{0,4}\Z)")
_MARKUP = re.compile(r"[|<{&_\t]")
_MULTIPLIER = 0x9E3779B97F4A7C15  # odd, with well-mixed bits


def has_loop(text: str) -> bool:
    """Whether there is a loop anywhere in the text."""
    return _repeats_itself(text) or _fills_a_template(text) or _counts_on(text)


def _repeats_itself(text: str) -> bool:
    """Whether sentences recur in any order, or anything else in a cycle, under any numbering."""
    unnumbered = _ITEM_NUMBER.sub("\n", "\n" + text)[1:]
    if _has_stretch(unnumbered, _SENTENCES, _PHRASE, _weigh_words):
        return True
    return _has_stretch(unnumbered, _CYCLES, _PARAGRAPH, _weigh_characters)


def _fills_a_template(text: str) -> bool:
    """Whether sentences recur with other numbers in them. Tables and code may, so they are cut."""
    return any(
        _has_stretch(_NUMBER.sub("0", prose), [_TEMPLATE], _PHRASE, _weigh_words)
        for prose in _MARKUP.split(text)
        if prose.count(" ") >= _TEMPLATE.size or not prose.isascii()
    )


def _counts_on(text: str) -> bool:
    """Whether numbers keep rising by one step, with the same text between them."""
    parts = _NUMBER.split(text)[2:-2]  # the edge of a window may have cut the outer numbers
    numbers = map(float, parts[1::2])
    steps = [after - before for before, after in pairwise(numbers)]
    runs = groupby(zip(steps, parts[2::2], strict=False))
    return any(step > 0 and len(list(run)) >= _LONGEST_COUNT for (step, _), run in runs)


def _has_stretch(
    text: str, stretches: list[_Stretch], passage: int, weigh: Callable[[_Codes], _Weights]
) -> bool:
    """Whether repeated passages of the given length join up into one of the stretches."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    hashes, starts = _sort_passages(codes, passage)
    for size, times, reach in stretches:
        back = times - 1
        is_same = hashes[back:] == hashes[:-back]
        is_near = starts[back:] - starts[:-back] <= reach
        repeats = np.sort(starts[back:][is_same & is_near])
        if len(repeats) * passage < size:
            continue
        breaks = np.flatnonzero(np.diff(repeats) > passage)
        firsts = repeats[np.append(0, breaks + 1)]
        lasts = repeats[np.append(breaks, -1)] + passage - 1
        weight_so_far = np.cumsum(weigh(codes))
        if np.any(weight_so_far[lasts] - weight_so_far[firsts] >= size):
            return True
    return False


def _sort_passages(codes: _Codes, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The hash and the start of every passage, with equal passages side by side in text order."""
    hashes = codes * np.uint64(_MULTIPLIER)
    width = 1
    while width < length:  # two neighbouring passages make one that is twice as wide
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 2**64)) + hashes[width:]
        width *= 2
    # With the start in the hash's low bits, a plain sort does the work of a slow, stable argsort.
    low_bits = 2 ** len(codes).bit_length() - 1
    keys = np.sort(hashes.view(np.int64) & ~low_bits | np.arange(len(hashes)))
    return keys & ~low_bits, keys & low_bits


def _weigh_words(codes: _Codes) -> _Weights:
    """A word counts 1 where it runs on into the next, which a table's cell or a name does not."""
    is_letter = _is_letter(codes)
    between_letters = is_letter[:-2] & is_letter[2:]
    middle = codes[1:-1]
    weights = np.zeros(len(codes))
    weights[2:][between_letters & (middle == ord(" "))] = 1
    # Thai, Chinese and their neighbours have no spaces, so four letters stand for a word.
    weights[2:][between_letters & is_letter[1:-1] & (middle >= 0x0E00)] = 0.25
    return weights


def _weigh_characters(codes: _Codes) -> _Weights:
    """A letter counts 1 and anything else a half, which leaves room for rules and rows of zeros."""
    return np.where(_is_letter(codes), 1, 0.5)


def _is_letter(codes: _Codes) -> NDArray[np.bool_]:
    """Which characters are of a to z, or in the blocks of other scripts, vowel marks included."""
    is_latin = (codes >= ord("a")) & (codes <= ord("z"))
    is_alphabetic = (codes >= 0x00C0) & (codes < 0x2000)
    is_east_asian = (codes >= 0x3040) & (codes < 0xD800)
    return is_latin | is_alphabetic | is_east_asian
