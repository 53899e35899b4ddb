"""Writes a dataset as TFRecord files."""

import os
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np

from jaxdata.core.batches import column_name
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.errors import whole_number
from jaxdata.formats.example.codes import ABSENT, LIST_NAMES
from jaxdata.formats.example.encoder import are_strings, encode, pieces_of
from jaxdata.formats.tfrecord import frame
from jaxdata.indices import Array
from jaxdata.progress import progress_bar
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.atomic import atomic_write, staging
from jaxdata.storage.index import SIDECAR_SUFFIX
from jaxdata.storage.range_reader import Records
from jaxdata.storage.urls import is_url, shown
from jaxdata.views.dataset import Dataset

_RUN_BYTES = 1 << 20
_MOST_THREADS = 16
_UNFINISHED = b"Killed mid-write. Write these shards again.\n"


def write_tfrecord(
    dataset: Dataset,
    path: str | os.PathLike[str],
    shards: int | None = None,
    *,
    raw: Collection[str] = (),
) -> list[str]:
    """Writes a dataset's rows in order, and returns the paths. No file appears until all are whole.

    Rows of bytes are written as they are, and others as `tf.train.Example`s: integers and bools as
    int64 lists, floats as float32 lists, and strings and uint8 arrays as bytes.

    Args:
        dataset: The rows to write.
        path: A local file, or with `shards` the start of the files' names.
        shards: How many files to write, as "<path>-00000-of-00004" and so on.
        raw: Further columns to store as the bytes of their arrays, which `F.Raw` reads.

    Examples:
        >>> jd.write_tfrecord(jd.from_arrays({"label": np.arange(10)}), "train", shards=2)
        ['train-00000-of-00002', 'train-00001-of-00002']
        >>> len(jd.tfrecord("train@2"))
        10
    """
    source, size = source_of(dataset), len(dataset)
    if is_url(path):
        raise ValueError(f"write_tfrecord writes local files, not {shown(path)}. Upload them.")
    stem = os.path.expanduser(path)
    if os.path.isdir(stem) or not os.path.basename(stem):
        raise IsADirectoryError(f"{stem!r} is a folder. Add a name, as in {Path(stem, 'train')}.")
    count = 1 if shards is None else whole_number("shards", shards, 1)
    paths = [stem if shards is None else f"{stem}-{n:05d}-of-{count:05d}" for n in range(count)]
    cuts = [size * number // count for number in range(count + 1)]

    serializer = _Serializer(source, [raw] if isinstance(raw, str) else raw)
    threads = min(usable_cores(), _MOST_THREADS)
    with staging(Path(stem)) as folder, progress_bar("Writing", size, " records") as bar:
        staged = [folder / str(number) for number in range(count)]
        for file, (start, stop) in zip(staged, pairwise(cuts), strict=True):
            runs = ordered_map(serializer, serializer.runs(start, stop), threads)
            with atomic_write(file) as stream, closing(runs):
                for rows, framed in runs:
                    stream.write(framed.data)
                    serializer.learn(rows, len(framed))
                    bar.update(rows)
        _publish(staged, paths)
    return paths


def _publish(staged: list[Path], paths: list[str]) -> None:
    """Renames the files. Until the last is in place, the first is one that every reader refuses.

    Otherwise a kill would leave a part of the shards, or new ones among old, that reads well.
    """
    if len(paths) > 1:
        with atomic_write(paths[0], via=staged[0].parent) as stream:
            stream.write(_UNFINISHED)
    for file, path in reversed(list(zip(staged, paths, strict=True))):
        Path(path + SIDECAR_SUFFIX).unlink(missing_ok=True)
        file.replace(path)


class _Serializer:
    """Makes runs of rows into framed records."""

    def __init__(self, source: Source, raw: Collection[str]) -> None:
        self.source = source
        self.raw = set(raw)
        self.kinds: dict[str, int] = {}
        self.run_length = 1

    def runs(self, start: int, stop: int) -> Iterator[range]:
        while start < stop:
            run = range(start, min(start + self.run_length, stop))
            yield run
            start = run.stop

    def learn(self, rows: int, nbytes: int) -> None:
        """Sizes the coming runs. Called in file order, so that timing cannot move their borders."""
        self.run_length = max(min(_RUN_BYTES * rows // nbytes, 8 * rows), 1)

    def __call__(self, run: range) -> tuple[int, Array]:
        batch = self.source.get(Request.direct(np.arange(run.start, run.stop)))
        if not isinstance(batch, np.ndarray):
            data, bounds = self._examples(jax.tree.leaves_with_path(batch))
        elif batch.ndim == 1 and are_strings(batch):
            data, bounds = pieces_of(batch)
        else:
            raise TypeError(
                "The features of an Example need names. "
                'Write dataset.map_batch(lambda rows: {"name": rows}).'
            )
        return len(run), frame(Records(data, bounds[:-1], bounds[1:]))

    def _examples(self, leaves: list[tuple[tuple[object, ...], Array]]) -> tuple[Array, Array]:
        columns = {column_name(path): np.asarray(column) for path, column in leaves}
        if len(columns) < len(leaves):
            raise ValueError(f'Two columns have one name once "/" joins them: {list(columns)}.')
        for name in self.raw - columns.keys():
            raise KeyError(f"raw= names {name!r}, but the columns are {list(columns)}.")
        examples, kinds = encode(columns, self.raw)
        for name, kind in kinds.items():
            if kind != ABSENT and self.kinds.setdefault(name, kind) != kind:
                raise ValueError(
                    f"Column {name!r} makes {LIST_NAMES[self.kinds[name]]} lists in some rows and "
                    f"{LIST_NAMES[kind]} lists in others. Give it one dtype."
                )
        return examples
