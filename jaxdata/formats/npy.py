"""The content of a .npy file that is already in memory."""

import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxdata.indices import Array


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def header_size(data: bytes) -> int:
    """Where the values start."""
    width = 2 if data[6:7] == b"\x01" else 4
    return 8 + width + int.from_bytes(data[8 : 8 + width], "little")


@lru_cache(maxsize=4096)  # parsing a header costs far more than copying a small array
def parse_header(header: bytes) -> Header:
    stream = io.BytesIO(header)
    formats = np.lib.format
    major, minor = formats.read_magic(stream)
    if major not in (1, 2, 3) or minor:
        raise ValueError(f"its .npy version, {major}.{minor}, is unknown")
    read = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    try:
        parsed = Header(*read(stream))
    except Exception as error:  # numpy parses it as Python, which can raise nearly anything
        raise ValueError(f"its .npy header cannot be parsed: {error}") from error
    if not parsed.dtype.itemsize or any(type(n) is not int or n < 0 for n in parsed.shape):
        raise ValueError(f"its .npy header gives no real array: {parsed.dtype}{list(parsed.shape)}")
    if parsed.dtype.hasobject:
        raise ValueError("it holds pickled objects, which jaxdata never loads")
    return parsed


def parse_npy(data: bytes) -> Array:
    """A fresh array, or a ValueError. Unlike `np.load`, it checks the size before it allocates."""
    start = header_size(data)
    shape, fortran_order, dtype = parse_header(data[:start])
    if math.prod(shape) * dtype.itemsize != len(data) - start:
        raise ValueError(f"{len(data) - start:,} bytes are not an array of {dtype}{list(shape)}")
    values = np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C")
    return values.astype(dtype.newbyteorder("="), order="C")
