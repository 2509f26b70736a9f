"""How a file's bytes become text."""

import codecs

# Detectors take a UTF-8 file with one damaged byte for a code page, and so garble every other line.
# chardet can be held to Unicode, and still finds UTF-16 that has no byte-order mark.
_CANDIDATES = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_MARK_BYTES = 4

MARK_DAMAGE = "pipeline-mark-damage"  # an error handler, after which `is_text` finds the bad bytes


def encoding_of(start: bytes, named: str | None = None, *, prefer_unicode: bool = False) -> str:
    """The encoding of a file that begins with `start`.

    A byte-order mark outranks the encoding that the job has `named`. With `prefer_unicode`, so does
    any text that is valid Unicode.
    """
    import chardet

    found = chardet.detect(
        start,
        max_bytes=_MARK_BYTES if named and not prefer_unicode else len(start) + 1,
        include_encodings=(*_CANDIDATES, "utf-8") if prefer_unicode else _CANDIDATES,
        no_match_encoding=None,
        empty_input_encoding=None,
    )
    return codecs.lookup(found["encoding"] or named or "utf-8").name


def _mark_damage(error: UnicodeError) -> tuple[str, int]:
    """As `surrogateescape` does, but for any byte, and so for UTF-16 too."""
    # UTF-16 that has lost a byte is garbled from there on, and shows it only by its length.
    if not isinstance(error, UnicodeDecodeError) or error.reason == "truncated data":
        raise error
    return "\udcff", error.end


codecs.register_error(MARK_DAMAGE, _mark_damage)


def is_text(text: str) -> bool:
    """False if it holds an undecodable byte or half a surrogate pair."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
