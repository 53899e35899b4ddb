"""The records of TFRecord files, by index."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata.core.blame import BadRow
from jaxdata.core.blocks import Blocks
from jaxdata.core.request import Request
from jaxdata.formats.indexed import IndexedFiles
from jaxdata.formats.tfrecord.framing import INDEXER, WALKER, problem_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import File
from jaxdata.storage.range_reader import Records


@functools.cache
def _kernels() -> Any:
    """An import statement would add a sixth to the read of one record."""
    from jaxdata.formats.tfrecord import kernels

    return kernels


class TFRecordFiles(IndexedFiles):
    format_name = "tfrecord"
    indexer, walker = INDEXER, WALKER

    def __init__(
        self,
        files: list[File],
        counts: int | Iterable[int] | None,
        check_crc: bool,
        lenient: bool,
        compression: str = "",
    ) -> None:
        self.check_crc = check_crc
        super().__init__(files, counts, lenient, compression)

    def records(self, request: Request) -> Records:
        frames, kernels = super().records(request), _kernels()
        payloads = np.empty((2, len(request)), np.int64)
        row, status = kernels.unframe(*frames, self.check_crc, payloads)
        if status == kernels.OTHER_LENGTH:
            self._raise_misplaced(request.indices[row])
        if row >= 0:
            raise BadRow(row, problem_of(status))
        return Records(frames.data, payloads[0], payloads[1])

    def example(self, index: int) -> Any:
        frame, kernels = self._rows.read_alone(index), _kernels()
        if frame and kernels.is_sound(frame, self.check_crc):
            return frame[kernels.HEADER_BYTES : -4]
        return super().example(index)

    def key(self) -> tuple[Any, ...]:
        return "tfrecord-1", self.check_crc, self.counts

    def key_for_one_file(self) -> tuple[Any, ...]:
        return self.key()[:2]

    @cached_property
    def blocks(self) -> Blocks:
        """Inflated sizes are estimates from the largest compressed file.

        Known sizes are not used: an order follows their sum, and must be the same with `counts`.
        """
        kinds = self._compressions_of(self.files, range(len(self.files)))
        counts, sizes = self.counts.tolist(), [file.size for file in self.files]
        if compressed := [number for number, kind in enumerate(kinds) if kind and counts[number]]:
            model = max(compressed, key=sizes.__getitem__)
            [summary] = self._summaries_of([model])
            inflated, stored = summary["size"], sizes[model]
            for number in compressed:
                by_count = inflated * counts[number] // counts[model]
                sizes[number] = max(by_count, inflated * sizes[number] // stored)
        return self._blocks_for(kinds, sizes)
