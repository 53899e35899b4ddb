import io
import struct

import jax
import numpy as np
import pytest
from mutations import fuzz, mutated
from pictures import difference, encode, exif, opened, photo, png_file
from PIL import Image

import jaxdata as jd
from jaxdata.formats.images import decode_into, decode_rgb
from jaxdata.formats.images.coarse import decode_coarsely
from jaxdata.formats.images.headers import jpeg_header, png_header
from jaxdata.formats.images.pixels import decode_whole, open_image
from jaxdata.formats.images.png import decode_plain_png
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


def test_16_bit_images_keep_their_high_bytes():
    gray = np.linspace(0, 65535, 48).astype(np.uint16).reshape(6, 8)
    for format in ("PNG", "TIFF", "PPM"):
        pixels = decode_rgb(encode(Image.fromarray(gray), format))
        np.testing.assert_array_equal(pixels, np.dstack([gray >> 8] * 3))
    rgb = np.dstack([gray, gray[::-1], gray // 2])
    lines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb)
    np.testing.assert_array_equal(decode_rgb(png_file(8, 6, 16, 2, lines)), rgb >> 8)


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


LAYOUTS = [
    ("RGB", {"subsampling": 0}),
    ("RGB", {"subsampling": 1, "optimize": True}),
    ("RGB", {"subsampling": 2}),
    ("RGB", {"restart_marker_blocks": 3}),
    ("RGB", {"quality": 100}),
    ("L", {"quality": 20}),
]


@pytest.mark.parametrize(
    ("mode", "options"), LAYOUTS + [("RGB", {"exif": exif(number)}) for number in range(2, 9)]
)
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_a_window_holds_the_pixels_of_the_whole(mode, options, reduction):
    image = open_image(encode(photo(203, 90).convert(mode), **options))
    other = open_image(encode(photo(203, 90, 1)))
    whole, rng = image.decode(reduction=reduction), np.random.default_rng(0)
    for bottom in range(1, len(whole) + 1):
        top = rng.integers(bottom).item()
        left, right = np.sort(rng.choice(whole.shape[1] + 1, 2, replace=False)).tolist()
        other.decode(reduction=reduction)  # so that no buffer holds the right pixels by luck
        part = image.decode(reduction=reduction, window=(top, left, bottom, right))
        np.testing.assert_array_equal(part[top:bottom, left:right], whole[top:bottom, left:right])


def test_decoding_stops_below_the_window():
    assert len(open_image(encode(photo())).decode(window=(0, 0, 10, 10))) < 20


@pytest.mark.parametrize(("mode", "options"), LAYOUTS)
@pytest.mark.parametrize(("reduction", "mean"), [(4, 3), (8, 1)])
def test_coarse_pixels_are_close_to_the_means_of_pillows(mode, options, reduction, mean):
    data = encode(photo(803, 1101).convert(mode), **options)
    expected = opened(data).reduce(reduction)
    pixels = decode_coarsely(data, jpeg_header(data), reduction, (0, 0, *expected.size[::-1]))
    assert difference(pixels, expected).mean() < mean


def test_coarse_decoding_follows_noise_that_fills_every_coefficient():
    noise = np.random.default_rng(0).integers(256, size=(160, 160), dtype=np.uint8)
    for quality in (50, 100):
        data = encode(Image.fromarray(noise), quality=quality)
        pixels = decode_coarsely(data, jpeg_header(data), 8, (0, 0, 20, 20))
        assert difference(pixels, opened(data).reduce(8)).max() <= 3


@pytest.mark.parametrize("options", [{"keep_rgb": True}, {"qtables": [[300] * 64] * 2}])
def test_an_unusual_jpeg_is_reduced_by_libjpeg(options):
    data = encode(photo(400, 400), **options)
    assert decode_coarsely(data, jpeg_header(data), 8, (0, 0, 50, 50)) is None
    assert difference(open_image(data).decode(reduction=8), opened(data).reduce(8)).mean() < 2


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_every_png_filter(channels):
    lines = np.random.default_rng(0).integers(256, size=(50, 1 + 7 * channels), dtype=np.uint8)
    for first in range(5):
        lines[:, 0] = (np.arange(50) + first) % 5
        data = png_file(7, 50, 8, {1: 0, 3: 2, 4: 6}[channels], lines.tobytes())
        expected = np.atleast_3d(Image.open(io.BytesIO(data)))
        np.testing.assert_array_equal(decode_plain_png(png_header(data)), expected)


def test_harmless_flaws_pass():
    data = encode(photo())
    padded_header = data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)
    for flawed in (data + b"trailer", data[:-2] + bytes(40) + data[-2:], padded_header):
        np.testing.assert_array_equal(decode_rgb(flawed), decode_rgb(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_image_is_refused_whatever_rows_are_needed(format):
    data = encode(photo(300, 100), format)
    for reduction, window in [(1, None), (1, (0, 0, 1, 1)), (4, (0, 0, 1, 1))]:
        with pytest.raises(ValueError, match="cannot be decoded"):
            open_image(data[: len(data) * 9 // 10]).decode(3, reduction, window)


def test_what_is_no_image_is_refused():
    for data in (b"", b"<html>404</html>", b"\xff\xd8\xff", encode(photo(), "EPS")):
        with pytest.raises(ValueError, match="not an image"):
            decode_rgb(data)
    with pytest.raises(ValueError, match="floats"):
        decode_whole(encode(photo().convert("F"), "TIFF"), "RGB")


def test_the_pixel_limit_is_checked_before_decoding():
    jpeg = encode(photo()).replace(struct.pack(">HH", 75, 101), struct.pack(">HH", 60000, 60000))
    for data in (jpeg, png_file(60000, 60000, 8, 2, b""), png_file(60000, 60000, 16, 2, b"")):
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


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_a_png_that_fails_its_checksums_is_refused(mode):
    data = encode(photo().convert(mode), "PNG", compress_level=0)
    end = data.index(b"IEND") - 4
    # Pillow stops at the last row, so it never misses the stream's own checksum.
    changed = data[: end - 20] + bytes([data[end - 20] ^ 1]) + data[end - 19 : end - 8]
    with pytest.raises(ValueError, match="IDAT chunk does not match its checksum"):
        decode_rgb(changed)
    tall = png_file(1, 6, 8, 0, bytes(12))
    with pytest.raises(ValueError, match="IHDR chunk does not match its checksum"):
        decode_rgb(tall.replace(struct.pack(">II", 1, 6), struct.pack(">II", 5, 2)))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_too_short_for_its_size_is_refused_before_decoding(progressive):
    options = {"progressive": progressive, "optimize": True, "quality": 1}
    assert decode_rgb(encode(Image.new("L", (3000, 3000)), **options)).shape == (3000, 3000, 3)
    data = encode(photo(), **options).replace(struct.pack(">HH", 75, 101), b"\x2a\0" * 2)
    with pytest.raises(ValueError, match="too few for 10752 x 10752 pixels"):
        open_image(data)


def crop_of(data, size, **settings):
    return jd.decode_images(jd.from_arrays([data]), size, crop="random", **settings)[0]


def jpegs():
    image = photo(96, 40)
    files = [encode(image.convert(mode), kind, **options) for mode, kind, options in KINDS[:8]]
    return files + [encode(image.convert(mode), exif=exif(6), **more) for mode, more in LAYOUTS]


def test_fuzz_jpeg_crops():
    """JPEG has no checksum, so the test is that a crop is the same with and without the cache."""
    originals = jpegs()

    def attempt(rng):
        data = mutated(rng.choice(originals), rng, range(rng.choice([64, 700])))
        size = rng.choice([2, 4, 8, 16])  # one for each reduction
        try:
            plain = crop_of(data, size)
        except jd.DataError:
            with pytest.raises(jd.DataError):
                crop_of(data, size, cache=True)
            raise
        assert plain.tobytes() == crop_of(data, size, cache=True).tobytes()

    assert fuzz(attempt, 10_000, "record 0, column 'image'", some_are_read=True)


def test_fuzz_jpeg_coarse_decoder():
    originals = [each for each in jpegs() if jpeg_header(each) and jpeg_header(each).one_scan]
    markers = [bytes([0xFF, code]) for code in (0, 0xC0, 0xC4, 0xD0, 0xD1, 0xD9, 0xDA, 0xDB, 0xDD)]

    def attempt(rng):
        data = mutated(rng.choice(originals), rng, words=markers)
        reduction, image = rng.choice([4, 8]), open_image(data)
        assert image.decode(reduction=reduction).shape == (*image.shape(reduction), 3)

    assert fuzz(attempt, 60_000, "image")


def test_fuzz_png():
    originals = [
        encode(photo(9, 7).convert(mode), kind) for mode, kind, _ in KINDS if kind == "PNG"
    ]
    pixels = [decode_rgb(data).tobytes() for data in originals]

    def attempt(rng):
        number = rng.randrange(len(originals))
        assert decode_rgb(mutated(originals[number], rng)).tobytes() == pixels[number]

    assert fuzz(attempt, 50_000, "image")


def test_fuzz_png_with_right_checksums():
    def attempt(rng):
        colour_type, channels = rng.choice([(0, 1), (2, 3), (6, 4)])
        width, height = rng.randint(1, 6), rng.randint(1, 6)
        rows = [bytes([rng.randrange(5)]) + rng.randbytes(width * channels) for _ in range(height)]
        lines = mutated(b"".join(rows), rng)
        if rng.random() < 0.2:
            width, height = rng.choice([0, 1, width + 1, 1 << 31]), rng.choice([0, 1, height])
        data = png_file(width, height, 8, colour_type, lines)
        ours = open_image(data).decode(channels)
        assert ours.tobytes() == Image.open(io.BytesIO(data)).tobytes()

    assert fuzz(attempt, 40_000, "image")


@pytest.mark.parametrize("crop", ["center", None])
def test_pngs_of_the_right_size_come_out_the_same_among_other_images(crop):
    rng = np.random.default_rng(0)
    shapes = [(6, 9, 3), (6, 9), (12, 9, 3), (6, 9, 3), (6, 9, 4), (6, 9, 3)]
    images = []
    for shape in shapes:
        pixels = rng.integers(8, size=shape).cumsum(axis=0).cumsum(axis=1).astype(np.uint8)
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", optimize=True)
        images.append(stream.getvalue())
    dataset = jd.from_arrays({"image": images})
    together = jd.decode_images(dataset, (6, 9), crop=crop, mode="RGB").to_numpy()["image"]
    singly = jd.decode_images(dataset, (6, 9), crop=crop, mode="RGB", cache=True).to_numpy()[
        "image"
    ]
    np.testing.assert_array_equal(together, singly)
    np.testing.assert_array_equal(together[3], Image.open(io.BytesIO(images[3])))
