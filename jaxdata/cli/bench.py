"""`jaxdata bench`."""

import time
from argparse import Namespace
from contextlib import closing
from typing import Any

import jax

from jaxdata.cli.media import SOUND, VIDEO, Medium, media_columns
from jaxdata.cli.report import Report, in_bytes, in_flags
from jaxdata.cli.targets import Target, split_names
from jaxdata.formats.audio import decode_audio
from jaxdata.formats.images import decode_images
from jaxdata.formats.video import decode_video
from jaxdata.loader.loader import Loader
from jaxdata.loader.stats import Stats
from jaxdata.rendering import counted, text_table
from jaxdata.views.dataset import Dataset

_RATE = 16_000
# 256 clips would take 300 MB.
_BATCH_SIZE, _CLIPS_A_BATCH = 256, 32
_NO_STEP_ADVICE = "Batches are ready as fast as a Python loop can take them."


def bench(target: Target, arguments: Namespace) -> Report:
    started = time.perf_counter()
    dataset, work = _dataset(target, arguments)
    can_decode = not arguments.raw and dataset and isinstance(dataset.spec, dict)
    media = media_columns(dataset, in_lists=False) if can_decode else {}
    for column, medium in media.items():
        dataset, result = _decoded(dataset, column, medium, arguments)
        work.append(f"decode {column} to {result}")
    batch_size = arguments.batch_size or (
        _CLIPS_A_BATCH if VIDEO in media.values() else _BATCH_SIZE
    )
    loader = Loader(
        dataset,
        batch_size,
        shuffle=not arguments.no_shuffle,
        epochs=None,
        threads=arguments.threads,
    )
    with closing(loader):
        loader.batch_at(0)  # so that compiling is not blamed on a stage
        startup = time.perf_counter() - started
        _run(loader, arguments.seconds, arguments.step_ms / 1000)
        stats = loader.stats
    facts = {"format": target.format.name, "work": work, "batch_size": batch_size}
    facts |= _figures(stats, len(dataset), startup)
    if stats.bottleneck == "step" and not arguments.step_ms:
        facts["advice"] = _NO_STEP_ADVICE
    return Report(facts, _lines(facts))


def _run(loader: Loader, seconds: float, step_seconds: float) -> None:
    batches = iter(loader)
    next(batches)
    end = time.perf_counter() + seconds
    while True:
        if step_seconds:
            time.sleep(step_seconds)
        jax.block_until_ready(next(batches))
        if time.perf_counter() >= end:
            return


def _dataset(target: Target, arguments: Namespace) -> tuple[Dataset, list[str]]:
    """The columns that a training job would read, and what is done to each record."""
    splits = target.open()
    names = split_names(splits, arguments.split)
    name = "train" if "train" in names else names[0]
    dataset, work = splits[name], ["read"]
    if not arguments.raw and (features := target.example_features(dataset)):
        dataset, work = target.open(features=features)[name], [*work, "parse"]
    if arguments.columns:
        dataset = dataset.select(*arguments.columns.split(","))
    return dataset, work


def _decoded(
    dataset: Dataset, column: str, medium: Medium, arguments: Namespace
) -> tuple[Dataset, str]:
    """The dataset with a random part of each file in a column, and that part in words."""
    side, seconds, frames = arguments.image_size, arguments.sound_seconds, arguments.frames
    if medium is SOUND:
        sounds = decode_audio(dataset, _RATE, seconds=seconds, crop="random", column=column)
        return sounds, f"{seconds:g} s at {_RATE:,} Hz"
    if medium is VIDEO:
        clips = decode_video(dataset, frames, side, crop="random", column=column)
        return clips, f"{counted(frames, 'frame')} of {side} pixels square"
    images = decode_images(dataset, side, crop="random", column=column, mode="RGB")
    return images, f"{side} pixels square"


def _figures(stats: Stats, size: int, startup: float) -> dict[str, Any]:
    # The clock starts once the first batch is there.
    timed_share = 1 - 1 / stats.batches
    busy = sum(stats.stage_seconds.values()) or 1
    return {
        "devices": jax.device_count(),
        "platform": jax.default_backend(),
        "startup_seconds": startup + stats.startup_seconds,
        "seconds": stats.seconds,
        "batches": stats.batches,
        "epochs": stats.examples / size,
        "examples_per_second": stats.examples * timed_share / stats.seconds,
        "bytes_per_second": stats.bytes_used * timed_share / stats.seconds or None,
        "read_ratio": stats.read_ratio,
        "wait_share": stats.wait_share,
        "stage_shares": {stage: spent / busy for stage, spent in stats.stage_seconds.items()},
        "bottleneck": stats.bottleneck,
        "advice": in_flags(stats.advice),
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    speed = f"{facts['examples_per_second']:,.0f} examples/s"
    if facts["bytes_per_second"]:
        speed += f", {in_bytes(facts['bytes_per_second'])}/s"
    devices = counted(facts["devices"], f"{facts['platform']} device")
    rows = {
        "format:": facts["format"],
        "work:": f"{', '.join(facts['work'])}; batches of {facts['batch_size']:,} for {devices}",
        "first batch:": f"{facts['startup_seconds']:.2f} s",
        "speed:": f"{speed}, over {facts['seconds']:.1f} s and {facts['epochs']:,.2f} epochs",
        "waited:": f"{facts['wait_share']:.0%} of the time",
        "stages:": ", ".join(f"{s} {share:.0%}" for s, share in facts["stage_shares"].items()),
        "limit:": facts["advice"],
    }
    if facts["epochs"] > 1:
        rows["note:"] = "The data came round again, so caches served it. More data may be slower."
    return text_table(rows.items())
