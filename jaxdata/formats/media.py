"""What the views that decode sound and video share: one column with a media file a row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.errors import DataError
from jaxdata.formats.images.columns import Path, column_at, paths_by_name
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import OnError, with_error_policy

Result = TypeVar("Result")


class BadMedia(ValueError):
    """What is wrong with a file's content."""


class MediaView(View):
    """The child's rows, with something else in place of the files in `column`."""

    #: The public function that makes it.
    call: str

    def __init__(self, child: Source, column: str) -> None:
        super().__init__([child])
        self.column, self.path = column, _path_to_files(child.spec, column, self.call)

    def each(self, batch: Batch, work: Callable[[int, bytes], Result]) -> Iterator[Result]:
        """`work(row, content)` for each row, with the row's record on an error."""
        for row, value in enumerate(column_at(batch, self.path)):
            try:
                yield work(row, _content(value))
            except BadMedia as error:
                raise BadRow(row, str(error), self.column) from error

    @property
    def files_alone(self) -> Source:
        """The child, which need read no other column."""
        has_names = self.path and isinstance(self.child.spec, Mapping)
        return self.child.select_columns([column_name(self.path[:1])]) if has_names else self.child

    def error_at(
        self, request: Request, row: int, problem: str, column: str | None = None
    ) -> DataError:
        """Beside a table of labels a row has several records, and the file's is the one to name."""
        is_shared = len(self.origins(request.take(slice(row, row + 1)))[0]) > 1
        return (self.files_alone if is_shared else self.child).error_at(
            request, row, problem, column
        )

    def select_columns(self, columns: Sequence[str]) -> Source:
        if not self.path:
            return self
        child = self.child.select_columns(columns)
        is_wanted = is_selected([column_name([step]) for step in self.path], columns)
        return self.with_children([child]) if is_wanted else child

    def describe(self) -> str:
        return f"{self.child.describe()}.{self.call}"

    def as_dataset(self, on_error: OnError) -> Dataset:
        if on_error == "substitute" and self.mixture:
            raise ValueError(
                'A shuffled mix has no fixed good row for on_error="substitute". '
                f"Apply {self.call} to each dataset, and then mix them."
            )
        return SourceDataset(with_error_policy(self, on_error))


def _path_to_files(spec: Any, column: str, call: str) -> Path:
    """A dataset of bare files has them under any name."""
    paths = {name if path else column: path for name, path in paths_by_name(spec).items()}
    leaves = {name: column_at(spec, path) for name, path in paths.items()}
    if column not in leaves:
        names = [name for name, leaf in leaves.items() if leaf is not None and leaf.dtype == object]
        raise KeyError(
            f"There is no column {column!r}. Tell {call} which one holds the files with column=; "
            f"those with bytes or text are {names}."
        )
    if (leaf := leaves[column]) is None:
        raise TypeError(f"Column {column!r} has paths and no bytes. Read the files with jd.files.")
    if leaf.dtype != object or leaf.shape:
        raise TypeError(
            f"{call} needs the bytes of one file a row, but column {column!r} is "
            f"{leaf.dtype}{list(leaf.shape)}. Is it decoded already?"
        )
    return paths[column]


def _content(value: Any) -> bytes:
    is_array = isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (np.uint8, 1)
    if not (is_array or isinstance(value, bytes | bytearray | memoryview)):
        advice = " To read files by name, use jd.files." if isinstance(value, str | None) else ""
        raise BadMedia(f"Expected the bytes of one file, not {type(value).__name__}.{advice}")
    if not len(value):
        raise BadMedia("The file is empty.")
    return bytes(value)
