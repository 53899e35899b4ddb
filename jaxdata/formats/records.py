"""What the formats that hold records of bytes have in common."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxdata.core.batches import Batch, objects
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Indices


class Records(NamedTuple):
    """Records in one buffer: row i is `data[starts[i]:ends[i]]`. Nobody writes to the buffer."""

    data: NDArray[np.uint8]
    starts: Indices
    ends: Indices

    def as_bytes(self) -> list[bytes]:
        view = self.data.data
        spans = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [view[start:end].tobytes() for start, end in spans]


class RecordFiles(Source):
    """Files of records. As a source, its rows are `bytes`; a parser takes `records` instead."""

    @abstractmethod
    def records(self, request: Request) -> Records:
        """The requested records, checked against whatever checksums the format has."""

    def read(self, request: Request) -> Batch:
        return objects(self.records(request).as_bytes())

    @cached_property
    def spec(self) -> Any:
        return jax.ShapeDtypeStruct((), np.dtype(object))
