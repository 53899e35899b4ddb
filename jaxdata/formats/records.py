"""The bytes of some rows, before they are decoded."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxdata.indices import Indices

# The spec of a column with one Python object a row.
OBJECT_ROW = jax.ShapeDtypeStruct((), np.dtype(object))


class Records(NamedTuple):
    """Records in one buffer: row i is `data[starts[i]:ends[i]]`. Nobody writes to the buffer."""

    data: NDArray[np.uint8]
    starts: Indices
    ends: Indices

    def as_bytes(self) -> list[bytes]:
        view = self.data.data
        spans = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [view[start:end].tobytes() for start, end in spans]
