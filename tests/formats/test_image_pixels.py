import os
import struct
import warnings
import zlib

import jax
import numpy as np
import pytest
from pictures import difference, encode, exif, opened, photo
from PIL import Image

import jaxdata as jd
from jaxdata.formats.images import decode_into, decode_rgb
from jaxdata.formats.images.pixels import open_image
from jaxdata.formats.images.resize import resize

KINDS = [
    ("RGB", "JPEG", {}),
    ("RGB", "JPEG", {"subsampling": 0}),
    ("RGB", "JPEG", {"subsampling": 1}),
    ("RGB", "JPEG", {"progressive": True}),
    ("RGB", "JPEG", {"restart_marker_rows": 1}),
    ("RGB", "JPEG", {"keep_rgb": True}),
    ("L", "JPEG", {}),
    ("CMYK", "JPEG", {}),
    *((mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    ("RGB", "WEBP", {}),
    ("RGBA", "WEBP", {"lossless": True}),
    *(("RGB", format, {}) for format in ("GIF", "BMP", "PPM", "TIFF", "JPEG2000", "AVIF")),
]


@pytest.mark.parametrize(("mode", "format", "options"), KINDS)
def test_every_kind_gives_pillows_rgb(mode, format, options):
    data = encode(photo().convert(mode), format, **options)
    assert difference(decode_rgb(data), opened(data)).max() == 0
    assert open_image(data).decode(reduction=4).shape == (19, 26, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(format, orientation):
    data = encode(photo(), format, exif=exif(orientation, "<>"[orientation % 2]))
    upright = opened(data)
    image = open_image(data)
    assert (image.width, image.height) == upright.size
    assert difference(image.decode(), upright).max() == 0


def test_damaged_exif_means_upright():
    assert decode_rgb(encode(photo(), exif=b"Exif\0\0II*\0\xff\xff\0\0")).shape == (75, 101, 3)


def png_chunk(name, content):
    body = name + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def test_16_bit_images_keep_their_high_bytes():
    gray = np.linspace(0, 65535, 48).astype(np.uint16).reshape(6, 8)
    for format in ("PNG", "TIFF", "PPM"):
        pixels = decode_rgb(encode(Image.fromarray(gray), format))
        np.testing.assert_array_equal(pixels, np.dstack([gray >> 8] * 3))
    rgb = np.dstack([gray, gray[::-1], gray // 2])
    lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb)
    chunks = [
        png_chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 6, 16, 2, 0, 0, 0)),
        png_chunk(b"IDAT", zlib.compress(lines)),
        png_chunk(b"IEND", b""),
    ]
    np.testing.assert_array_equal(decode_rgb(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)), rgb >> 8)


def test_palette_with_alpha():
    image = photo().convert("P")
    data = encode(image, "PNG", transparency=bytes(range(200)))
    assert difference(decode_rgb(data), image.convert("RGB")).max() == 0


def test_real_cmyk_files_and_a_png_named_jpeg(real_files):
    for path in (real_files / "jpeg").glob("*/*"):
        data = path.read_bytes()
        assert difference(decode_rgb(data), opened(data)).max() == 0
    assert jd.decode_images(jd.image_folder(real_files / "jpeg"), 32).to_numpy()["image"].any()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("stored", ["L", "RGB"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_decode_into_gives_the_channels_asked_for(format, stored, mode):
    data = encode(photo().convert(stored), format, quality=95)
    out = np.empty((75, 101, len(mode)), np.uint8)
    decode_into(memoryview(data), out)
    assert difference(out, np.atleast_3d(opened(data).convert(mode))).mean() < 0.1
    with pytest.raises(ValueError, match="75 high and 101 wide, not 74 and 101"):
        decode_into(data, out[1:])


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_stopping_early_gives_the_same_rows(subsampling, reduction):
    image = open_image(encode(photo(203, 90), subsampling=subsampling))
    whole = image.decode(reduction=reduction)
    assert len(image.decode(reduction=reduction, rows=1)) < len(whole)
    for rows in range(1, len(whole) + 2):
        part = image.decode(reduction=reduction, rows=rows)
        np.testing.assert_array_equal(part[:rows], whole[:rows])


def test_harmless_flaws_pass():
    data = encode(photo())
    padded_header = data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)
    for flawed in (data + b"trailer", data[:-2] + bytes(40) + data[-2:], padded_header):
        np.testing.assert_array_equal(decode_rgb(flawed), decode_rgb(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_image_is_refused_whatever_rows_are_needed(format):
    data = encode(photo(300, 100), format)
    for rows in (None, 1):
        with pytest.raises(ValueError, match="cannot be decoded"):
            open_image(data[: len(data) * 9 // 10]).decode(rows=rows)


def test_what_is_no_image_is_refused():
    for data in (b"", b"<html>404</html>", b"\xff\xd8\xff", encode(photo(), "EPS")):
        with pytest.raises(ValueError, match="not an image"):
            decode_rgb(data)
    with pytest.raises(ValueError, match="floats"):
        decode_rgb(encode(photo().convert("F"), "TIFF"))


def test_the_pixel_limit_is_checked_before_decoding():
    jpeg = encode(photo()).replace(struct.pack(">HH", 75, 101), struct.pack(">HH", 60000, 60000))
    png = encode(photo(), "PNG")
    png = png[:8] + png_chunk(b"IHDR", struct.pack(">II", 60000, 60000) + png[24:29]) + png[33:]
    for data in (jpeg, png):
        with pytest.raises(ValueError, match="134,217,728"):
            open_image(data)


def test_resize_matches_pillow_on_any_box():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width, out_height, out_width = (2 ** rng.uniform(0, 7, 4)).astype(int).tolist()
        image = photo(height, width)
        rows, columns = rng.uniform(1, height), rng.uniform(1, width)
        top, left = rng.uniform(0, height - rows), rng.uniform(0, width - columns)
        out = np.empty((out_height, out_width, 3), np.uint8)
        resize(np.asarray(image), top, left, rows, columns, True, out)
        box = left, top, left + columns, top + rows
        expected = image.resize((out_width, out_height), Image.Resampling.BILINEAR, box)
        assert difference(out, expected).max() <= 2


def test_resize_without_antialiasing_is_plain_bilinear():
    pixels, out = np.asarray(photo(200, 300)), np.empty((31, 47, 3), np.uint8)
    resize(pixels, 0.0, 0.0, 200.0, 300.0, False, out)
    expected = jax.image.resize(pixels.astype(np.float32), out.shape, "linear", antialias=False)
    assert difference(out, expected).max() < 1.5


def test_fuzz_images():
    """A damaged image gives an error, or the same crop with and without the cache."""
    rng = np.random.default_rng(0)
    image = photo(96, 40)
    seeds = [encode(image.convert(mode), kind, **options) for mode, kind, options in KINDS[:15]]
    seeds += [encode(image, exif=exif(6)), *[seeds[0]] * 4]

    def outcome(data, **settings):
        dataset = jd.decode_images(jd.from_arrays([data]), 8, crop="random", **settings)
        try:
            return dataset[0].tobytes()
        except jd.DataError:
            return None

    outcomes = set()
    for _ in range(int(os.environ.get("JAXDATA_FUZZ", 400))):
        data = bytearray(seeds[rng.integers(len(seeds))])
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(min(len(data), rng.choice([64, 700, 1 << 20])))
            data[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.bytes(1)
        with warnings.catch_warnings(action="ignore"):
            plain = outcome(bytes(data))
            assert plain == outcome(bytes(data), cache=True), bytes(data)
        outcomes.add(plain is None)
    assert outcomes == {True, False}
