"""Decodes an image as a person would see it: upright, opaque, and in 8-bit RGB.

An image that cannot be used raises `Unusable`. Its content decides its format, not its suffix.
"""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import PIL.Image
import pillow_heif
from PIL import ImageCms
from PIL.ExifTags import Base as Tag
from PIL.Image import Resampling, Transpose
from PIL.TiffImagePlugin import TiffImageFile

from pipeline.images.files import Unusable, bytes_of
from pipeline.images.kinds import NOT_AN_IMAGE
from pipeline.records.images import Image

MAX_PIXELS = 120_000_000  # a phone's 108 megapixels fit

# Pillow has many more decoders. They are less tested, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "HEIF", "AVIF", "BMP")
_MAX_PNG_BYTES = 3 * 1024**2  # only photographs and grainy scans pass this
_TURNS = {  # by EXIF orientation; from 5 on, they swap the sides
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns of sizes, which are checked here, and of metadata, which is dropped.
warnings.filterwarnings("ignore", module=r"PIL\.", append=True)


@dataclass(frozen=True, slots=True)
class Header:
    """The size that `decode` gives with no bound, and the number of pages in the whole file."""

    width: int
    height: int
    pages: int  # only a TIFF has several: an animation is its first frame


@dataclass(frozen=True, slots=True)
class Encoded:
    """A PNG or JPEG file that holds pixels and nothing else."""

    data: bytes
    suffix: str


def header(image: Image) -> Header:
    """Decodes no pixels, so a file that passes may still be damaged."""
    with _opened(image, bytes_of(image)) as file:
        width, height = _square_size(file)
        if isinstance(file, TiffImageFile):  # Pillow gives its size upright
            return Header(width, height, pages=sum(1 for _ in _pages(file)))
        if _orientation(file) >= 5:
            return Header(height, width, pages=1)
        return Header(width, height, pages=1)


def decode(image: Image, longest_side: int | None = None) -> PIL.Image.Image:
    """The result has no metadata. A small image is never enlarged."""
    with _opened(image, bytes_of(image)) as file:
        return _as_seen(file, longest_side)


def check(image: Image) -> None:
    """Raises whatever `decode` would."""
    with _opened(image, bytes_of(image)) as file:
        file.draft(None, (1, 1))  # all of a JPEG's data is read even for a fraction of its size
        _as_seen(file, None)


def bounded(width: int, height: int, longest_side: int | None) -> tuple[int, int]:
    """The size that `decode` gives an image of this size."""
    factor = min((longest_side or math.inf) / max(width, height), 1)
    return max(round(width * factor), 1), max(round(height * factor), 1)


def encode(image: Image, longest_side: int | None = None) -> Encoded:
    """The pixels of `decode` as a file: a JPEG for a photograph, and otherwise a PNG."""
    data = bytes_of(image)
    with _opened(image, data) as file:
        return file_of(_as_seen(file, longest_side), may_lose=_is_lossy(file, data))


def file_of(pixels: PIL.Image.Image, may_lose: bool) -> Encoded:
    """`may_lose` is whether a JPEG will do, even where a PNG would be small enough."""
    if not may_lose:
        png = _saved(pixels, "PNG")
        if len(png) <= _MAX_PNG_BYTES:
            return Encoded(png, ".png")
    # Colour at full resolution keeps small print sharp.
    return Encoded(_saved(pixels, "JPEG", quality=90, subsampling=0), ".jpg")


def thumbnail(image: Image, longest_side: int) -> bytes:
    """A small JPEG, for people to look at."""
    with _opened(image, bytes_of(image)) as file:
        file.draft(None, (longest_side, longest_side))  # a JPEG decodes far faster at a fraction
        return _saved(_as_seen(file, longest_side), "JPEG", quality=80)


@contextmanager
def _opened(image: Image, data: bytes) -> Iterator[PIL.Image.Image]:
    """Opens the image's page, and words whatever goes wrong while it is open."""
    try:
        file = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.frame:
            _turn_to(file, image.frame)
        width, height = _square_size(file)
        if width * height > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        yield file
    except PIL.Image.DecompressionBombError:
        cause = f"more than {MAX_PIXELS // 10**6} million pixels, the limit for an image"
    except PIL.UnidentifiedImageError:
        cause = f"the image is damaged, or is {NOT_AN_IMAGE}"
    except MemoryError:  # no fault of the file's
        raise
    except Exception as error:  # each format's decoder raises its own kinds
        cause = f"the image is damaged ({' '.join(str(error).split())})"
    else:
        return
    raise Unusable(f"{image.name}: {cause}")


def _pages(file: TiffImageFile) -> Iterator[int]:
    """Turns to each page. A scanner may have put a small preview after each, which is none."""
    for frame in itertools.count():
        try:
            file.seek(frame)
        except EOFError:
            return
        is_preview = file.tag_v2.get(Tag.NewSubfileType, 0) & 1
        if frame == 0 or not is_preview:
            yield frame


def _turn_to(file: PIL.Image.Image, page: int) -> None:
    if isinstance(file, TiffImageFile):
        for number, _ in enumerate(_pages(file)):
            if number == page:
                return
    raise EOFError(f"it has no page {page + 1}")


def _as_seen(file: PIL.Image.Image, longest_side: int | None) -> PIL.Image.Image:
    file.load()
    pixels = _in_rgb(file)
    if _square_size(file) != pixels.size:
        pixels = pixels.resize(_square_size(file), Resampling.NEAREST)
    # The TIFF and HEIC decoders turn the pixels themselves, and then report no orientation.
    orientation = _orientation(file)
    if orientation in _TURNS:
        pixels = pixels.transpose(_TURNS[orientation])
    size = bounded(*pixels.size, longest_side)
    if size != pixels.size:
        pixels = pixels.resize(size, Resampling.LANCZOS, reducing_gap=2.0)
    pixels.info.clear()
    return pixels


def _orientation(file: PIL.Image.Image) -> int:
    with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
        exif = PIL.Image.Image.getexif(file)  # a PNG's own method would decode it
        if exif[Tag.Orientation] in _TURNS:
            return int(exif[Tag.Orientation])
    return 1


def _square_size(file: PIL.Image.Image) -> tuple[int, int]:
    """The size in square pixels. Those of a standard fax are twice as tall as they are wide."""
    if isinstance(file, TiffImageFile) and file.mode == "1":
        across, down = file.info.get("dpi", (1, 1))
        if 1.8 * down < across < 2.2 * down:
            return file.width, file.height * 2
    return file.size


def _in_rgb(file: PIL.Image.Image) -> PIL.Image.Image:
    if file.mode.startswith(("I", "F")):
        return _grey_in_8_bits(file).convert("RGB")
    if file.has_transparency_data:
        paper = PIL.Image.new("RGB", file.size, "white")
        ink = file.convert("RGBA")
        paper.paste(ink, mask=ink)
        return paper
    if file.mode == "CMYK" and file.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # a damaged profile is ignored
            inks = io.BytesIO(file.info["icc_profile"])
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(inks, screen, "CMYK", "RGB").apply(file)
    return file.convert("RGB")


def _grey_in_8_bits(file: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion clips at 255, which leaves such an image white or black."""
    tags = file.tag_v2 if isinstance(file, TiffImageFile) else {}
    levels = np.asarray(file)
    if file.mode == "I" and tags.get(Tag.SampleFormat, (1,)) == (1,):  # unsigned, read as signed
        levels = levels.view(np.uint32)
    levels = np.nan_to_num(levels.astype(np.float32), posinf=0, neginf=0)
    if file.mode.startswith("I;16"):
        black = 0.0
        white = 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:  # from 0 to 1 by custom, or else measurements in a range of their own
        black = min(float(levels.min()), 0)
        white = max(float(levels.max()), 1)
    if tags.get(Tag.PhotometricInterpretation) == 0:
        black, white = white, black
    if "transparency" in file.info:
        levels[levels == file.info["transparency"]] = white
    levels -= black
    levels *= 255 / (white - black)
    return PIL.Image.fromarray(levels.round().astype(np.uint8))


def _is_lossy(file: PIL.Image.Image, data: bytes) -> bool:
    if file.format == "WEBP":
        return b"VP8L" not in data  # the name of its lossless chunk
    if file.format == "TIFF":
        return "jpeg" in file.info["compression"]
    return file.format in ("JPEG", "MPO", "HEIF", "AVIF")


def _saved(pixels: PIL.Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    pixels.save(buffer, kind, **options)
    return buffer.getvalue()
