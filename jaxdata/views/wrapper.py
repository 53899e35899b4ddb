"""The base of sources whose rows come from an object of the user's, which may wrap datasets."""

from contextlib import suppress
from typing import Any

import numpy as np

from jaxdata.core.nested_reads import Serving
from jaxdata.core.request import Request
from jaxdata.core.source import Origin, Source
from jaxdata.hashing import digest
from jaxdata.runtime.report import Report

_ROWS_SAMPLED = 8


class Wrapper(Source):
    obj: Any
    runs_user_code = True
    # Whether to find the records behind a row by making it, and watching what is read for that.
    locates_by_reading = True

    def origins(self, request: Request) -> list[list[Origin]]:
        if not self.locates_by_reading:
            return super().origins(request)
        rows = (request.take(slice(row, row + 1), Report()) for row in range(len(request)))
        return list(map(self._traced, rows))

    def _traced(self, row: Request) -> list[Origin]:
        state = Serving(row, is_traced=True)
        with suppress(Exception):  # A bad row has a location too.
            state.run(self.read)
        found = [o for source, inner in state.reads for each in source.origins(inner) for o in each]
        return found or [(self, int(row.indices[0]))]

    def content_sample(self) -> str | None:
        """Which records a few rows come from, if the object is seen to hold a dataset."""
        held = [self.obj] if type(self.obj).__module__.startswith("jaxdata.") else []
        for value in getattr(self.obj, "__dict__", {}).values():
            held += value[:1] if isinstance(value, list | tuple) else [value]
        if not (self.size and any(hasattr(type(each), "_as_source") for each in held)):
            return None
        rows = np.unique(np.arange(_ROWS_SAMPLED) * (self.size // _ROWS_SAMPLED or 1) % self.size)
        return digest([[index for _, index in self._traced(Request.direct([row]))] for row in rows])
