"""FLAC files to 16 kHz, and videos to clips of 16 frames, from loose files to the device."""

import functools
import itertools
import os
import time

import bench_gil
import bench_images
import numpy as np
from harness import (
    Figure,
    Race,
    batches_per_second,
    case,
    data_folder,
    on_devices,
    rate_on_every_core,
)

import jaxdata as jd

RATE, FRAMES, SIZE = 16_000, 16, 224


def flacs(rate, channels, seconds, count):
    """Filtered noise that swells and fades, which FLAC packs to about 60%, as it does speech."""

    def write(folder):
        import soundfile
        from scipy.signal import lfilter

        rng = np.random.default_rng(0)
        for number in range(count):
            noise = rng.normal(size=(int(rate * rng.uniform(*seconds)), channels))
            swell = 1.1 + np.sin(np.arange(len(noise)) / rate * 20)[:, None]
            samples = lfilter([0.006], [1, -1.6, 0.7], noise * swell, axis=0)
            soundfile.write(folder / f"{number}.flac", samples, rate)

    return sorted(map(str, data_folder(f"flac-{rate}-{channels}-{seconds[1]}", write).iterdir()))


def videos(height, width, seconds, keyframe_every):
    """A camera that wanders over a photograph, with a little noise, as x264 encodes by default."""

    def write(folder):
        import av

        rng = np.random.default_rng(0)
        for number, photo in enumerate(bench_images.photographs()[: 4 if height < 720 else 2]):
            scene = np.asarray(photo.resize((width * 3 // 2, height * 3 // 2)))
            noise = rng.integers(6, size=(height + 30, width, 1), dtype=np.uint8)
            with av.open(folder / f"{number}.mp4", "w") as container:
                track = container.add_stream("libx264", 30, {"g": str(keyframe_every)})
                track.codec_context.height, track.codec_context.width = height, width
                for at in range(30 * seconds):
                    top, left = ((1 + np.sin([at / 47, at / 31])) / 4 * (height, width)).astype(int)
                    view = scene[top : top + height, left : left + width].clip(0, 250)
                    frame = av.VideoFrame.from_ndarray(view + noise[rng.integers(30) :][:height])
                    container.mux(track.encode(frame))
                container.mux(track.encode())

    return sorted(map(str, data_folder(f"video-{height}-{keyframe_every}", write).iterdir())) * 64


def sounds_of(files, seconds):
    return jd.decode_audio(jd.files(files), RATE, seconds=seconds, crop="random")


def clips_of(files, stride):
    return jd.decode_video(jd.files(files), FRAMES, SIZE, stride=stride, crop="random")


def ours(dataset, batch_size):
    return {"jaxdata": lambda: jd.Loader(dataset, batch_size, shuffle=True, epochs=None)}


def padded(samples, seconds):
    row = np.zeros(seconds * RATE, np.float32)
    row[: len(samples)] = samples[: len(row)]
    return {"audio": row, "audio_length": np.int32(min(len(samples), len(row)))}


def with_soundfile(seconds, path):
    """It seeks, as we do."""
    import soundfile
    import soxr

    with soundfile.SoundFile(path) as file:
        rate = file.samplerate
        if (spare := file.frames - seconds * rate) > 0:
            file.seek(np.random.randint(spare))
        samples = file.read(seconds * rate, "float32")
    samples = samples if samples.ndim == 1 else (samples[:, 0] + samples[:, 1]) / 2
    return padded(samples if rate == RATE else soxr.resample(samples, rate, RATE), seconds)


def sound_with_torchcodec(seconds, path):
    from torchcodec.decoders import AudioDecoder

    decoder = AudioDecoder(path, sample_rate=RATE, num_channels=1)
    start = np.random.rand() * max(decoder.metadata.duration_seconds - seconds, 0)
    samples = decoder.get_samples_played_in_range(start, start + seconds).data[0]
    return padded(samples.numpy(), seconds)


def clip_with_torchcodec(stride, path):
    """Its quicker, approximate seeking, and torchvision's quick resize of channels-last bytes."""
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms import v2

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    span = (FRAMES - 1) * stride + 1
    start = np.random.randint(len(decoder) - span + 1)
    frames = decoder.get_frames_in_range(start, start + span, stride).data
    return v2.RandomResizedCrop(SIZE)(frames).permute(0, 2, 3, 1).contiguous().numpy()


class Rows:
    def __init__(self, files, read):
        self.files, self.read = files, read

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.read(self.files[index % len(self.files)])


def with_torch(files, read, batch_size):
    import jax
    import torch

    torch.set_num_threads(1)
    read(files[0])  # so that the workers find the libraries imported
    settings = {"shuffle": True, "num_workers": os.cpu_count(), "persistent_workers": True}
    loader = torch.utils.data.DataLoader(Rows(files, read), batch_size, **settings)
    next(iter(loader))  # It must fork now. Later, another contender's thread may hold a lock.
    return lambda: on_devices(jax.tree.map(torch.Tensor.numpy, batch) for batch in loader)


def with_grain(files, read, batch_size):
    import grain

    rows = grain.MapDataset.source(files).seed(0).shuffle().repeat().map(read)
    options = grain.ReadOptions(os.cpu_count(), 2 * batch_size)
    return lambda: on_devices(rows.to_iter_dataset(options).batch(batch_size))


def with_tf_data(files, seconds, batch_size):
    """TensorFlow decodes no FLAC itself."""
    import tensorflow as tf

    def read(path):
        return tuple(with_soundfile(seconds, path.decode()).values())

    def call(path):
        return tuple(tf.numpy_function(read, [path], [tf.float32, tf.int32], stateful=False))

    paths = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    batches = paths.map(call, os.cpu_count(), deterministic=False).batch(batch_size).prefetch(2)
    return lambda: on_devices(batches.as_numpy_iterator())


def against_the_codec(name, contender, batch_size, work):
    """In turns, since a clip's cost follows its random start, and one short run is mostly luck."""

    def work_for_a_while():
        count, end = 0, time.perf_counter() + 2
        while time.perf_counter() < end:
            work()
            count += 1
        return count

    runs = [
        (rate_on_every_core(work_for_a_while), batches_per_second(contender, 2) * batch_size)
        for _ in range(3)
    ]
    limit, rate = np.mean(runs, axis=0)
    yield Figure(name, limit, "examples/s")
    yield Figure("jaxdata / that", rate / limit, "x", 0.85)


def sound_race(title, files, seconds, batch_size=32):
    import soundfile
    import soxr

    read = functools.partial(with_soundfile, seconds)
    peers = {
        "torch, soundfile": with_torch(files, read, batch_size),
        "torch, torchcodec": with_torch(
            files, functools.partial(sound_with_torchcodec, seconds), batch_size
        ),
        "grain, soundfile": with_grain(files, read, batch_size),
        "tf.data, soundfile": with_tf_data(files, seconds, batch_size),
    }
    contenders = ours(sounds_of(files, seconds), batch_size)
    yield Race(batch_size, contenders, peers, {"torch|grain|tf.data": 1}, title)
    paths = itertools.cycle(files)

    def codec_alone():
        with soundfile.SoundFile(next(paths)) as file:
            samples = file.read(seconds * file.samplerate, "float32", always_2d=True)
        if file.samplerate != RATE:
            soxr.resample(samples[:, 0], file.samplerate, RATE)

    yield from against_the_codec(
        "libsndfile and soxr alone", contenders["jaxdata"], batch_size, codec_alone
    )


def speech():
    return flacs(RATE, 1, (8, 16), 256)


def music():
    return flacs(44_100, 2, (30, 30), 32) * 8


@case("media/flac-speech")
def flac_speech():
    yield from sound_race("8 to 16 s at 16 kHz, padded to 16 s", speech(), 16)


@case("media/flac-music")
def flac_music():
    yield from sound_race("10 s out of 30, from stereo at 44.1 kHz", music(), 10, 16)


def video_race(title, files, stride, batch_size=4):
    read = functools.partial(clip_with_torchcodec, stride)
    peers = {
        "torch, torchcodec": with_torch(files, read, batch_size),
        "grain, torchcodec": with_grain(files, read, batch_size),
    }
    contenders = ours(clips_of(files, stride), batch_size)
    yield Race(batch_size, contenders, peers, {"torch|grain": 2}, title)
    decode = ffmpeg_alone(files, stride)
    yield from against_the_codec("FFmpeg alone", contenders["jaxdata"], batch_size, decode)


def ffmpeg_alone(files, stride):
    """Decodes just what a random clip needs, with no reading, colours or resizing."""
    import av

    def packets_of(path):
        with av.open(path) as container:
            stream = container.streams.video[0]
            packets = [packet for packet in container.demux(stream) if packet.size]
            return stream.codec_context.extradata, packets, sorted(p.pts for p in packets)

    opened = itertools.cycle(list(map(packets_of, set(files))))

    def decode():
        extradata, packets, times = next(opened)
        span = (FRAMES - 1) * stride + 1
        wanted = set(times[np.random.randint(len(times) - span + 1) :][:span:stride])
        places = [place for place, packet in enumerate(packets) if packet.pts in wanted]
        start = next(at for at in range(places[0], -1, -1) if packets[at].is_keyframe)
        decoder = av.CodecContext.create("h264", "r")
        decoder.extradata, decoder.thread_count = extradata, 1
        for packet in packets[start : places[-1] + 1]:
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            decoder.decode(packet)
        decoder.decode(None)

    return decode


def small_videos():
    return videos(256, 340, 10, 250)


def large_videos():
    return videos(720, 1280, 6, 60)


@case("media/video-256p")
def video_256p():
    yield from video_race("every 4th frame, a keyframe every 250", small_videos(), 4)


@case("media/video-720p")
def video_720p():
    yield from video_race("every 2nd frame, a keyframe every 60", large_videos(), 2, 2)


@case("gil/media")
def gil():
    yield bench_gil.serial_share("FLAC speech", sounds_of(speech(), 16), 32, 5)
    yield bench_gil.serial_share("256p clips", clips_of(small_videos(), 4), 4, 5)
    yield bench_gil.serial_share("720p clips", clips_of(large_videos(), 2), 2, 5)
