"""Images that a value holds itself: as bytes, as base64, or as `datasets` stores them."""

from __future__ import annotations

import base64
import re
from urllib.parse import unquote_to_bytes

from pipeline.feedback.wording import public_name
from pipeline.images.files import Unusable
from pipeline.images.kept import KeptImages
from pipeline.images.kinds import NOT_AN_IMAGE, suffix_of
from pipeline.images.known import pages_of
from pipeline.records.images import Image

_DATA_URL = re.compile(r"data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32}")  # enough to tell a format


def embedded_images(value: object, kept: KeptImages) -> list[Image] | None:
    """The pages of the image that the value holds, or None if it holds no data.

    Raises `Unusable` if its data is not an image's.
    """
    content = value
    name = ""
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"}:
        content = value.get("bytes")
        name = public_name(str(value.get("path") or ""))
    data = _decoded(content) if isinstance(content, str) else content
    if not isinstance(data, bytes):
        return None
    if not suffix_of(data):
        raise Unusable(f"{name or 'the embedded image'}: {NOT_AN_IMAGE}")
    return pages_of(kept.keep(data, name), data)


def data_url(data: bytes) -> str:
    """An image's bytes as text, which `embedded_images`, a server and a browser all read."""
    subtype = (suffix_of(data) or "").lstrip(".").replace("jpg", "jpeg")
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"


def _decoded(text: str) -> bytes | None:
    url = _DATA_URL.match(text)
    if url and not url[1]:
        return unquote_to_bytes(text[url.end() :].encode(errors="replace"))
    start = _BASE64.match(text)
    if not url and not (start and suffix_of(base64.b64decode(start[0]))):
        return None
    encoded = text[url.end() :] if url else text
    try:
        return base64.b64decode(encoded + "==")  # some writers leave out the padding
    except ValueError:
        raise Unusable("the embedded image: its base64 is damaged") from None
