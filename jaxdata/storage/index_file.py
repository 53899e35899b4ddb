"""The bytes of a stored index or manifest: JSON and arrays under one checksum."""

import json
import math
import operator
import re
import struct
import zlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Arrays of numbers, and values that JSON can hold, by name. A "problem" says why a scan stopped.
Index: TypeAlias = dict[str, Any]

SIDECAR_SUFFIX = ".jdindex"
_MAGIC = b"jdindex1"
_PREFIX = struct.Struct("<8sII")  # magic, CRC-32 of the rest, length of the JSON header
_NUMBER_TYPE = re.compile(r"[<>|][biuf][1248]")
_CHECKED_FROM = 12


def encode(label: dict[str, Any], index: Index) -> bytes:
    arrays: dict[str, NDArray[Any]] = {
        name: value for name, value in index.items() if isinstance(value, np.ndarray)
    }
    header = {
        "label": label,
        "values": {name: value for name, value in index.items() if name not in arrays},
        "arrays": [[name, array.dtype.str, array.shape] for name, array in arrays.items()],
    }
    parts = [json.dumps(header).encode(), *(array.tobytes() for array in arrays.values())]
    padded = [part + b" " * (-len(part) % 8) for part in parts]
    rest = b"".join([struct.pack("<I", len(padded[0])), *padded])
    return _MAGIC + struct.pack("<I", zlib.crc32(rest)) + rest


def decode(content: bytes) -> tuple[dict[str, Any], Index]:
    """The label and the index. Raises `ValueError` on anything that `encode` did not write."""
    try:
        magic, checksum, header_size = _PREFIX.unpack_from(content)
        if (magic, checksum) != (_MAGIC, zlib.crc32(memoryview(content)[_CHECKED_FROM:])):
            raise ValueError("not an index")
        at = _PREFIX.size + header_size
        header = json.loads(content[_PREFIX.size : at])
        index = dict(header["values"])
        for name, dtype, shape in header["arrays"]:
            if not _NUMBER_TYPE.fullmatch(dtype) or any(operator.index(n) < 0 for n in shape):
                raise ValueError("not an index")
            index[name] = np.frombuffer(content, dtype, math.prod(shape), at).reshape(shape)
            at += index[name].nbytes + -index[name].nbytes % 8
        if at != len(content):
            raise ValueError("not an index")
        return dict(header["label"]), index
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError("not an index") from error
