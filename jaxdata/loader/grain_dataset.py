"""A loader behind grain's interface."""

import copy
from collections.abc import Awaitable, Iterator
from typing import Any

import grain

from jaxdata.core.batches import Batch
from jaxdata.loader import checkpoints
from jaxdata.loader.loader import Loader


class LoaderDataset(grain.IterDataset):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self._loader = copy.copy(loader)

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(copy.copy(self._loader))

    def __str__(self) -> str:
        return repr(self._loader)


class LoaderIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.loader = loader
        self._loop: Iterator[Batch] | None = None
        self._first_step, self._was_just_moved = loader.step, loader._just_moved

    def __next__(self) -> Batch:
        self._assert_not_closed()
        self._loop = self._loop or iter(self.loader)  # Only now, since a state is often set first.
        return next(self._loop)

    def get_state(self) -> dict[str, Any]:
        return self.loader.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.loader.set_state(state)
        self._loop = None
        if self.loader.step == self._first_step:
            # The loader would take the start of a later loop for the end of the one before.
            self.loader._just_moved = self._was_just_moved

    # grain's own would write a file for each host, which no other number of hosts can read.

    async def save(self, directory: Any) -> Awaitable[None]:
        return await self.loader.save(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        return checkpoints.load(directory, self.set_state)

    def close(self) -> None:
        super().close()
        self.loader.close()

    def __str__(self) -> str:
        return repr(self.loader)
