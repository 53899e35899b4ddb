import io
import itertools
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from contract import assert_same, check_dataset
from media_files import column_of, ffmpeg_frames, ffmpeg_sound, numbers_in, remuxed, video
from mutations import fuzz, mutated, rewrite
from PIL import Image, ImageOps
from web_server import WebServer

import jaxdata as jd
from jaxdata.formats.video import frames as frames_module
from jaxdata.formats.video import timeline
from jaxdata.formats.video.frames import read_frames

SHAPE = (64, 80)


def videos(*files):
    return column_of(*files, name="video")


def clip(content, frames=1, size=SHAPE, **settings):
    return jd.decode_video(videos(content), frames, size, **settings)[0]["video"]


def starting_later(packets):
    """An edit list hides what lies before time 0."""
    shift = 5 * packets[0].duration
    for packet in packets:
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
    return packets


def from_the_second_keyframe(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def with_false_times(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * 512
    return packets


def with_false_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


@pytest.fixture(scope="module")
def files():
    uneven = list(itertools.accumulate([1, 1, 4, 1, 9, 2] * 5))
    open_gop = "open-gop=1:keyint=10:min-keyint=10"
    made = {
        "h264": video(),
        "h264, open": video(params=open_gop),
        "h264, uneven": video(times=uneven),
        "h264, mkv": video(format="matroska", params=open_gop, times=uneven),
        "h264, fragments": video(options={"movflags": "frag_keyframe+empty_moov"}),
        "h264, refresh": video(params="intra-refresh=1"),
        "hevc, open": video(codec="hevc", params=open_gop),
        "hevc, layers": video(codec="hevc", format="matroska", params="temporal-layers=3"),
        "vp9": video(codec="vp9", format="webm", times=uneven),
        "vp9, live": video(codec="vp9", format="webm", options={"live": "1"}),
        "av1": video(codec="av1"),
    }
    return made | {
        "h264, trailer": made["h264"] + b"a camera's notes",
        "h264, edited": remuxed(made["h264"], change=starting_later),
        "hevc, edited": remuxed(made["hevc, open"], change=starting_later),
        "hevc, cut": remuxed(made["hevc, open"], "matroska", from_the_second_keyframe),
        "h264, cut": remuxed(made["h264, open"], "mp4", from_the_second_keyframe),
        "h264, false times": remuxed(made["h264"], change=with_false_times),
        "h264, false keys": remuxed(made["h264"], change=with_false_keyframes),
    }


def lumas(frames):
    return [frame.to_ndarray().tobytes() for frame in frames]


def check_exact(content, choices, name):
    """The chosen frames have the very bits of those that FFmpeg decodes from the start."""
    with av.open(io.BytesIO(content)) as container:
        expected = lumas(container.decode(video=0))
    for numbers in choices(len(expected)):

        def choose(count, numbers=numbers):
            assert count == len(expected), name
            return numbers

        found = {at: each for places, each, _ in read_frames(content, choose) for at in places}
        got = lumas(found[place] for place in range(len(numbers)))
        assert [expected.index(each) for each in got] == numbers, name


def test_every_frame_is_exact(files, monkeypatch):
    def choices(count):
        return [
            *([n] for n in range(count)),
            list(range(1, count, 3)),
            [2, 3, count - 1, count - 1],
        ]

    for name, content in files.items():
        with monkeypatch.context() as patch:
            if not name.endswith(("false times", "false keys", "refresh")):
                patch.delattr(frames_module, "_from_the_start")
            check_exact(content, choices, name)


def test_long_videos_are_sought_and_little_of_them_is_decoded(monkeypatch):
    long = video(600, shape=(16, 32), params="open-gop=1:keyint=22")
    hevc = video(530, "hevc", shape=(64, 64), params="open-gop=1:keyint=22:preset=ultrafast")
    runs, plan = [], frames_module._spans
    monkeypatch.setattr(frames_module, "_spans", lambda *a: runs.append(plan(*a)) or runs[-1])
    monkeypatch.delattr(frames_module, "_from_the_start")

    def choices(count):
        return [[n, n + 1, n + 4] for n in (0, *range(60, count - 5, 37), count - 5)] + [[9, 500]]

    check_exact(remuxed(long, "matroska"), choices, "mkv")
    monkeypatch.delattr(frames_module, "all_packets")
    for name, content in [("h264", long), ("hevc", hevc)]:
        check_exact(content, choices, name)
        check_exact(remuxed(content, change=starting_later), choices, f"{name}, edited")
    assert max(sum(run.stop - run.start for run in each) for each in runs) <= 44


def test_seeking_falls_back_on_reading_every_packet(files, monkeypatch):
    monkeypatch.setattr(timeline, "_LEAST_SOUGHT", 1)
    for name, content in files.items():
        check_exact(content, lambda count: [[0], [11, 12, count - 1]], name)


def colours(space, levels):
    def prepare(track):
        track.codec_context.colorspace, track.codec_context.color_range = space, levels

    return prepare


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prepare": colours(1, 1)},
        {"prepare": colours(1, 2)},
        {"pixels": "yuv422p"},
        {"pixels": "yuv420p10le", "prepare": colours(9, 1)},
        {"pixels": "yuv444p", "shape": (31, 47)},
        {"codec": "vp9", "format": "webm", "shape": (33, 47)},
        {"codec": "vp9", "format": "webm", "pixels": "gbrp", "prepare": colours(0, 2)},
        {"codec": "hevc", "pixels": "gray"},
    ],
)
def test_colours_match_ffmpeg_and_sizes_pillow(settings):
    theirs = ffmpeg_frames(content := video(2, **settings))
    errors = np.abs(clip(content, 2, theirs.shape[1:3]).astype(int) - theirs)
    # For deep or odd pictures, FFmpeg blends neighbours' chroma, which shows at sharp edges.
    blends = "10" in settings.get("pixels", "") or settings.get("shape") == (33, 47)
    assert errors.mean() < 3 if blends else errors.max() <= 3
    whole = clip(content, 2, theirs.shape[1:3])
    for size in [(20, 20), (12, 40), (90, 70)]:
        fitted = ImageOps.fit(Image.fromarray(whole[1]), size[::-1], Image.Resampling.BILINEAR, 0.1)
        assert np.abs(clip(content, 2, size, fraction=0.8)[1].astype(int) - fitted).max() <= 2


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_phone_videos_are_turned_upright(turns, mirrored):
    content = video(1, prepare=lambda track: track.set_display_rotation(90 * turns, mirrored))
    upright = np.rot90(clip(video(1))[0], turns)[:, :: -1 if mirrored else 1]
    assert_same(clip(content, 1, upright.shape[:2])[0], upright)
    # Images draw the same boxes.
    Image.fromarray(upright).save(stream := io.BytesIO(), "BMP")
    settings = {"size": (20, 30), "crop": "random", "flip": True, "column": "video"}
    images = jd.decode_images(videos(*[stream.getvalue()] * 6), **settings)
    clips = jd.decode_video(videos(*[content] * 6), 1, **settings)
    errors = clips.to_numpy()["video"][:, 0].astype(int) - images.to_numpy()["video"]
    assert np.abs(errors).max() <= 2


def test_wide_pixels_are_made_square():
    def prepare(track):
        track.codec_context.sample_aspect_ratio = Fraction(2)

    assert_same(
        clip(video(1, prepare=prepare), 1, (32, 80)), clip(video(1), 1, (32, 80), crop=None)
    )


def test_which_frames_a_clip_has(files):
    content = files["h264, uneven"]
    assert numbers_in(clip(content, 4, stride=3)) == [10, 13, 16, 19]
    assert numbers_in(clip(content, 6, stride=8)) == [0, 8, 16, 24, 29, 29]
    whole = {"crop": "random", "scale": (1, 1), "ratio": (1.25, 1.25)}
    clips = jd.decode_video(videos(*[content] * 24), 3, (16, 20), stride=13, **whole)
    loader = jd.Loader(clips, 24, epochs=2, sharding="host")
    first, second = ([numbers_in(each) for each in batch["video"]] for batch in loader)
    assert first != second
    assert set(map(tuple, first + second)) == {(n, n + 13, n + 26) for n in range(4)}


def test_the_contract(files):
    dataset = videos(*(files[name] for name in ("h264", "vp9", "av1", "hevc, open")))
    check_dataset(jd.decode_video(dataset, 2, 8, crop="random"))
    assert jd.decode_video(videos(b"bad"), 2, 8).select("n")[0] == {"n": 0}
    assert jd.decode_video(jd.from_arrays([files["vp9"]]), 2, (4, 6))[0].shape == (2, 4, 6, 3)


def patched(content, mark, offset, new):
    at = content.rindex(mark) + offset
    return content[:at] + new + content[at + len(new) :]


def test_bad_files_name_their_record(files, tmp_path):
    mp4, mkv = files["h264"], files["h264, mkv"]
    hours = (36_000_000).to_bytes(4)
    bad = {
        "empty": [b""],
        "no MP4": [b"\0" * 99, video(2, format="avi")],
        "cut short": [
            each[:-40] for each in (mp4, mkv, files["vp9"], files["h264, fragments"][:-900])
        ],
        "no picture": [ffmpeg_sound(0.1, 8000, kind, "aac") for kind in ("mp4", "matroska")],
        "codec is mpeg4": [video(2, "mpeg4")],
        "10.0 hours": [
            patched(mp4, b"mvhd", 20, hours),
            patched(mkv, b"\x44\x89\x88", 3, struct.pack(">d", 36e6)),
        ],
        "more frames than bytes": [patched(mp4, b"stsz", 8, b"\0\0\0\1" + hours)],
        "16,000 by 16,000": [patched(files["av1"], b"av01", 28, (16_000).to_bytes(2) * 2)],
        "damaged|cannot be decoded": [
            patched(files[name], b"mdat", 1200, bytes(400)) for name in ("h264", "av1")
        ],
    }
    cases = [(problem, each) for problem, contents in bad.items() for each in contents]
    jd.write_tfrecord(videos(*(each for _, each in cases), mp4), tmp_path / "bad", 1)
    records = jd.tfrecord(tmp_path / "bad-*1", {"video": jd.features.Bytes()})
    for row, (problem, _) in enumerate(cases):
        with pytest.raises(jd.DataError, match=rf"of-00001, record {row},.*'video': .*({problem})"):
            jd.decode_video(records, 30, 8)[row]
    mended = jd.decode_video(records[-3:], 30, 8, on_error="substitute").to_numpy()
    assert_same(mended["video"], np.stack([clip(mp4, 30, 8)] * 3))


def test_a_huge_frame_behind_a_modest_header_is_refused(files, monkeypatch):
    monkeypatch.setattr(frames_module, "MOST_PIXELS", 1000)
    for name in ("h264", "hevc, open", "vp9", "av1"):
        with pytest.raises(jd.DataError, match=r"cannot be decoded|damaged"):
            clip(files[name])


def referring_to(content, path):
    """An MP4 whose frames lie in another file, by a Mac's alias record."""
    name = str(path).encode()
    alias = bytes(130) + struct.pack(">hh", 1, 1) + bytes(16)
    alias += struct.pack(">hh", 2, len(name)) + name + bytes(len(name) % 2) + b"\xff\xff\0\0"
    at = content.rindex(b"url ") - 4
    content = (
        content[:at]
        + struct.pack(">I4sI", 12 + len(alias), b"alis", 0)
        + alias
        + content[at + 12 :]
    )
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = int.from_bytes(content[content.rindex(box) - 4 :][:4])
        content = patched(content, box, -4, (size + len(alias)).to_bytes(4))
    return content


def test_no_other_file_or_url_is_opened(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "other.mp4").write_bytes(files["h264"])
    with WebServer(tmp_path) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        lists = [
            form.format(target).encode()
            for form in (playlist, "ffconcat version 1.0\nfile '{}'\n", "{}")
            for target in (path.name, f"{server.url}/{path.name}")
        ]
        disguised = [b"\0\0\0\x08free" + each for each in lists]
        for content in (*lists, *disguised, referring_to(files["h264"], path)):
            with pytest.raises(jd.DataError):
                clip(content)
            with pytest.raises(jd.DataError):
                jd.decode_audio(videos(content), 8000, column="video")[0]
        assert not server.requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 0}, "frames must be"),
        ({"stride": 0.5}, "stride must be"),
        ({"size": (1, 2, 3)}, "size must be"),
        ({"crop": "start"}, "crop must be"),
        ({"scale": (0.5, 1)}, 'need crop="random"'),
        ({"crop": "random", "fraction": 0.5}, "fraction needs"),
        ({"column": "mp4"}, r"\['video'\]"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        jd.decode_video(videos(b"a"), **{"frames": 2, "size": 8} | settings)


def test_fuzz_video(files, tmp_path, monkeypatch):
    contents = list(files.values())

    def attempt(rng):
        content = rng.choice(contents)
        focus = range(content.index(b"moov"), len(content)) if b"moov" in content else range(700)
        path = rewrite(tmp_path / "video", mutated(content, rng, rng.choice([focus, None])))
        monkeypatch.setattr(timeline, "_LEAST_SOUGHT", rng.choice([1, 512]))
        dataset = jd.decode_video(jd.files(path), 3, 8, stride=rng.choice([1, 9]))
        assert_same(dataset[0], dataset[0])

    fuzz(attempt, 10_000, some_are_read=True)
