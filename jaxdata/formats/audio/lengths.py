"""The sounds' lengths, which are read from their headers once and then kept."""

from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.formats.audio.sound import Sound
from jaxdata.formats.media import MediaView
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.locks import Lock
from jaxdata.views.kept import Home
from jaxdata.views.subset import Subset

# A table is written whole, which is not worth it for a share of its rows as small as this.
_LEAST_NEW_SHARE = 1 / 1000


class KeptLengths:
    """Reads only the headers that are asked for, since a subset may need few of them."""

    def __init__(self, source: Source, column: str, rate: int) -> None:
        self.source = _Headers(source, column, rate)
        self._lock = Lock()

    @cached_property
    def _home(self) -> Home | None:
        return Home.of(self.source, "lengths", [])

    @cached_property
    def _table(self) -> Array:
        """No sound is 0 long, so that stands for a length that is not known yet."""
        found = self._home and self._home.read()
        return found["lengths"].copy() if found else np.zeros(self.source.size, np.uint32)

    def take(self, indices: Indices) -> Indices:
        if not self._table[indices].all():
            with self._lock:
                self._measure(np.unique(indices[self._table[indices] == 0]))
        return self._table[indices].astype(np.int64)

    def _measure(self, rows: Indices) -> None:
        done = 0
        try:
            for request, lengths in one_pass(Subset(self.source, rows), "Reading sounds' headers"):
                self._table[rows[request.indices]] = lengths
                done += len(lengths)
        finally:  # A bad file or Ctrl-C need not cost the work before it.
            if self._home and done > max(_LEAST_NEW_SHARE * self.source.size, 1):
                self._home.write({"lengths": self._table})


class _Headers(MediaView):
    call = "decode_audio"

    def __init__(self, child: Source, column: str, rate: int) -> None:
        super().__init__(child, column)
        self.rate = rate

    def key(self) -> tuple[Any, ...]:
        return "audio_lengths-1", self.column, self.rate

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return np.fromiter(self.each(batches[0], self._length), np.int64)

    def _length(self, _: int, content: bytes) -> int:
        with Sound(content, self.rate, 0) as sound:
            sound.check_whole()
            return sound.length
