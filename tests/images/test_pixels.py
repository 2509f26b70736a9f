"""Image files as people have them, each against what a viewer shows."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms, ImageOps
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from pipeline.images import pixels
from pipeline.images.files import Unusable, digest_of
from pipeline.images.kinds import suffix_of
from pipeline.records import Image

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")

KINDS = ["PNG", "JPEG", "WEBP", "GIF", "TIFF", "HEIF"]
WHITE = (255, 255, 255)


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def image(data, frame=0):
    return Image(digest_of(data), frame, name="a.png", data=data)


def quarters():
    """A picture that every turn and flip changes."""
    picture = PIL.Image.new("RGB", (96, 64), "white")
    picture.paste("red", (0, 0, 48, 32))
    picture.paste("blue", (48, 0, 96, 32))
    picture.paste("black", (0, 32, 48, 64))
    return picture


def noise(side):
    levels = np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)
    return PIL.Image.fromarray(levels)


def distance(one, other):
    assert (one.size, one.mode) == (other.size, other.mode)
    return np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int)).mean()


def exif(orientation):
    tags = PIL.Image.Exif()
    tags[Tag.Orientation] = orientation
    tags[Tag.Artist] = "secret"
    return tags


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_file_has_the_pixels_that_mlx_vlm_loads(kind):
    data = saved(noise(64), kind)
    loaded = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB")
    assert distance(pixels.decode(image(data)), loaded) == 0


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright_once(kind, orientation):
    upright = quarters()
    upright.info["exif"] = exif(orientation).tobytes()
    upright = ImageOps.exif_transpose(upright)
    turned = image(saved(quarters(), kind, exif=exif(orientation).tobytes()))
    assert distance(pixels.decode(turned), upright) < 5
    assert pixels.header(turned) == pixels.Header(*upright.size, pages=1)


def test_damaged_exif_is_ignored():
    data = saved(quarters(), "PNG", exif=b"Exif\0\0nonsense")
    assert distance(pixels.decode(image(data)), quarters()) == 0


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "TIFF", {}, (255, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("P", 0, "PNG", {"transparency": b"\x80"}, (127, 127, 127)),
        ("L", 7, "PNG", {"transparency": 7}, WHITE),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        ("I;16", 7, "PNG", {"transparency": 7}, WHITE),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "TIFF", {"icc_profile": b"damaged"}, (0, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16B", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("1", 1, "TIFF", {"compression": "group4"}, WHITE),
        ("RGB", WHITE, "JPEG", {"progressive": True}, WHITE),
    ],
)
def test_each_mode_looks_as_it_does_on_white(mode, colour, kind, options, seen):
    data = saved(PIL.Image.new(mode, (8, 8), colour), kind, **options)
    assert pixels.decode(image(data)).getpixel((4, 4)) == seen


def test_inks_go_through_their_profile():
    # A profile with one table, in which all four inks are black, and any fewer a middle grey.
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += ramp * 4 + bytes([128] * 3 * 15 + [0, 128, 128]) + ramp * 3
    start = struct.pack(">I4xI", 144 + len(table), 2 << 24) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    profile = start.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = saved(PIL.Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert pixels.decode(image(data)).getpixel((4, 4)) == pytest.approx((119,) * 3, abs=2)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_measurements_are_spread_from_black_to_white(dtype):
    data = saved(PIL.Image.fromarray(np.array([[-1000, 0, 4000]], dtype=dtype)), "TIFF")
    assert np.asarray(pixels.decode(image(data)))[0, :, 0].tolist() == [0, 51, 255]


def test_unsigned_levels_of_32_bits_do_not_wrap():
    signed = saved(PIL.Image.fromarray(np.array([[0, -1]], dtype=np.int32)), "TIFF")
    entry = struct.pack("<HHI", Tag.SampleFormat, 3, 1)
    unsigned = signed.replace(entry + b"\2", entry + b"\1")
    assert np.asarray(pixels.decode(image(unsigned)))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO", "HEIF"])
def test_an_animation_or_a_burst_is_one_picture(kind):
    later = PIL.Image.new("RGB", (96, 64), "green")
    several = image(saved(quarters(), kind, save_all=True, append_images=[later]))
    assert pixels.header(several).pages == 1
    assert distance(pixels.decode(several), quarters()) < 5


def test_a_heic_is_its_primary_picture():
    first = PIL.Image.new("RGB", (64, 64), "green")
    data = saved(first, "HEIF", save_all=True, append_images=[quarters()], primary_index=1)
    assert distance(pixels.decode(image(data)), quarters()) < 5


def test_a_tiff_has_pages_and_a_preview_is_none():
    preview = PIL.Image.new("RGB", (4, 4))
    preview.encoderinfo = {"tiffinfo": {Tag.NewSubfileType: 1}}
    data = saved(noise(8), "TIFF", save_all=True, append_images=[preview, quarters()])
    assert pixels.header(image(data, 1)) == pixels.Header(96, 64, pages=2)
    assert distance(pixels.decode(image(data, 1)), quarters()) == 0
    with pytest.raises(Unusable, match="no page 3"):
        pixels.decode(image(data, 2))


def test_a_standard_fax_is_not_squashed():
    fax = image(saved(quarters().convert("1"), "TIFF", compression="group3", dpi=(204, 98)))
    assert pixels.decode(fax).size == (96, 128)
    assert pixels.header(fax) == pixels.Header(96, 128, pages=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.005, 0.6])
@pytest.mark.parametrize("read", [pixels.decode, pixels.check])
def test_a_truncated_file_is_unusable(kind, share, read):
    data = saved(noise(64), kind)
    with pytest.raises(Unusable, match=r"^a\.png: the image is damaged") as raised:
        read(image(data[: int(len(data) * share)]))
    assert "0x" not in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize("kind", ["EPS", "PCX", "ICO"])
def test_no_other_decoder_is_tried(kind):
    with pytest.raises(Unusable, match="is not a PNG, JPEG"):
        pixels.header(image(saved(quarters(), kind)))


def claiming(side):
    """A PNG whose header claims a size, with no pixels to match."""
    data = saved(quarters(), "PNG")
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(Unusable, match="more than 120 million pixels"):
        pixels.decode(image(claiming(side)))


def test_pillow_prints_no_warning():
    code = (
        "import sys; from pipeline.images import pixels; from pipeline.records import Image;"
        "print(pixels.header(Image('', data=sys.stdin.buffer.read())).width)"
    )
    ran = subprocess.run([sys.executable, "-c", code], input=claiming(10_000), capture_output=True)
    assert (ran.stdout, ran.stderr) == (b"10000\n", b"")


@pytest.mark.parametrize(
    ("kind", "options", "becomes"),
    [
        ("JPEG", {"comment": "secret"}, "JPEG"),
        ("HEIF", {}, "JPEG"),
        ("WEBP", {}, "JPEG"),
        ("WEBP", {"lossless": True}, "PNG"),
        ("PNG", {}, "PNG"),
    ],
)
def test_clean_bytes_hold_only_the_pixels(kind, options, becomes):
    tags = exif(6)
    tags.get_ifd(IFD.GPSInfo)[1] = "N"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(
        quarters(), kind, exif=tags.tobytes(), xmp=b"secret", icc_profile=profile, **options
    )
    clean = pixels.encode(image(data), 48)
    file = PIL.Image.open(io.BytesIO(clean.data))
    assert (file.format, suffix_of(clean.data)) == (becomes, clean.suffix)
    assert file.size == (32, 48)
    assert distance(file, pixels.decode(image(data), 48)) <= (2 if becomes == "JPEG" else 0)
    assert b"secret" in data and b"secret" not in clean.data
    assert all(name.startswith("jfif") for name in file.info)


def test_a_large_lossless_photograph_becomes_a_jpeg():
    assert pixels.encode(image(saved(noise(1100), "TIFF"))).suffix == ".jpg"
