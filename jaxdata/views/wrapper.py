"""The base of sources whose rows come from an object of the user's, which may wrap datasets."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from jaxdata.core.nested_reads import Serving
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Indices
from jaxdata.runtime.report import Report


class Wrapper(Source):
    runs_user_code = True
    # Whether to find the records behind a row by making it, and watching what is read for that.
    locates_by_reading = True

    def origins(self, request: Request) -> Iterator[tuple[Source, Indices, Indices]]:
        return self.traced_origins(request) if self.locates_by_reading else super().origins(request)

    def traced_origins(self, request: Request) -> Iterator[tuple[Source, Indices, Indices]]:
        for row in range(len(request)):
            state = Serving(request.take(slice(row, row + 1), Report()))
            with suppress(Exception):  # A bad row has a location too.
                state.run(self.read)
            if not state.reads:
                yield self, np.array([row]), state.request.indices
            for source, inner in state.reads:
                for origin, _, indices in source.origins(inner):
                    yield origin, np.full(len(indices), row), indices
