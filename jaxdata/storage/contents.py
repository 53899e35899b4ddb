"""Many byte ranges of many files at once, wherever they lie and however they are compressed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxdata.dataset.batches import Indices
from jaxdata.dataset.blocks import starts_of
from jaxdata.dataset.request import Report
from jaxdata.storage.file import File
from jaxdata.storage.inflate import open_content


class Spans(NamedTuple):
    """Range i is `data[starts[i]:ends[i]]`. The caller owns the buffer."""

    data: NDArray[np.uint8]
    starts: Indices
    ends: Indices


class Contents:
    """The bytes of some files. Offsets and `sizes` count a compressed file's inflated bytes."""

    def __init__(
        self,
        files: Sequence[File],
        compressions: Sequence[str | None] | None = None,
        sizes: Sequence[int] | None = None,
    ) -> None:
        self.files = list(files)
        self.compressions = list(compressions or [None] * len(files))

    def lookahead(self, rows: int) -> int:
        """The `Source.lookahead` for a source that makes `rows` rows of these files."""
        return 0

    def expect(self, numbers: Indices, offsets: Indices, lengths: Indices) -> None:
        """Starts to fetch these ranges of the files with these `numbers`, and does not wait."""

    def read(self, numbers: Indices, offsets: Indices, lengths: Indices, report: Report) -> Spans:
        """These ranges, one after another in a new buffer. Fills the report's byte counts."""
        bounds = starts_of(lengths)
        data = np.empty(bounds[-1], np.uint8)
        for number in np.unique(numbers):
            with open_content(self.files[number], self.compressions[number]) as stream:
                content = np.frombuffer(stream.read(), np.uint8)
            for row in np.flatnonzero(numbers == number):
                data[bounds[row] : bounds[row + 1]] = content[offsets[row] :][: lengths[row]]
        return Spans(data, bounds[:-1], bounds[1:])
