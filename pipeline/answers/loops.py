"""Whether a text repeats itself as a model that is stuck does.

A loop is a long, unbroken stretch that says nothing new: every passage in it has just been said
twice or more. A refrain is broken by the next verse, a table by the next value, and code by the
next name. Text around a stretch can only lengthen it, so a loop in the last `WINDOW` characters of
an answer is a loop in the whole. `benchmarks/loops.py` measures the sizes' false alarms.
"""

import re
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_TOKENS = 200  # an answer of no more than this is never taken for a loop
WINDOW = 6000  # the latest characters of an answer that are enough to show one

_Codes = NDArray[np.uint32]  # a text's code points


class _Stretch(NamedTuple):
    """A stretch of this `size`, in which every passage comes so many `times` within `reach`."""

    size: int
    times: int
    reach: int  # in characters


# The fewer its copies and the further apart, the longer a stretch must be, as a chorus returns too.
_SENTENCES = [
    _Stretch(size=30, times=7, reach=1000),  # in words
    _Stretch(size=55, times=5, reach=1500),
    _Stretch(size=100, times=3, reach=1500),
    _Stretch(size=160, times=3, reach=3000),
]
_CYCLES = [
    _Stretch(size=200, times=5, reach=800),  # in letters
    _Stretch(size=500, times=3, reach=1500),
    _Stretch(size=1000, times=3, reach=3000),
    _Stretch(size=1400, times=3, reach=4400),
]
_TEMPLATE = _Stretch(size=150, times=3, reach=1500)  # in words
# A line of several numbers may be a table's row in words. One with a single number only counts.
_COUNTING_TEMPLATE = _Stretch(size=50, times=10, reach=2000)
_TEMPLATE_NUMBERS = 6  # the fewest that a template is filled with
_LONGEST_COUNT = 200

# The lengths of a passage, in characters. Outside sentences it must be long, because a few cells
# of a table recur by chance.
_PHRASE = 32
_PARAGRAPH = 256

_NUMBER = re.compile(r"([0-9][0-9]*)")  # which `re` finds faster than [0-9]+
# The number of an item in a list, as in "7." and "Step 7:", or what may become one as text goes on.
_ITEM_NUMBER = re.compile(
    r"""\n [ \t#*]{0,8} (?:
        (?:[A-Z][a-z]{1,8}[ ])? (?: [0-9]{1,4}(?=[.):、]) | [0-9]{0,4}\Z )
        | [A-Z][a-z]{0,8}\Z
    )""",
    re.VERBOSE,
)
# What shows a line to be of a table or of code, once each number in it is a 0.
_MARKUP = re.compile(r"""[|<{\[&_\t] | \(["'] | \n[ ][ ] | ,[^\s0] | [^0],0""", re.VERBOSE)
_SEVERAL_NUMBERS = re.compile(r"^[^0\n]*0[^0\n]*0.*", re.MULTILINE)
_MULTIPLIER = 0x9E3779B97F4A7C15  # odd, with well-mixed bits


def has_loop(text: str) -> bool:
    """Whether there is a loop anywhere in the text."""
    if _repeats_itself(text):
        return True
    parts = _NUMBER.split(text)
    around_numbers = parts[0::2]
    numbers = parts[1::2]
    return _fills_a_template(around_numbers) or _counts_on(numbers, around_numbers)


def _repeats_itself(text: str) -> bool:
    """Whether sentences recur in any order, or anything else in a cycle, under any numbering."""
    unnumbered = _ITEM_NUMBER.sub("\n", "\n" + text)[1:]
    phrases = _Passages(unnumbered, _PHRASE)
    if phrases.form_any(_SENTENCES, _count_words):
        return True
    if len(phrases.starts) < _PARAGRAPH:  # too few repeated phrases to make a repeated paragraph
        return False
    return _Passages(unnumbered, _PARAGRAPH).form_any(_CYCLES, _count_letters)


def _fills_a_template(around_numbers: list[str]) -> bool:
    """Whether sentences recur with other numbers in them, which only tables and code should do."""
    passages = _MARKUP.split("0".join(around_numbers))
    # The outer lines may be parts of longer ones, and so have more numbers than they show.
    inner = (prose.partition("\n")[2].rpartition("\n")[0] for prose in passages)
    counting = (part for lines in inner for part in _SEVERAL_NUMBERS.split(lines))
    return _any_forms(passages, _TEMPLATE) or _any_forms(counting, _COUNTING_TEMPLATE)


def _any_forms(texts: Iterable[str], stretch: _Stretch) -> bool:
    return any(
        _Passages(text, _PHRASE).form_any([stretch], _count_words)
        for text in texts
        if len(text) > 2 * stretch.size and text.count("0") >= _TEMPLATE_NUMBERS
    )


def _counts_on(numbers: list[str], around_numbers: list[str]) -> bool:
    """Whether numbers keep rising by one step, with the same text between them."""
    if len(numbers) < _LONGEST_COUNT:
        return False
    values = map(float, numbers[1:-1])  # a window's edges may have cut the outer two
    steps = [after - before for before, after in pairwise(values)]
    runs = groupby(zip(steps, around_numbers[2:-2], strict=True))
    return any(step > 0 and len(list(run)) >= _LONGEST_COUNT for (step, _), run in runs)


class _Passages:
    """The passages of one length that a text has more than once, with equal ones side by side."""

    def __init__(self, text: str, length: int) -> None:
        self.codes = _code_points(text)
        self.length = length
        # With the start in its hash's low bits, a plain sort does the work of a stable argsort.
        low_bits = 2 ** len(self.codes).bit_length() - 1
        hashes = _hash_passages(self.codes, length) & ~low_bits
        keys = np.sort(hashes | np.arange(len(hashes)))
        equals_next = (keys[:-1] ^ keys[1:]) & ~low_bits == 0
        is_repeated = np.zeros(len(keys), bool)
        is_repeated[:-1] |= equals_next
        is_repeated[1:] |= equals_next
        keys = keys[is_repeated]
        self.hashes = keys & ~low_bits
        self.starts = keys & low_bits

    def form_any(self, stretches: list[_Stretch], measure: Callable[[_Codes], float]) -> bool:
        """Whether the repeats join up into one of the stretches."""
        for size, times, reach in stretches:
            back = times - 1
            is_same = self.hashes[back:] == self.hashes[:-back]
            is_near = self.starts[back:] - self.starts[:-back] <= reach
            repeats = np.sort(self.starts[back:][is_same & is_near])
            if not len(repeats):
                continue
            breaks = np.flatnonzero(np.diff(repeats) >= self.length)  # passages must overlap
            begins = repeats[np.append(0, breaks + 1)]
            ends = repeats[np.append(breaks, -1)] + self.length
            is_long = ends - begins >= size  # no measure exceeds the length
            for begin, end in zip(begins[is_long], ends[is_long], strict=True):
                if measure(self.codes[begin:end]) >= size:
                    return True
        return False


def _code_points(text: str) -> _Codes:
    """The text as an array, with an East Asian character twice, since it says as much as two."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    is_wide = _is_east_asian(codes)
    if is_wide.any():
        return np.repeat(codes, 1 + is_wide)
    return codes


def _hash_passages(codes: _Codes, length: int) -> NDArray[np.int64]:
    """A polynomial hash of the passage at each position. `length` is a power of two."""
    hashes = codes * np.uint64(_MULTIPLIER)
    width = 1
    while width < length:  # two neighbouring passages make one that is twice as wide
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes.view(np.int64)


def _count_words(codes: _Codes) -> float:
    """Count the words that run on into the next, which a table's cell or a name does not."""
    is_letter = _is_letter(codes)
    between_letters = codes[1:-1][is_letter[:-2] & is_letter[2:]]
    spaces = np.count_nonzero(between_letters == ord(" "))
    # Thai, Chinese and their neighbours have no spaces, so four letters stand for a word.
    unspaced = np.count_nonzero(_is_letter(between_letters) & (between_letters >= 0x0E00))
    return float(spaces + unspaced / 4)


def _count_letters(codes: _Codes) -> float:
    """Count letters, and anything else as half of one, which leaves room for rows of zeros."""
    return float(len(codes) + np.count_nonzero(_is_letter(codes))) / 2


def _is_letter(codes: _Codes) -> NDArray[np.bool_]:
    """Which characters are of a to z, or in the blocks of other scripts, vowel marks included."""
    is_latin = (codes >= ord("a")) & (codes <= ord("z"))
    is_alphabetic = (codes >= 0x00C0) & (codes < 0x2000)
    return is_latin | is_alphabetic | _is_east_asian(codes)


def _is_east_asian(codes: _Codes) -> NDArray[np.bool_]:
    return (codes >= 0x3040) & (codes < 0xD800)  # kana, ideographs and hangul
