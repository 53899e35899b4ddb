"""Cuts a source into spans of rows that follow its files, for work that is shared out."""

import math
from itertools import pairwise

from jaxdata.core.source import Source

# Caches' parts depend on these. Files with fewer rows on average, as pictures have, count as one.
_LEAST_ROWS_A_FILE = 4
_USUAL_SPANS_A_FILE = 8


def spans_of(source: Source) -> list[list[range]]:
    """For each file, its spans. They depend on that file's count of rows alone."""
    pieces = source.pieces
    borders = pieces.blocks.file_starts.tolist()
    is_in_files = pieces.blocks.nbytes and pieces.rows is None
    if not is_in_files or source.size < _LEAST_ROWS_A_FILE * (len(borders) - 1):
        return [_cut(0, source.size, math.sqrt(source.size) / 4)] if source.size else []
    return [
        _cut(start, stop, max(min(root / 16, _USUAL_SPANS_A_FILE), root / 128))
        for start, stop in pairwise(borders)
        if (root := math.sqrt(stop - start))
    ]


def _cut(start: int, stop: int, wanted: float) -> list[range]:
    count = math.ceil(wanted)
    borders = (start + (stop - start) * number // count for number in range(count + 1))
    return [range(*pair) for pair in pairwise(borders)]
