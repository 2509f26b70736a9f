"""Images as a page shows them: small, and within the page, so that no address leads to one."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from pipeline.images.embedded import data_url
from pipeline.images.files import Unusable
from pipeline.records import Image


class Thumbnail(NamedTuple):
    url: str = ""
    note: str = ""  # why it has none


class Thumbnails:
    """Those of one page. Once that has had its bytes or its time, the rest are only named."""

    def __init__(self, longest_side: int, most_bytes: int, seconds: float = math.inf) -> None:
        self._side = longest_side
        self._bytes_left = most_bytes
        self._seconds_left = seconds
        self._made: dict[tuple[Image, str], Thumbnail] = {}

    def of(self, image: Image) -> Thumbnail:
        key = (image, image.name)  # a note names the file
        if self._bytes_left <= 0 or (key not in self._made and self._seconds_left <= 0):
            return Thumbnail(note=f"{image.name}: not shown, since this page has many images")
        if key not in self._made:
            self._made[key] = self._make(image)
        self._bytes_left -= len(self._made[key].url)
        return self._made[key]

    def _make(self, image: Image) -> Thumbnail:
        from pipeline.images import pixels  # a text job does not import Pillow

        start = time.monotonic()
        try:
            data = pixels.thumbnail(image, self._side)
        except Unusable as error:
            return Thumbnail(note=str(error))
        finally:
            self._seconds_left -= time.monotonic() - start
        return Thumbnail(data_url(data))
