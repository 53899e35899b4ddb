"""The base of sources whose rows come from an object of the user's, which may wrap datasets."""

from contextlib import suppress

from jaxdata.core.nested_reads import Serving
from jaxdata.core.request import Request
from jaxdata.core.source import Origin, Source
from jaxdata.runtime.report import Report


class Wrapper(Source):
    runs_user_code = True
    # Whether to find the records behind a row by making it, and watching what is read for that.
    locates_by_reading = True

    def origins(self, request: Request) -> list[list[Origin]]:
        if not self.locates_by_reading:
            return super().origins(request)
        rows = (request.take(slice(row, row + 1), Report()) for row in range(len(request)))
        return list(map(self.traced, rows))

    def traced(self, row: Request) -> list[Origin]:
        state = Serving(row)
        with suppress(Exception):  # A bad row has a location too.
            state.run(self.read)
        found = [o for source, inner in state.reads for each in source.origins(inner) for o in each]
        return found or [(self, int(row.indices[0]))]
