"""The plain columns of JSON Lines, several times quicker than pyarrow. Importing this loads numba.

Most of a corpus is the inside of strings, which pyarrow goes through a byte at a time.
"""

from collections.abc import Container
from typing import Self

import numpy as np
import pyarrow as pa

from jaxdata.formats.text import json_kernels as kernels
from jaxdata.formats.text.cells import BOOL, DECIMAL, INTEGER, SKIPPED, TEXT, WAYS, Cells
from jaxdata.formats.text.json_kernels import BYTES, HOLDS, OTHER
from jaxdata.formats.text.kinds import Kind
from jaxdata.indices import Array

# A key is found by comparing it with the others.
_MOST_KEYS = 256
_LEAST_MEMBER_BYTES = len('"":0,')
_KINDS: dict[int, Kind] = {
    0: None,
    BOOL: "bool",
    INTEGER: "int64",
    DECIMAL: "float64",
    INTEGER | DECIMAL: "float64",
    TEXT: "text",
}


class Members:
    """Where the values of each top-level key lie.

    Attributes:
        names: Each key's number, in the order in which they first appear.
    """

    def __init__(self, data: Array, rows: int, keys: Array, members: Array) -> None:
        self.rows, self._data, self._keys, self._members = rows, data, keys, members
        spans = keys[:, : kernels.KEY_END + 1].tolist()
        self.names = {str(data.data[a + 1 : b - 1], "utf-8"): n for n, (a, b) in enumerate(spans)}
        self._holds = dict(zip(self.names, keys[:, HOLDS].tolist(), strict=True))

    @classmethod
    def of(cls, lines: bytes) -> Self | None:
        """`None` unless each line is one object in strict JSON, with no key twice or escaped."""
        data = np.frombuffer(lines, np.uint8)
        keys = np.empty((_MOST_KEYS, kernels.KEY_FIELDS), np.int32)
        members = np.empty((len(data) // _LEAST_MEMBER_BYTES, kernels.MEMBER_FIELDS), np.int32)
        rows, width, count = kernels.find_members(data, keys, members)
        return cls(data, rows, keys[:width], members[:count]) if width else None

    def plain_kinds(self) -> dict[str, Kind]:
        return {name: _KINDS[holds] for name, holds in self._holds.items() if holds in _KINDS}

    def unchecked(self) -> set[str]:
        """The keys whose values may be bad."""
        return {name for name, holds in self._holds.items() if holds & OTHER}

    def arrays(self, schema: pa.Schema) -> dict[str, pa.Array | None]:
        """Each field's column, if it is plain."""
        kinds = dict(zip(schema.names, schema.types, strict=True))
        ways = [_way(kinds.get(name), holds) for name, holds in self._holds.items()]
        sizes = zip(self._keys[:, BYTES].tolist(), ways, strict=True)
        cells = Cells.blank(ways, self.rows, sum(size for size, way in sizes if way == TEXT))
        kernels.fill_cells(self._data, self._keys, self._members, *cells)
        return {
            name: cells.array(self.names[name], self.rows)
            if name in self.names
            else pa.nulls(self.rows, kind)
            for name, kind in kinds.items()
        }

    def lines_with(self, names: Container[str]) -> bytes:
        """The same lines with only these keys."""
        is_kept = np.array([name in names for name in self.names])
        out = np.empty(len(self._data) + 1, np.uint8)
        size = kernels.rewrite(self._data, self._keys, self._members, is_kept, self.rows, out)
        return out[:size].tobytes()


def _way(kind: pa.DataType | None, holds: int) -> int:
    way = WAYS.get(kind, SKIPPED)
    return SKIPPED if holds & ~(way | INTEGER if way == DECIMAL else way) else way
