"""Finds the documents within rows of tokens."""

from jaxdata.indices import Array
from jaxdata.runtime.jit import kernel


@kernel
def mark_documents(inputs: Array, eod: int, segment_ids: Array, positions: Array) -> None:
    """Numbers each row's documents from 1, and the places in each from 0. `eod` ends one."""
    for row in range(inputs.shape[0]):
        segment, position = 1, 0
        for place in range(inputs.shape[1]):
            segment_ids[row, place], positions[row, place] = segment, position
            position += 1
            if inputs[row, place] == eod:
                segment, position = segment + 1, 0
