"""The share of a reading thread's work that only one thread can do at a time, sampled by py-spy.

That is the time under the GIL, or inside a `with` block on a global lock. A share of 5% caps a
loader at about 20 cores, and can be measured on a machine that has far fewer. It must be idle:
samples pile up wherever a thread loses its core.
"""

import ast
import ctypes
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest import mock

import bench_examples
import bench_images
import bench_tables
import bench_text
import record_shards
from bench_arrays import images_and_labels
from harness import Figure, case

import jaxdata as jd
from jaxdata import features as F
from jaxdata.loader.autotuner import Autotuner

# Each of the two passes takes this many samples, so their counts can be divided.
RATE, SECONDS = 400, 6
PR_SET_PTRACER = 0x59616D61
FRAME = re.compile(r"(?P<function>.*) \((?P<file>.*):(?P<line>\d+)\)")


def samples(batches, *options):
    """How often py-spy saw each stack of a background thread, while this one took batches."""
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, os.getpid(), 0, 0, 0)  # Lets a child look at us.
    with tempfile.NamedTemporaryFile("r") as output:
        command = [Path(sys.executable).with_name("py-spy"), "record", f"--pid={os.getpid()}"]
        command += [f"--rate={RATE}", f"--duration={SECONDS}", f"--output={output.name}"]
        command += ["--format=raw", "--full-filenames", *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                for _ in range(4):
                    next(batches)
        if spy.returncode:
            raise subprocess.CalledProcessError(spy.returncode, command)
        lines = [line.rpartition(" ") for line in output]
    stacks = {tuple(FRAME.findall(text.replace(";", "\n"))): int(n) for text, _, n in lines}
    # A thread that has been woken counts as running while it still waits for a core.
    at_work = [s for s in stacks if s and in_threading(s[0]) and not in_threading(s[-1])]
    return Counter({stack: stacks[stack] for stack in at_work})


def in_threading(frame):
    return frame[1].endswith("/threading.py")


@functools.cache
def locked_lines(file):
    """The lines of one of jaxdata's files that run under a lock which all threads need."""
    if not Path(file).is_relative_to(package := Path(jd.__file__).parent):
        return set()
    # In the other packages, an object's lock guards one file or one row group.
    is_central = Path(file).relative_to(package).parts[0] in ("runtime", "order", "views", "loader")
    locks = {"budget.lock", "_lock", *(("lock", "self._lock") if is_central else ())}
    return {
        line
        for node in ast.walk(ast.parse(Path(file).read_text()))
        if isinstance(node, ast.With)
        and any(ast.unparse(item.context_expr) in locks for item in node.items)
        for line in range(node.body[0].lineno, node.end_lineno + 1)
    }


def is_locked(stack):
    return any(int(line) in locked_lines(file) for _, file, line in stack)


def serial_share(name, dataset, batch_size, most=None):
    """Prints where one reading thread holds up all others, and gives the share of its time."""
    # Placing is left out: on CPU devices it is all Python's, and on others mostly a copy.
    settings = {"shuffle": True, "epochs": None, "threads": 1, "sharding": "host"}
    # Chunks are sized as for 16 threads, whose limit this is, and py-spy's pauses shrink them less.
    slack = mock.patch.object(Autotuner, "slack", Autotuner(16, None).slack)
    with slack, closing(jd.Loader(dataset, batch_size, **settings)) as loader:
        batches = iter(loader)
        # Past compiling, and the first epoch of data that is then kept in memory.
        while loader.stats.seconds < (2 if loader.epoch else SECONDS):
            next(batches)
        working, with_gil = samples(batches), samples(batches, "--gil")
    serial = {stack: count for stack, count in with_gil.items() if not is_locked(stack)}
    serial |= {stack: count for stack, count in working.items() if is_locked(stack)}
    places = Counter()
    for stack, count in serial.items():
        function, file, line = next((f for f in stack[::-1] if "/jaxdata/" in f[1]), stack[-1])
        place = f"{file.rpartition('/jaxdata/')[2]}:{line} {function}"
        places[f"{place}, locked" if is_locked(stack) else place] += count
    for place, count in places.most_common(12):
        print(f"    {count / working.total():6.1%}  {place}")
    share = 100 * places.total() / working.total()
    return Figure(f"{name}, batch {batch_size:,}", share, "% of the time", most=most)


def records(folder):
    return jd.tfrecord(record_shards.pattern(folder), record_shards.FEATURES)


@case("gil/records")
def small_records():
    plain = record_shards.plain()
    yield serial_share("0.8 kB records, kept", records(plain), 2048, 5)
    streamed = records(record_shards.repeated(plain, 10))
    yield serial_share("0.8 kB records, streamed", streamed, 2048, 5)


@case("gil/tokens")
def tokens():
    windows = jd.tokens(bench_text.corpora()[0], bench_text.LENGTH)
    yield serial_share("token windows", windows, 64, 5)


@case("gil/parquet")
def parquet():
    pixels = bench_tables.parquet_files(bench_tables.pixel_rows, 60_000)
    yield serial_share("Parquet pixels", jd.parquet(pixels), 2048, 5)
    scalars = bench_tables.parquet_files(bench_tables.scalar_rows, 400_000)
    yield serial_share("Parquet scalars", jd.parquet(scalars), 16_384, 5)
    yield serial_share("Parquet pixels, streamed", jd.parquet(pixels * 70), 2048, 5)


@case("gil/jpeg")
def jpeg():
    encoded = bench_images.records(bench_images.shards(bench_images.imagenet_sized, 1024))
    yield serial_share("JPEGs, random crop", jd.decode_images(encoded, 224, crop="random"), 64, 2)


@case("gil/other-records")
def other_records():
    gzipped = records(record_shards.repeated(record_shards.gzipped(), 10))
    yield serial_share("gzipped records, streamed", gzipped, 2048)
    files = bench_examples.array_record_files(bench_examples.images)
    features = {"image": F.Raw((28, 28, 1), "uint8"), "label": F.Fixed((), "int32")}
    yield serial_share("ArrayRecord", jd.array_record(files, features=features), 2048)
    tars = bench_tables.tar_files("arrays", "npy", bench_tables.small_arrays)
    yield serial_share("WebDataset arrays", jd.webdataset(tars), 2048)


@case("gil/other-formats")
def other_formats():
    yield serial_share("arrays in memory", jd.from_arrays(images_and_labels()), 2048)
    packed = jd.pack(jd.tokens(bench_text.corpora()[0]), bench_text.LENGTH)
    yield serial_share("packed documents", packed, 64)
    text = bench_tables.parquet_files(bench_tables.text_rows, 1_440_000)
    yield serial_share("Parquet text, streamed", jd.parquet(text), 1024)
