"""The records of TFRecord files, by index."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.formats.indexed import IndexedFiles, rows_in
from jaxdata.formats.sharded import count_of_each
from jaxdata.formats.tfrecord.framing import HEAD_BYTES, INDEXER, compression_in, problem_of
from jaxdata.storage.file import File
from jaxdata.storage.index import Index
from jaxdata.storage.range_reader import Records


class TFRecordFiles(IndexedFiles):
    """With `counts`, a file is indexed when it is first read. Without, all are indexed at once."""

    format_name = "tfrecord"
    indexer = INDEXER

    def __init__(
        self, files: list[File], counts: int | Iterable[int] | None, check_crc: bool, lenient: bool
    ) -> None:
        self.check_crc = check_crc
        indexes = {}
        if counts is None:
            indexes = dict(enumerate(INDEXER.indexes(files)))
            counts = [rows_in(files[number], index, lenient) for number, index in indexes.items()]
            compressions = [index["compression"] for index in indexes.values()]
        else:
            counts = count_of_each(files, counts).tolist()
            heads = [file.read_later(0, HEAD_BYTES) for file in files]
            compressions = list(map(compression_in, files, (head() for head in heads)))
        sizes = _inflated_sizes(files, counts, compressions, indexes)
        super().__init__(files, counts, compressions, sizes, indexes)

    def records(self, request: Request) -> Records:
        from jaxdata.formats.tfrecord import kernels

        frames = super().records(request)
        payloads = np.empty((2, len(request)), np.int64)
        row, status = kernels.unframe(*frames, self.check_crc, payloads)
        if status == kernels.OTHER_LENGTH:
            self._raise_misplaced(request.indices[row])
        if row >= 0:
            raise BadRow(row, problem_of(status))
        return Records(frames.data, payloads[0], payloads[1])

    def key(self) -> tuple[Any, ...]:
        return "tfrecord-1", self.check_crc, self.counts


def _inflated_sizes(
    files: list[File], counts: list[int], kinds: Sequence[str | None], indexes: dict[int, Index]
) -> list[int]:
    """Estimates from the largest compressed file, whose index is added to `indexes`.

    Known sizes are not used: the order follows their sum, and must be the same with `counts`.
    """
    sizes = [file.size for file in files]
    compressed = [number for number, kind in enumerate(kinds) if kind and counts[number]]
    if not compressed:
        return sizes
    model = max(compressed, key=sizes.__getitem__)
    if model not in indexes:
        indexes[model] = INDEXER.index(files[model])
    inflated, stored = int(indexes[model]["offsets"][-1]), sizes[model]
    for number in compressed:
        by_count = inflated * counts[number] // counts[model]
        sizes[number] = max(by_count, inflated * sizes[number] // stored)
    return sizes
