"""The base of views that keep their rows."""

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.view import View
from jaxdata.indices import Indices


class Stored(View):
    """A view that has read all of its child, and has the rows for `read_stored`."""

    lookahead = 0
    may_draw = False
    mixture = None
    # The rows that stand in for bad records.
    substituted: Indices

    def read_stored(self, indices: Indices) -> Batch:
        raise NotImplementedError

    def read(self, request: Request) -> Batch:
        request.mark_among(self.substituted)
        return self.read_stored(request.indices)

    def prefetch(self, request: Request) -> None:
        """Everything is here already."""
