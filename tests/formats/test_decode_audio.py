import io
import json
import math
import os
import tarfile
import tracemalloc
import zlib

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from contract import assert_same, check_dataset
from media_files import column_of, ffmpeg_sound, sound, tones
from mutations import fuzz, mutated, rewrite
from scipy.signal import resample_poly
from web_server import WebServer

import jaxdata as jd
from jaxdata.core.source import source_of
from jaxdata.formats.audio import lengths as kept_lengths
from jaxdata.formats.audio import reader
from jaxdata.formats.audio import sound as sound_module
from jaxdata.views.lengths import lengths_of


def sounds(*files):
    return column_of(*files, name="audio")


@pytest.fixture(scope="module")
def files():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    variable = {"flags": "+qscale", "global_quality": "600"}
    return {
        "wav": sound(1.5, 22_050, "WAV", channels=2),
        "float wav": sound(1.5, 8000, "WAV", "FLOAT", channels=3),
        "piped wav": ffmpeg_sound(1.5, 16_000, "wav", "pcm_s24le", piped=True),
        "flac": sound(1.5, 44_100, channels=2),
        "tagged flac": b"ID3\3\0\0\0\0\0\x0a" + bytes(10) + sound(1.5) + b"TAG" + bytes(125),
        "piped flac": ffmpeg_sound(1.5, 16_000, "flac", "flac", piped=True),
        "mp3": sound(2.5, 44_100, "MP3", channels=2),
        "tagged mp3": ffmpeg_sound(2.5, 16_000, "mp3", "libmp3lame") + b"TAG" + bytes(125),
        "bare mp3": ffmpeg_sound(2.5, 24_000, "mp3", "mp3", options=bare, codec_options=variable),
        "vorbis": sound(1.5, 32_000, "OGG"),
        "opus": sound(1.5, 48_000, "OGG", "OPUS"),
        "late opus": ffmpeg_sound(1.5, 48_000, "ogg", "libopus"),  # Its positions start at 312.
    }


def ffmpeg_samples(content):
    with av.open(io.BytesIO(content)) as container:
        floats, rate = av.AudioResampler("fltp"), container.streams.audio[0].codec_context.rate
        frames = [each for frame in container.decode(audio=0) for each in floats.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1).mean(axis=0), rate


def test_samples_match_ffmpeg_and_a_reference_resampler(files, capfd):
    for name, content in files.items():
        theirs, rate = ffmpeg_samples(content)
        theirs = theirs[529:] if name == "bare mp3" else theirs  # the decoder's own delay
        ours = jd.decode_audio(sounds(content), rate)[0]["audio"]
        assert ours.dtype == np.float32
        assert len(ours) == len(theirs) or (name, len(ours)) == ("vorbis", 1.5 * rate)
        ours = ours[: len(theirs)]
        np.testing.assert_allclose(
            ours, theirs, atol=2e-3 if "opus" in name else 1e-5, err_msg=name
        )
        resampled = jd.decode_audio(sounds(content), 16_000)[0]["audio"]
        reference = resample_poly(
            jd.decode_audio(sounds(content), rate)[0]["audio"], 16_000, rate, window=("kaiser", 12)
        )
        assert len(resampled) == len(reference), name
        lossy = name.endswith(("mp3", "vorbis", "opus"))  # whose noise reaches the filters' edges
        assert np.abs(resampled - reference)[300:-300].max() < (2e-2 if lossy else 1e-4), name
    assert capfd.readouterr() == ("", "")


def test_tones_above_the_new_rate_do_not_fold_back():
    high = np.sin(2 * np.pi * 9000 * np.arange(9600) / 48_000)
    soundfile.write(stream := io.BytesIO(), high, 48_000, "FLOAT", format="WAV")
    samples = jd.decode_audio(sounds(stream.getvalue()), 16_000)[0]["audio"]
    assert np.abs(samples[200:-200]).max() < 1e-5


@pytest.mark.parametrize("rate", [16_000, 44_101])
def test_a_part_is_that_part_of_the_whole(files, rate, monkeypatch, capfd):
    monkeypatch.setattr(sound_module, "_VALUES_A_BLOCK", 20_000)
    dataset, width = sounds(*files.values()), round(0.1 * rate)
    wholes = jd.decode_audio(dataset, rate).to_numpy()["audio"]
    for crop in ("start", "center"):
        parts = jd.decode_audio(dataset, rate, seconds=0.1, crop=crop).to_numpy()
        assert_same(parts["audio_length"], np.full(len(files), width, np.int32))
        for name, whole, part in zip(files, wholes, parts["audio"], strict=True):
            start = (len(whole) - width) // 2 if crop == "center" else 0
            most = 1e-3 if "opus" in name else 1e-5
            np.testing.assert_allclose(part, whole[start:][:width], atol=most, err_msg=name)
    padded = jd.decode_audio(dataset, rate, seconds=3, crop="random").to_numpy()
    for whole, row, length in zip(wholes, padded["audio"], padded["audio_length"], strict=True):
        assert_same(row, np.pad(whole, (0, 3 * rate - length)))
    assert capfd.readouterr() == ("", "")


def test_seeks_are_exact_up_to_the_end(capfd):
    thin = ffmpeg_sound(2, 22_050, "mp3", "mp3", codec_options={"b": "8000"})
    pages = ffmpeg_sound(2, 8000, "ogg", "libopus", options={"page_duration": "200000"})
    for content in (thin, pages, sound(9, 16_000, "OGG"), sound(1, 8000, "WAV", "GSM610")):
        whole = jd.decode_audio(sounds(content), 8000)[0]["audio"]
        for start in np.linspace(0, len(whole) - 99, 12).astype(int).tolist():
            with sound_module.Sound(content, 8000, 1) as opened:
                opened.read(start, part := np.empty(99, np.float32))
            np.testing.assert_allclose(part, whole[start:][:99], atol=1e-3)
    assert capfd.readouterr() == ("", "")


def test_a_part_decodes_little_else(monkeypatch):
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *a: counts.append(a[1]) or read(*a))
    jd.decode_audio(sounds(sound(20, 8000)), 16_000, seconds=0.5)[0]
    assert 4000 < sum(counts) < 13_000  # with two blocks at the end


def test_random_starts_are_uniform_and_follow_the_seed_and_the_epoch():
    soundfile.write(stream := io.BytesIO(), np.arange(14.0), 1000, "FLOAT", format="WAV")
    parts = jd.decode_audio(sounds(*[stream.getvalue()] * 100), 1000, seconds=0.01, crop="random")

    def starts(dataset, seed=0, step=0):
        loader = jd.Loader(dataset, 100, seed=seed, epochs=2, sharding="host")
        return loader.batch_at(step)["audio"][:, 0].astype(int).tolist()

    assert len(counts := np.bincount(starts(parts))) == 5 and counts.min() > 9
    assert starts(parts, 1) != starts(parts) == starts(parts.select("audio")) != starts(parts, 0, 1)


def test_lengths_are_exact(files):
    short = [sound(n / 44_100, 44_100, "WAV") for n in (1, 2, 3, 440, 441, 442, 1001)]
    for rate in (8000, 48_000):
        dataset = jd.decode_audio(sounds(*files.values(), *short), rate)
        told = source_of(dataset).lengths(np.arange(len(dataset)))
        assert told.tolist() == list(map(len, dataset.to_numpy()["audio"]))
        assert told[-1] == math.ceil(1001 * rate / 44_100)


def test_lengths_need_no_decoding_and_are_kept(tmp_path, monkeypatch):
    for number in range(8):
        (tmp_path / f"{number}.flac").write_bytes(sound(0.1 * (number + 1)))
    opened, init = [], sound_module.Sound.__init__
    monkeypatch.setattr(kept_lengths.Sound, "__init__", lambda *a: opened.append(1) or init(*a))
    monkeypatch.delattr(kept_lengths.Sound, "read")

    def lengths(rows=slice(None), rate=16_000):
        opened.clear()
        pairs = jd.zip({"audio": jd.files(tmp_path / "*.flac"), "n": np.arange(8)})
        found = lengths_of(source_of(jd.decode_audio(pairs, rate)[rows]), ["audio"])
        return (found[0] // 1600).tolist()

    assert lengths(slice(4)) == [1, 2, 3, 4] and len(opened) == 4
    assert lengths() == [1, 2, 3, 4, 5, 6, 7, 8] and len(opened) == 4
    assert lengths() == [1, 2, 3, 4, 5, 6, 7, 8] and not opened
    assert lengths(rate=32_000)[-1] == 16
    rewrite(tmp_path / "2.flac", sound(1))
    assert lengths() == [1, 2, 10, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("settings", [{}, {"seconds": 0.05, "crop": "random"}])
def test_the_contract(settings):
    dataset = sounds(*(sound(0.02 * (n + 1), 8000 * (1 + n % 2)) for n in range(6)))
    check_dataset(decoded := jd.decode_audio(dataset, 16_000, **settings))
    check_dataset(jd.concat([decoded, decoded[:2]]))


def test_buckets_of_cached_and_served_sounds(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.flac").write_bytes(sound(0.01 * (number + 1), 8000))
    with WebServer(tmp_path) as server:
        served = jd.decode_audio(jd.files([f"{n}.flac" for n in range(8)], root=server.url), 16_000)
        expected = {len(row): row for row in served.to_numpy()["audio"]}
        both = jd.concat([served, served.cache(tmp_path / "cache")])
        lengths = []
        for batch in jd.Loader(jd.buckets(both, [640, 1280]), 4, shuffle=True, sharding="host"):
            for row, length in zip(batch["audio"], batch["audio_length"], strict=True):
                assert len(row) - 640 < length <= len(row)
                assert_same(row[:length], expected[length])
                lengths.append(length)
        assert sorted(lengths) == sorted([*expected] * 2)
        mixed = jd.decode_audio(jd.mix([jd.files(tmp_path / "0.flac")] * 2, [1, 1]), 16_000)
        assert jd.pad(mixed, 200)[3]["audio_length"] == 160


def test_columns_that_are_left_out_are_not_decoded():
    dataset = jd.from_arrays({"clip": {"a": [sound(), b"bad"], "n": np.arange(2)}, "m": [3, 4]})
    decoded = jd.decode_audio(dataset, 8000, seconds=1, column="clip/a")
    assert decoded.select("clip/n", "m")[1] == {"clip": {"n": 1}, "m": 4}
    assert decoded.select("clip/a_length")[0] == {"clip": {"a_length": 2400}}
    assert set(decoded.select("clip")[0]["clip"]) == {"a", "a_length", "n"}


def test_any_column_of_bytes(tmp_path):
    content = sound()
    expected = jd.decode_audio(sounds(content), 8000)[0]["audio"]
    (tmp_path / "a.flac").write_bytes(content)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.flac", "a.flac")
    jd.write_tfrecord(sounds(content), tmp_path / "records", 1)
    features = {"audio": {"sampling_rate": 8000, "_type": "Audio"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"audio": [{"bytes": content, "path": "a.flac"}]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    for dataset, rate, column in [
        (jd.files(tmp_path / "a.flac"), 8000, "audio"),
        (jd.webdataset(tmp_path / "a.tar"), 8000, "flac"),
        (jd.tfrecord(tmp_path / "records-*1", {"audio": jd.features.Bytes()}), 8000, "audio"),
        (jd.parquet(tmp_path / "a.parquet")[:1], None, "audio"),
        (jd.from_source([{"audio": {"bytes": content, "path": "a.flac"}}]), 8000, "audio"),
    ]:
        assert_same(jd.decode_audio(dataset, rate, column=column)[0][column], expected)
        part = jd.decode_audio(dataset, rate, seconds=1, column=column)
        assert part.select(f"{column}_length")[0] == {f"{column}_length": 2400}


def test_hugging_face_declares_the_rate():
    datasets = pytest.importorskip("datasets")

    def table(rate):
        rows = datasets.Dataset.from_dict({"audio": [{"bytes": sound(), "path": None}] * 2})
        return jd.from_source(rows.cast_column("audio", datasets.Audio(rate)).shuffle())

    assert len(jd.decode_audio(table(8000)).select("audio")[0]["audio"]) == 2400
    both = jd.concat([table(8000), table(16_000)])
    assert lengths_of(source_of(jd.decode_audio(both, 1000)), ["audio"]).tolist() == [[300] * 4]
    with pytest.raises(ValueError, match=r"the sampling rates \[8000, 16000\]"):
        jd.decode_audio(both)


def patched(content, at, new):
    return content[:at] + new + content[at + len(new) :]


def test_odd_headers_hide_no_sound(files):
    wav, mp3 = files["piped wav"], files["bare mp3"]
    sizes = (0x7FFFEFFF, 0x7FFFFFD3, 0x80000000, 0xFFFFFFDB)  # as sox, arecord and others put them
    piped = [patched(wav, wav.index(b"data") + 4, size.to_bytes(4, "little")) for size in sizes]
    wrapper = ffmpeg_sound(0.1, 24_000, "wav", "mp3", piped=True)
    wrapped = wrapper[: wrapper.index(b"data") + 8] + mp3
    opus = files["opus"]
    for group in ([wav, *piped], [mp3, bytes(300) + mp3, wrapped], [opus, opus + b"TAG" * 42]):
        plain, *others = jd.decode_audio(sounds(*group), 8000).to_numpy()["audio"]
        for each in others:
            assert_same(each, plain)


def test_an_ogg_file_that_lacks_a_page_is_bad_whatever_the_part():
    for content in (sound(9, 16_000, "OGG"), sound(9, 8000, "OGG", "OPUS")):
        pages = content.split(b"OggS")
        for lost in range(4, len(pages) - 1):
            damaged = sounds(b"OggS".join(pages[:lost] + pages[lost + 1 :]))
            with pytest.raises(jd.DataError, match="page is missing"):
                jd.decode_audio(damaged, 8000, seconds=1)[0]


def test_a_bad_file_that_a_subset_leaves_out_is_not_measured():
    good = jd.decode_audio(sounds(b"bad", sound()), 8000)[1:]
    assert lengths_of(source_of(good), ["audio"]).tolist() == [[2400]]


def with_ogg_checksums(content):
    """Mends each page's, which is zlib's with the bits the other way round."""
    mirror = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
    content, *rests = content.split(b"OggS")
    for rest in rests:
        page = patched(b"OggS" + rest, 22, bytes(4))
        crc = zlib.crc32(page.translate(mirror), 0xFFFFFFFF) ^ 0xFFFFFFFF
        content += patched(page, 22, crc.to_bytes(4).translate(mirror))
    return content


def ogg_claiming(content, samples):
    at = content.rindex(b"OggS") + 6
    return with_ogg_checksums(patched(content, at, samples.to_bytes(8, "little")))


def test_bad_files_name_their_record_and_take_little_memory(files, tmp_path):
    wav, flac, mp3 = files["wav"], files["flac"], files["mp3"]
    soundfile.write(stream := io.BytesIO(), tones(0.1, 8000) * np.nan, 8000, "FLOAT", format="WAV")
    bad = [
        *(files[name][: len(files[name]) * 9 // 10] for name in files if name != "piped wav"),
        *(b"", b"RIFF", b"ID3", b"OggS", b"fLaC", b"\xff" * 99, sound(0, format="WAV")),
        sound(format="AIFF"),
        f"#EXTM3U\n{tmp_path / '0'}\n".encode(),
        stream.getvalue(),
        files["vorbis"] + sound(format="OGG"),
        files["vorbis"] * 2,
        *(patched(files[name], len(files[name]) * 3 // 4, bytes(9)) for name in ("vorbis", "opus")),
        patched(wav, wav.index(b"data") + 4, (10**9).to_bytes(4, "little")),
        patched(wav, 24, (1).to_bytes(4, "little")),
        patched(flac, 22, (44_100 * 36_000).to_bytes(4)),
        patched(mp3, mp3.index(b"Xing") + 8, (10**6).to_bytes(4)),
        ogg_claiming(files["vorbis"], 32_000 * 7200),
        ogg_claiming(files["opus"], 48_000 * 7200),
    ]
    jd.write_tfrecord(sounds(*bad, flac), tmp_path / "bad", 1)
    records = jd.tfrecord(
        tmp_path / "bad-*1", {"audio": jd.features.Bytes(), "n": jd.features.Fixed((), "int64")}
    )
    whole, part = (jd.decode_audio(records, 16_000, seconds=each) for each in (None, 0.1))
    whole[-1]
    tracemalloc.start()
    for row in range(len(bad)):
        for dataset in (whole, part):
            with pytest.raises(jd.DataError, match=rf"bad-00000-of-00001, record {row},.*'audio'"):
                dataset[row]
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 32 << 20
    with pytest.raises(jd.DataError, match=f"record {len(bad) - 4},.*36,000.00 seconds"):
        source_of(whole).lengths(np.array([len(bad) - 4]))
    mended = jd.decode_audio(records[-3:], 16_000, on_error="substitute")
    assert mended.to_numpy()["n"].tolist() == [len(bad)] * 3
    assert lengths_of(source_of(mended), ["audio"]).tolist() == [[24_000] * 3]


def test_a_sound_too_long_for_a_row_can_still_be_cropped(monkeypatch):
    monkeypatch.setattr(sound_module, "MOST_SAMPLES", 2000)
    monkeypatch.setattr(sound_module, "_VALUES_A_BLOCK", 1000)
    with pytest.raises(jd.DataError, match="too long to decode whole"):
        jd.decode_audio(sounds(sound()), 16_000)[0]
    assert jd.decode_audio(sounds(sound()), 16_000, seconds=0.1)[0]["audio_length"] == 1600


def test_without_files_in_memory(files, monkeypatch):
    dataset = jd.decode_audio(sounds(*files.values()), 16_000)
    expected = dataset.to_numpy()
    monkeypatch.setattr(reader, "_spare", [])
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert_same(dataset.to_numpy(), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": None}, "declares no sampling rate"),
        ({"rate": 16}, "not 16"),
        ({"seconds": 0}, "seconds must be"),
        ({"seconds": math.nan}, "seconds must be"),
        ({"crop": "random"}, "needs a duration"),
        ({"crop": "end", "seconds": 1}, "crop must be"),
        ({"column": "wav"}, r"\['audio'\]"),
        ({"column": "audio_length"}, "is int64"),
        ({"seconds": 1}, "have already"),
        ({"on_error": "skip"}, "on_error must be"),
    ],
)
def test_bad_settings(settings, message):
    dataset = jd.from_arrays({"audio": [b"a"], "audio_length": np.ones(1, np.int64)})
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        jd.decode_audio(dataset, **{"rate": 16_000} | settings)


def test_paths_in_place_of_bytes_are_explained():
    paths = jd.from_source([{"audio": {"bytes": None, "path": "a.wav"}}])
    with pytest.raises(TypeError, match=r"jd\.files"):
        jd.decode_audio(paths, 8000)


def test_fuzz_audio(files, tmp_path):
    small = [sound(0.1, 8000, *kind) for kind in (["WAV"], ["WAV", "IMA_ADPCM"], ["FLAC"], ["MP3"])]
    small += [files[name] for name in ("piped flac", "bare mp3", "vorbis", "opus")]

    def attempt(rng):
        content = mutated(rng.choice(small), rng, range(80))
        path = rewrite(tmp_path / "sound", with_ogg_checksums(content))
        seconds = rng.choice([None, 0.05])
        dataset = jd.decode_audio(jd.files(path), 16_000, seconds=seconds)
        samples = dataset[0]["audio"]
        assert np.isfinite(samples).all()
        assert_same(dataset[0]["audio"], samples)
        assert seconds or source_of(dataset).lengths(np.zeros(1, int)) == len(samples)

    fuzz(attempt, 10_000, some_are_read=True)
