"""Looks rows up in the indexes of many files."""

from typing import Any

import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import bytes_at, word_at
from jaxdata.runtime.jit import kernel, uncounted


@uncounted
@kernel
def ranges_of(
    indices: Array, file_starts: Array, known: Array, tables: Array, ranges: Array
) -> Any:
    """Fills `ranges` with each row's file, offset and length, and counts the rows that have none.

    A file has `known` rows, whose offsets lie at its address in `tables`. The rest get length 0.
    """
    files, missing = len(known), 0
    density = files / file_starts[files]
    for row in range(len(indices)):
        index = indices[row]
        low, high = 0, files - 1
        # Files are mostly of one length, so the first guess is mostly right.
        file = min(max(int(index * density), 0), high)
        while low < high and not file_starts[file] <= index < file_starts[file + 1]:
            if file_starts[file] > index:
                high = file - 1
            else:
                low = file + 1
            file = max((low + high) >> 1, 0)
        record = index - file_starts[file]
        start = end = 0
        if 0 <= record < known[file]:
            pair = bytes_at(tables[file] + 8 * record, 16)
            start, end = int(np.int64(word_at(pair, 0))), int(np.int64(word_at(pair, 8)))
        else:
            missing += 1
        ranges[0, row], ranges[1, row], ranges[2, row] = file, start, end - start
    return missing
