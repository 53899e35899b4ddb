"""Images keep their depth, channels, indices and orientation, whatever their metadata."""

import io
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from contract import assert_same, check_dataset
from mutations import fuzz, mutated
from pictures import difference, encode, exif, opened, photo, png_chunk, png_file, tiff_file
from PIL import Image, ImageOps

import jaxdata as jd
from jaxdata.formats.images import decode_into, decode_rgb, pixels
from jaxdata.hashing import derive

FIXTURES = Path(__file__).parents[1] / "fixtures"
RNG = np.random.default_rng(0)
BYTES = RNG.integers(256, size=(12, 18, 4), dtype=np.uint8)
DEEP = RNG.integers(1 << 16, size=(12, 18, 4), dtype=np.uint16)
FLOATS = RNG.normal(size=(12, 18)).astype(np.float32)
MASK = Image.frombytes("P", (18, 12), (BYTES[..., 0] % 5).tobytes())
MASK.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 128, 0, 0, 128])
# Each file, and what RGB would lose of it.
KINDS = {
    "gray": (encode(Image.fromarray(BYTES[..., 0]), "PNG"), None),
    "gray jpeg": (encode(Image.fromarray(BYTES[..., 0])), None),
    "jpeg": (encode(photo(12, 18), exif=exif(6)), None),
    "one bit": (encode(Image.fromarray(BYTES[..., 0] > 99), "PNG"), None),
    "opaque": (encode(photo(12, 18).convert("RGBA"), "PNG"), None),
    "gif": (encode(MASK, "GIF"), None),
    "palette of grays": (encode(photo(12, 18).convert("L").convert("P"), "PNG"), None),
    "rgba": (encode(Image.fromarray(BYTES), "PNG", exif=exif(8)), "transparency"),
    "gray and alpha": (encode(Image.fromarray(BYTES[..., :2]), "PNG"), "transparency"),
    "rgba webp": (encode(Image.fromarray(BYTES), "WEBP", lossless=True), "transparency"),
    **{f"mask {kind}": (encode(MASK, kind), "palette") for kind in ("PNG", "TIFF", "BMP")},
    **{
        f"16 bits {kind}": (encode(Image.fromarray(DEEP[..., 0]), kind), "more than 8 bits")
        for kind in ("PNG", "TIFF", "PPM", "JPEG2000")
    },
    "32 bits": (encode(Image.fromarray(-DEEP[..., 0].astype("i4")), "TIFF"), "more than 8 bits"),
    "floats": (encode(Image.fromarray(FLOATS), "TIFF", exif=exif(5)), "more than 8 bits"),
}


def column(*images):
    return jd.from_source([{"image": image} for image in images])


def decoded(data, *size, **settings):
    return jd.decode_images(column(data), *size, **settings)[0]["image"]


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("kind", KINDS)
def test_stored_values_are_pillows_and_the_default_loses_nothing(kind, tmp_path):
    data, lost = KINDS[kind]
    for cache in (False, tmp_path, tmp_path):
        values = decoded(data, mode="stored", cache=cache)
        np.testing.assert_array_equal(values, np.atleast_3d(upright(data)))
    dtypes = {"16": np.uint16, "32": np.int32, "fl": np.float32}
    assert values.dtype == dtypes.get(kind[:2], np.uint8)
    if not lost:
        assert difference(decoded(data), opened(data)).max() == 0
        return
    with pytest.raises(ValueError, match=f'{lost}.*mode="stored"'):
        jd.decode_images(column(data), 8, on_error="substitute")
    for settings in ({}, {"size": 8}, {"size": 8, "crop": "random", "cache": tmp_path}):
        with pytest.raises(jd.DataError, match=f"record 1.*{lost}"):
            jd.decode_images(column(KINDS["gray"][0], data), **settings).to_numpy()


def test_fuzz_stored_values():
    originals = [data for kind, (data, _) in KINDS.items() if "2000" not in kind]

    def attempt(rng):
        data = mutated(rng.choice(originals), rng)
        with suppress(pixels.Lossy, pixels.Unsupported):  # Both are clear refusals.
            if (image := pixels.open_image(data)).height * image.width < 1 << 20:
                assert pixels.decode_whole(data, rng.choice(["stored", "photos"])).ndim == 3

    assert fuzz(attempt, 20_000, "image|Pillow")


def test_an_odd_image_among_jpegs_is_converted_with_a_warning(caplog):
    pixels._warn_once.cache_clear()
    photos = column(KINDS["jpeg"][0], *[KINDS["rgba"][0]] * 2)
    expected = jd.decode_images(photos, 8, mode="RGB").to_numpy()
    assert not caplog.text
    assert_same(jd.decode_images(photos, 8).to_numpy(), expected)
    assert caplog.text.count("images with transparency") == 1


@pytest.mark.parametrize(("kind", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_every_16_bit_png_is_exact(kind, channels):
    values = DEEP[..., :channels]
    rows = values.astype(">u2").reshape(12, -1).view(np.uint8)
    rows[:, 2 * channels :] -= rows[:, : -2 * channels].copy()  # the filter "sub"
    data = png_file(18, 12, 16, kind, b"".join(b"\1" + row.tobytes() for row in rows))
    assert_same(decoded(data, mode="stored"), values)
    decode_into(data, out := np.empty_like(values))
    assert_same(out, values)
    with pytest.raises(ValueError, match=rf'F.Image\(\(12, 18, {channels}\), "uint16"\)'):
        decode_into(data, np.empty((12, 18, 3), np.uint8))


def test_colours_that_pillow_would_cut_are_refused():
    data = b"P6 18 12 65535\n" + DEEP[..., :3].astype(">u2").tobytes()
    with pytest.raises(jd.DataError, match="only 8 bits of this PPM"):
        decoded(data, mode="stored")


def test_one_declared_channel_holds_a_masks_indices():
    out = np.empty((12, 18, 1), np.uint8)
    decode_into(KINDS["mask PNG"][0], out)
    np.testing.assert_array_equal(out[..., 0], MASK)
    decode_into(KINDS["palette of grays"][0], out)
    np.testing.assert_array_equal(out[..., 0], photo(12, 18).convert("L"))


@pytest.mark.parametrize("kind", ["mask PNG", "16 bits PNG", "32 bits"])
def test_stored_values_are_resized_to_the_nearest(kind):
    data = KINDS[kind][0]
    for shape in [(4, 6), (36, 54)]:
        expected = Image.fromarray(np.int32(upright(data))).resize(shape[::-1], Image.NEAREST)
        np.testing.assert_array_equal(decoded(data, shape, mode="stored")[..., 0], expected)
    assert_same(decoded(data, 12, mode="stored"), decoded(data, mode="stored")[:, 3:15])
    crops = jd.decode_images(column(*[data] * 5), 7, crop="random", mode="stored")
    assert np.isin(check_dataset(crops)["image"], upright(data)).all()


@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("kind", ["rgba", "jpeg", "gray"])
def test_gray_and_rgba_are_filtered_channel_by_channel(kind, mode, tmp_path):
    data = KINDS[kind][0]
    bands = [band.resize((5, 7), Image.BILINEAR) for band in upright(data).convert(mode).split()]
    assert difference(decoded(data, (7, 5), crop=None, mode=mode), np.dstack(bands)).max() <= 2
    expected = decoded(data, 5, crop="random", mode=mode)
    for _ in range(2):
        assert_same(decoded(data, 5, crop="random", mode=mode, cache=tmp_path), expected)


def test_real_files_are_stored_as_pillow_has_them(real_files):
    for data in jd.files("*/*", root=real_files / "jpeg"):
        np.testing.assert_array_equal(decoded(data, mode="stored"), np.atleast_3d(upright(data)))


XMP = b'<rdf:Description tiff:Orientation="6"/>'
EXIF = exif(6).tobytes()
HEX = b"\nexif\n%d\n" % len(EXIF) + EXIF.hex("\n", 20).encode()
LONG = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)


def png_with(chunk, before=b"IDAT", mode="RGB"):
    data = encode(photo(12, 18).convert(mode), "PNG")
    at = data.index(before) - 4
    return data[:at] + chunk + data[at:]


def jpeg_with(*segments, mode="RGB"):
    data = encode(photo(12, 18).convert(mode))
    added = [b"\xff" + each[:1] + (len(each) + 1).to_bytes(2) + each[1:] for each in segments]
    return data[:2] + b"".join(added) + data[2:]


TURNED = {
    **{f"xmp {kind}": encode(photo(12, 18), kind, xmp=XMP) for kind in ("JPEG", "WEBP", "AVIF")},
    "xmp cmyk": encode(photo(12, 18).convert("CMYK"), xmp=XMP),
    "xmp tiff": encode(photo(12, 18), "TIFF", tiffinfo={700: XMP}),
    "exif avif": encode(photo(12, 18), "AVIF", exif=EXIF),
    "exif over xmp": encode(photo(12, 18), exif=EXIF, xmp=XMP.replace(b"6", b"3")),
    "32-bit tag": encode(photo(12, 18), exif=LONG),
    "two segments": jpeg_with(b"\xe1" + EXIF[:20], b"\xe1Exif\0\0" + EXIF[20:]),
    "after the pixels": png_with(png_chunk(b"eXIf" + EXIF[6:]), b"IEND"),
    "hex": png_with(png_chunk(b"zTXtRaw profile type exif\0\0" + zlib.compress(HEX)), mode="L"),
    "xmp png": png_with(png_chunk(b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + XMP), mode="1"),
}


@pytest.mark.parametrize("kind", TURNED)
def test_orientation_is_found_wherever_pillow_finds_it(kind):
    expected = opened(TURNED[kind])
    assert expected.size == (12, 18)
    assert difference(decode_rgb(TURNED[kind]), expected).max() == 0
    assert difference(decoded(TURNED[kind], (18, 12)), expected).max() == 0


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_metadata_never_stops_a_png(mode):
    large = zlib.compress(bytes(2 << 20))
    bodies = [b"iCCPp\0\0" + large, b"zTXtXML:com.adobe.xmp\0\0" + large, b"iCCPp\0\7", b"pHYs"]
    bodies += [b"zTXtRaw profile type exif\0\0junk", b"iTXtXML:com.adobe.xmp", b"eXIfjunk", b"acTL"]
    for chunk in [*map(png_chunk, bodies), png_chunk(b"tEXta\0b")[:-4] + b"junk"]:
        for before in (b"IDAT", b"IEND"):
            data = png_with(chunk, before, mode)
            assert difference(decode_rgb(data), opened(png_with(b"", mode=mode))).max() == 0


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_metadata_never_stops_a_jpeg(mode):
    icc, stereo, photoshop = b"\xe2ICC_PROFILE\0", b"\xe2MPF\0junk", b"\xedPhotoshop 3.0\08BIM\4\4"
    for segment in (icc, stereo, photoshop, b"\xe1Exif\0\0II*\0\x08\0\0\0\xff\xff", b"\xe0JFIF"):
        data = jpeg_with(segment, mode=mode)
        assert difference(decode_rgb(data), opened(jpeg_with(mode=mode))).max() == 0


def test_metadata_never_stops_a_tiff():
    data = encode(photo(12, 18), "TIFF", tiffinfo={34664: 1 << 30})
    data = data.replace((34664).to_bytes(2, "little"), (34665).to_bytes(2, "little"), 1)
    assert difference(decode_rgb(data), photo(12, 18)).max() == 0


def test_a_cache_of_format_1_serves_only_what_is_still_right(tmp_path):
    def served(data):
        key, stale = xxhash.xxh3_128_hexdigest(data), bytes(3)
        entry = tmp_path / f"pixels-v1-{derive('whole'):016x}" / key[:2] / key[2:]
        entry.parent.mkdir(parents=True, exist_ok=True)
        checksum = xxhash.xxh3_64_intdigest(stale, seed=int(key[:16], 16))
        entry.write_bytes(struct.pack("<IIQ", 1, 1, checksum) + stale)
        return (
            jd.decode_images(column(KINDS["gray"][0], data), cache=tmp_path)[1]["image"].size == 3
        )

    assert served(jpeg_with()) and served(png_with(b""))
    assert not any(map(served, TURNED.values()))
    assert decoded(jpeg_with(), mode="L", cache=tmp_path).shape == (12, 18, 1)
    with pytest.raises(jd.DataError, match="palette"):
        served(KINDS["mask PNG"][0])


def test_a_cache_of_format_2_is_used(monkeypatch):
    monkeypatch.delattr(pixels, "open_image")
    values = decoded(b"P5 2 1 65535\n\1\2\3\4", mode="stored", cache=FIXTURES / "pixels-format-2")
    assert_same(values, np.uint16([[[0x102], [0x304]]]))


FRAMES = [encode(photo(20, 30 + n, n)) for n in range(3)]


@pytest.mark.parametrize("settings", [{"size": 8}, {"size": 8, "mode": "stored"}])
def test_a_column_may_hold_lists(settings, tmp_path):
    singly = jd.decode_images(column(*FRAMES), **settings).to_numpy()["image"]
    files = [{"bytes": data, "path": None} for data in FRAMES]
    pq.write_table(pa.table({"image": [files[:2], files[1:]]}), tmp_path / "x.parquet")
    arrays = jd.from_arrays({"image": np.array([FRAMES[:2], FRAMES[1:]], object)})
    for pairs in (jd.parquet(tmp_path / "x.parquet"), column(FRAMES[:2], FRAMES[1:]), arrays):
        rows = check_dataset(jd.decode_images(pairs, **settings))
        assert_same(rows["image"], singly[[[0, 1], [1, 2]],])


def test_lists_of_other_lengths_sizes_and_content():
    uneven = jd.decode_images(column(FRAMES, [], FRAMES[:1]), 8)
    assert [row["image"].shape for row in uneven] == [(n, 8, 8, 3) for n in (3, 0, 1)]
    with pytest.raises(ValueError, match="image"):
        next(iter(jd.Loader(uneven, 3, sharding="host")))
    assert [each.shape[1] for each in decoded(FRAMES)] == [30, 31, 32]
    first, second = decoded(FRAMES[:1] * 2, 8, crop="random")
    assert_same(first, second)
    for bad, message in [([FRAMES[0], b"junk"], "not an image"), (FRAMES[0], "a list of images")]:
        with pytest.raises(jd.DataError, match=f"record 1.*{message}"):
            jd.decode_images(column(FRAMES, bad), 8).to_numpy()


class Failing(list):
    """Its first read after `error` is set raises that."""

    error = None

    def __getitem__(self, index):
        error, self.error = self.error, None
        if error:
            raise error
        return super().__getitem__(index)


def test_a_bad_first_image_does_not_settle_the_mode():
    images = column(b"", encode(photo(12, 18)), KINDS["opaque"][0], encode(MASK, "PNG"))
    assert difference(jd.decode_images(images)[3]["image"], MASK.convert("RGB")).max() == 0
    with pytest.raises(ValueError, match="row 1: The image has palette"):
        jd.decode_images(column(b"", encode(MASK, "PNG")))


def test_a_failed_read_does_not_settle_the_layout():
    lists = jd.from_source(rows := Failing([{"image": FRAMES[:2]}] * 2))
    assert lists.spec
    rows.error = jd.DataError("It is damaged.", record=0)
    assert len(jd.decode_images(lists)[1]["image"]) == 2
    rows.error = ConnectionError("The network is down.")
    with pytest.raises(ConnectionError):
        jd.decode_images(lists)


@pytest.mark.parametrize("wrap", [bytes, lambda data: {"bytes": data, "path": "a"}])
def test_empty_lists_of_images_read_alone_as_among_others(wrap):
    images = jd.decode_images(column([], [wrap(FRAMES[0])] * 2, []), 8)
    for rows in ([0], [0, 2], [0, 1]):
        assert images.get_batch(rows)["image"][0].shape == (0, 8, 8, 3)
    assert images[1]["image"].shape == (2, 8, 8, 3)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4"])
def test_a_tiff_keeps_the_sign_of_its_values(dtype):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype).reshape(1, 2, 1)
    assert pixels.decode_whole(tiff_file(values), "stored").tolist() == values.tolist()


@pytest.mark.parametrize(("bands", "dtype"), [(1, "float64"), (3, "float32"), (13, "uint16")])
def test_a_tiff_that_pillow_cannot_read_is_not_called_damaged(bands, dtype):
    data = tiff_file(np.ones((4, 4, bands), dtype))
    with pytest.raises(jd.DataError, match=f"{bands} x {dtype} a pixel.*in a map"):
        jd.decode_images(jd.zip({"image": [data]}), mode="stored")[0]
    with pytest.raises(ValueError, match="damaged"):
        decode_rgb(data[:-1])
