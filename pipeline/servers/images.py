"""Images as a server is sent them: clean files, in `data:` URLs."""

from __future__ import annotations

import re
import threading
from functools import lru_cache

from pipeline.images.embedded import data_url
from pipeline.images.held import with_images
from pipeline.records import Image
from pipeline.records.values import Value

_ENCODERS = 4  # at once, since a decoded photograph can take hundreds of megabytes
_FEWEST_KEPT = 16
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=\\.]+|[A-Za-z0-9+/\\]{200,}=*")


class DataUrls:
    """Keeps those of the latest images, so that their other requests do not encode them again.

    Threads may share one.
    """

    def __init__(self, concurrency: int) -> None:
        self._cached = lru_cache(max(2 * concurrency, _FEWEST_KEPT))(_data_url)
        self._locks = [threading.Lock() for _ in range(_ENCODERS)]

    def inline(self, value: Value, longest_side: int | None) -> Value:
        """Gives a copy with a URL for each image. Raises `Unusable`."""
        return with_images(value, lambda image: self._url_of(image, longest_side))

    def _url_of(self, image: Image, longest_side: int | None) -> str:
        # An image always takes the same lock, so a second request waits for the first's URL.
        with self._locks[hash(image) % _ENCODERS]:
            return self._cached(image, longest_side)


def without_base64(message: str) -> str:
    """An error may quote its request, and a row's error is stored and may be published."""
    return _BASE64.sub("...", message)


def _data_url(image: Image, longest_side: int | None) -> str:
    from pipeline.images import pixels  # a text job does not import Pillow

    return data_url(pixels.encode(image, longest_side).data)
