"""Small sound and video files, which libsndfile and FFmpeg write."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile

import jaxdata as jd

ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}),
    "hevc": ("libx265", {"x265-params": "keyint=12:bframes=3:b-adapt=0:log-level=none:pools=none"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "5", "crf": "20", "b": "0"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12", "svtav1-params": "lp=1"}),
}


def column_of(*files, name):
    return jd.from_arrays({name: list(files), "n": np.arange(len(files))})


def tones(seconds, rate, channels=1):
    """A chirp, so that no two stretches are alike, and another tone in each channel."""
    times = np.arange(round(seconds * rate))[:, None] / rate
    chirp = np.sin(2 * np.pi * (200 + 900 * times / seconds) * times)
    return 0.3 * chirp + 0.2 * np.sin(2 * np.pi * 310 * times * (1 + np.arange(channels)))


def sound(seconds=0.3, rate=16_000, format="FLAC", subtype=None, channels=1):
    soundfile.write(
        stream := io.BytesIO(), tones(seconds, rate, channels), rate, subtype, None, format
    )
    return stream.getvalue()


class Pipe:
    """A writer cannot come back to it to fill in sizes."""

    def __init__(self, stream):
        self.write = stream.write


def ffmpeg_sound(seconds, rate, format, codec, *, piped=False, options=None, codec_options=None):
    stream = io.BytesIO()
    with av.open(Pipe(stream) if piped else stream, "w", format, options=options) as container:
        track = container.add_stream(codec, rate, codec_options, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(seconds, rate).T.astype("f4"), "flt", "mono")
        frame.sample_rate = rate
        container.mux([*track.encode(frame), *track.encode()])
    return stream.getvalue()


def picture(number, height, width):
    """Smooth colours that have no symmetry, and bars that spell the number in binary."""
    y, x = np.mgrid[:height, :width] / [[[height]], [[width]]]
    pixels = np.stack([40 + 180 * x, 40 + 180 * y * y, 128 + 80 * np.sin(5 * x + number / 3)], -1)
    bits = number >> (x[0] * 10).astype(int) & 1
    pixels[: height // 4] = (30 + 190 * bits)[:, None]
    return pixels.astype(np.uint8)


def numbers_in(clip):
    """What the bars say in each frame of an uncropped clip."""
    bars = clip[:, clip.shape[1] // 8, ((np.arange(10) + 0.5) * clip.shape[2] / 10).astype(int), 1]
    return ((bars > 128) @ (1 << np.arange(10))).tolist()


def video(
    count=30, codec="h264", format="mp4", *, shape=(64, 80), params="", times=None,
    pixels="yuv420p", options=None, prepare=lambda track: None,
):  # fmt: skip
    """`params` go to x264 or x265, `times` are in 1/30 s, and `prepare` may change the stream."""
    name, settings = ENCODERS.get(codec, (codec, {}))
    settings = {key: f"{each}:{params}" if params else each for key, each in settings.items()}
    with av.open(stream := io.BytesIO(), "w", format, options=options) as container:
        track = container.add_stream(name, 30, settings)
        encoder = track.codec_context
        encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = *shape, pixels, 1
        prepare(track)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number, *shape))
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 30)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return stream.getvalue()


def remuxed(content, format="mp4", change=lambda packets: packets):
    with av.open(io.BytesIO(content)) as old, av.open(stream := io.BytesIO(), "w", format) as new:
        track = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = track
            new.mux(packet)
    return stream.getvalue()


def ffmpeg_frames(content):
    """Every frame, as FFmpeg decodes and converts it from start to end."""
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
