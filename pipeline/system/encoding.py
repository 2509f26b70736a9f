"""How a file's bytes become text."""

import codecs

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def encoding_of(start: bytes, asked: str | None = None) -> str:
    """From a file's first bytes. Its byte-order mark wins over what was asked for."""
    for mark, name in _MARKS.items():
        if start.startswith(mark):
            return name
    if asked:
        return codecs.lookup(asked).name
    # Without a mark, UTF-16 shows as a zero beside each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def is_text(text: str) -> bool:
    """False if it holds an undecodable byte or half a surrogate pair."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
