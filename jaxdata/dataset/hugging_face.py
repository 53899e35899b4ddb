"""A Hugging Face `Dataset`, read through its Arrow table. Importing this loads pyarrow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata.dataset.arrow_columns import OBJECT_BYTES, Column
from jaxdata.dataset.arrow_rows import ArrowRows, chosen_columns, piece_rows
from jaxdata.dataset.batches import Array, Batch, objects, owned
from jaxdata.dataset.blocks import Blocks
from jaxdata.dataset.request import Request
from jaxdata.dataset.row_cache import RowCache
from jaxdata.dataset.source import Source
from jaxdata.dataset.views import Subset

_PIECES_PER_LOAD = 16


def source_for(dataset: Any) -> Source:
    """The rows of a dataset, with the columns that its format shows."""
    shown = dataset.format
    names = dataset.column_names if shown["output_all_columns"] else shown["columns"]
    schema = dataset.features.arrow_schema
    columns = [_with_shape(column, dataset.data) for column in chosen_columns(schema, names)]
    table = _Table(dataset.data, dataset._fingerprint, schema, columns)
    # shuffle, select and filter leave the table whole, and list their rows here.
    chosen = dataset._indices
    return table if chosen is None else Subset(table, chosen.column(0).to_numpy().astype(np.int64))


def _with_shape(column: Column, data: Any) -> Column:
    """Lists of numbers that are equally long in every row make an array."""
    if column.shape is not None or column.dtype == object:
        return column
    chunks = filter(len, data.column(column.path[0]).chunks)
    shapes = map(column.common_shape, chunks)
    first = next(shapes, None)
    return replace(column, shape=first) if first and all(s == first for s in shapes) else column


class _Table(ArrowRows):
    """Holds Hugging Face's own table, which pickles as the names of its files."""

    keeps_paths = True
    null_advice = "Fill or drop such rows with the Hugging Face dataset's own map or filter."

    def __init__(self, data: Any, version: str, schema: Any, columns: Sequence[Column]) -> None:
        super().__init__(schema, columns)
        self.data, self.version, self.schema = data, version, schema
        self.size = data.num_rows
        self.names = list(dict.fromkeys(column.path[0] for column in columns))
        nbytes = data.table.select(self.names).nbytes
        nbytes += (
            self.size * OBJECT_BYTES * sum(c.dtype == object or c.shape is None for c in columns)
        )
        starts = np.arange(0, self.size, piece_rows(len(columns), self.size, nbytes))
        runs = np.arange(len(starts)) // _PIECES_PER_LOAD
        self.cache = RowCache(np.append(starts, self.size), runs, nbytes)

    def converted(self, request: Request) -> list[Array]:
        def load(first: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
            start, end = self.cache.starts[[first, stop]].tolist()
            yield first, self._from_table(self.data.fast_slice(start, end - start), request)

        indices = request.indices
        if self.cache.holds_all or request.streaming:
            return self.cache.take(request, load)
        # A mapped table can be read anywhere, at the cost of a slice for each row.
        if np.all(np.diff(indices) == 1):
            rows = self.data.fast_slice(int(indices[0]), len(indices))
        else:
            rows = self.data.fast_gather(indices)
        return [c if c.dtype == object else owned(c) for c in self._from_table(rows, request)]

    def _from_table(self, table: Any, request: Request) -> list[Array]:
        with request.report.stage("decode"):
            columns = map(table.column, self.names)
            arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in columns]
            return self.convert(pa.record_batch(arrays, names=self.names))

    def read(self, request: Request) -> Batch:
        batch = super().read(request)
        for column in self.columns:
            if column.kind == "file":
                node = batch
                for name in column.path[:-1]:
                    node = node[name]
                rows = zip(node[column.path[-1]], request.indices.tolist(), strict=True)
                node[column.path[-1]] = objects(self._embedded(*row, column) for row in rows)
        return batch

    def _embedded(self, value: Any, index: int, column: Column) -> Any:
        if isinstance(value, np.ndarray):
            return objects(self._embedded(item, index, column) for item in value)
        try:
            return Path(value).read_bytes() if isinstance(value, str) else value
        except OSError as error:
            raise self.error_at(index, f"Its file cannot be read: {error}", column.name) from error

    @cached_property
    def blocks(self) -> Blocks:
        return self.cache.blocks(self.cache.nbytes)

    def narrowed(self, columns: Sequence[str]) -> Source:
        return _Table(
            self.data, self.version, self.schema, [c for c in self.columns if c.path[0] in columns]
        )

    def describe(self) -> str:
        return "from_source(Hugging Face Dataset)"
