"""One cache as a folder, which appears whole or not at all."""

import json
import logging
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.views.cache.columns import Layout, damaged

VERSION = 1

_log = logging.getLogger("jaxdata")


class Kept(NamedTuple):
    """All of a cache but its values."""

    rows: int
    layouts: Sequence[Layout]
    shapes: Sequence[Indices]
    substituted: Indices


def ensure(folder: Path, columns: int, build: Callable[[Sequence[BinaryIO]], Kept]) -> None:
    """Makes `folder` unless it exists. `build` writes each column's values to a stream."""
    import filelock

    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return
        if others := len(list(folder.parent.glob("*/index"))):
            _log.warning(
                "Building the cache %s. Its folder holds %d for other data or functions; "
                "delete those that you no longer need.",
                *(folder, others),
            )
        for abandoned in folder.parent.glob(f"{folder.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # Not mkdtemp, whose folder other users could not read.
        partial = folder.with_suffix(f".partial-{secrets.token_hex(4)}")
        partial.mkdir()
        try:
            _fill(partial, columns, build)
            partial.rename(folder)
        except OSError:
            # Where locks do not reach across machines, another one may have finished first.
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _fill(folder: Path, columns: int, build: Callable[[Sequence[BinaryIO]], Kept]) -> None:
    with ExitStack() as stack:
        streams = [stack.enter_context((folder / f"{n}.values").open("xb")) for n in range(columns)]
        kept = build(streams)
        header = {
            "version": VERSION,
            "rows": kept.rows,
            "columns": [asdict(layout) for layout in kept.layouts],
            "bytes": [stream.tell() for stream in streams],
        }
        numbers = [array.astype("<i8").tobytes() for array in (*kept.shapes, kept.substituted)]
        body = b"".join([json.dumps(header).encode(), b"\n", *numbers])
        # Last, since its name marks a finished cache.
        index = stack.enter_context((folder / "index").open("xb"))
        index.write(_checksum(body) + body)
        for stream in (*streams, index):
            stream.flush()
            os.fsync(stream.fileno())


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def load(folder: Path) -> tuple[Kept, list[Array]]:
    """A cache's description, and the bytes of each column, mapped from the disk."""
    index = folder / "index"
    try:
        kept, sizes = _parse(index.read_bytes())
    except (FileNotFoundError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise damaged(index) from error
    paths = [folder / f"{number}.values" for number in range(len(sizes) + 1)]
    if paths.pop().exists():
        raise damaged(index)
    contents: list[Array] = []
    for path, size in zip(paths, sizes, strict=True):
        if not path.is_file() or path.stat().st_size != size:
            raise damaged(path)
        contents.append(np.memmap(path, mode="r") if size else np.zeros(0, np.uint8))
    return kept, contents


def _parse(content: bytes) -> tuple[Kept, list[int]]:
    """An index, and the bytes that its columns take. Kernels trust it, so it must add up."""
    if content[:4] != _checksum(body := content[4:]):
        raise ValueError("The checksum does not match.")
    line, _, rest = body.partition(b"\n")
    header, numbers = json.loads(line), np.frombuffer(rest, "<i8")
    rows, layouts = header["rows"], [Layout(**column) for column in header["columns"]]
    if type(rows) is not int or rows < 1 or numbers.min(initial=0) < 0:
        raise ValueError("A count is out of range.")
    shapes, sizes = [], []
    for layout in layouts:
        ragged_rows = rows if layout.shape is None else 0
        taken, numbers = np.split(numbers, [ragged_rows * layout.rank])
        shapes.append(taken.reshape(ragged_rows, layout.rank))
        sizes.append(layout.nbytes(rows, shapes[-1]))
    if sizes != header["bytes"] or numbers.max(initial=0) >= rows:
        raise ValueError("The shapes do not add up to the sizes.")
    return Kept(rows, layouts, shapes, numbers), sizes
