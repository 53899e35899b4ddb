"""Random parts of sounds and videos."""

from media_files import column_of, sound, video

import jaxdata as jd


def sounds(folder):
    files = [sound(0.01 * (1 + number % 6), 8000) for number in range(64)]
    parts = jd.decode_audio(column_of(*files, name="audio"), 4000, seconds=0.03, crop="random")
    return jd.Loader(parts, 16, shuffle=True, seed=1)


def clips(folder):
    # The first job, of one process, writes it. An encoder need not give the same bytes twice.
    if not (path := folder / "clip.mp4").exists():
        path.write_bytes(video(12, shape=(16, 32)))
    files = column_of(*[path.read_bytes()] * 48, name="video")
    return jd.Loader(jd.decode_video(files, 2, 4, crop="random"), 16, shuffle=True, seed=1)


LOADERS = {"sounds": sounds, "clips": clips}
