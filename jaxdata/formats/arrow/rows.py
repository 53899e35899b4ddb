"""What Parquet files and Hugging Face datasets have in common. Importing this loads pyarrow."""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np
import pyarrow as pa

from jaxdata.core.batches import Batch, nested
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.formats.arrow.columns import ArrowColumn, Converted, columns_of
from jaxdata.formats.sharded import OBJECT_ROW
from jaxdata.indices import BLOCK_BYTES, Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.ragged import Joined, JoinsRows

_BYTES_PER_COLUMN = 32 << 10

Conversion: TypeAlias = Callable[[ArrowColumn, pa.Array, bool], Converted]


def piece_rows(columns: int, rows: int, nbytes: int) -> int:
    """How many rows to convert at once, so that the cost of each call is small beside the work."""
    return max(max(2 * BLOCK_BYTES, columns * _BYTES_PER_COLUMN) * rows // max(nbytes, 1), 1)


def _features(schema: Any) -> Any:
    return json.loads(schema.metadata[b"huggingface"])["info"]["features"]


def class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """The names of the classes of each column that Hugging Face's metadata calls a `ClassLabel`."""
    try:
        return {
            name: tuple(map(str, feature["names"]))
            for name, feature in _features(schema).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (AttributeError, KeyError, TypeError, ValueError):  # other writers leave none
        return {}


def chosen_columns(schema: Any, names: Sequence[str]) -> list[ArrowColumn]:
    """The leaves of these fields. Class labels are int32, as they are in every format."""
    labels = class_names(schema)
    return [
        replace(column, dtype=np.dtype(np.int32))
        if name in labels and column.dtype.kind == "i"
        else column
        for name in names
        for column in columns_of(schema.field(name))
    ]


class ArrowRows(JoinsRows):
    """Rows that come as Arrow record batches.

    Converted rows have one more column: 0 for a good row, or else the code of its problem. So they
    can be cached together, and a bad one raises only when it is asked for.
    """

    # Whether a file that is not embedded comes as its path.
    keeps_paths = False
    null_advice: str

    def __init__(self, schema: Any, columns: Sequence[ArrowColumn]) -> None:
        self.schema, self.columns = schema, list(columns)
        self.names = list(dict.fromkeys(column.path[0] for column in columns))
        labels = class_names(schema)
        only = next(iter(labels.values())) if len(labels) == 1 else None
        self.classes = labels.get("label", only)
        self._problems: dict[int, tuple[str, str | None]] = {}

    @abstractmethod
    def converted(self, request: Request) -> list[Array]:
        """The requested rows, as `convert` gives them."""

    def sampling_rate(self, column: str) -> int | None:
        """The rate that Hugging Face's metadata declares for an `Audio` column."""
        try:
            feature = _features(self.schema)
            for name in [column] if column in feature else column.split("/"):
                feature = feature[name]
            return int(feature["sampling_rate"])
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    def convert(self, batch: Any, how: Conversion = ArrowColumn.convert) -> list[Array]:
        codes = np.zeros(batch.num_rows, np.int64)
        arrays = []
        for column in self.columns:
            try:
                field = batch.column(column.path[0])
                values, misfits, nulls = how(column, field, self.keeps_paths)
            except (pa.ArrowException, OverflowError, ValueError) as error:
                if batch.num_rows == 1:
                    return self.unreadable(1, f"It cannot be converted: {error}", column.name)
                # Arrow does not say which row is bad, and the others must not suffer for it.
                half = batch.num_rows // 2
                halves = self.convert(batch[:half], how), self.convert(batch[half:], how)
                return [np.concatenate(pair) for pair in zip(*halves, strict=True)]
            arrays.append(values)
            if misfits is not None:
                text = (
                    f"Its shape is not {column.shape}. "
                    f"To keep the column ragged, pass shapes={{{column.name!r}: None}}."
                )
                codes[misfits] = self._code(text, column.name)
            for rows in nulls:
                codes[rows] = self._code(f"It has a null. {self.null_advice}", column.name)
        return [*arrays, codes]

    def unreadable(self, rows: int, problem: str, column: str | None = None) -> list[Array]:
        """Stands in for converted rows that all have this problem."""
        arrays = [np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self._leaf_specs()]
        return [*arrays, np.full(rows, self._code(problem, column))]

    def _code(self, problem: str, column: str | None) -> int:
        code = hash((problem, column)) | 1
        self._problems[code] = problem, column
        return code

    def read(self, request: Request) -> Batch:
        *arrays, codes = self.converted(request)
        if codes.any():
            row = np.flatnonzero(codes)[0]
            problem, column = self._problems[codes[row]]
            raise BadRow(row, problem, column)
        return self._nested(map(ArrowColumn.finish, self.columns, arrays))

    def read_joined(self, request: Request, names: Collection[str]) -> tuple[Batch, Joined] | None:
        chosen = {each.name for each in self.columns if each.is_ragged_numbers}
        if type(self).read is not ArrowRows.read or not chosen.issuperset(names):
            return None
        *arrays, codes = self.converted(request)
        if codes.any():
            return None
        pairs = list(zip(self.columns, arrays, strict=True))
        batch = self._nested(None if c.name in names else c.finish(rows) for c, rows in pairs)
        return batch, {c.name: c.joined(rows) for c, rows in pairs if c.name in names}

    def _leaf_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [
            OBJECT_ROW if column.shape is None else jax.ShapeDtypeStruct(column.shape, column.dtype)
            for column in self.columns
        ]

    @cached_property
    def spec(self) -> Any:
        return self._nested(self._leaf_specs())

    def _nested(self, leaves: Iterable[Any]) -> dict[str, Any]:
        return nested(self._keys, leaves)

    @cached_property
    def _keys(self) -> list[list[str]]:
        return [column.keys for column in self.columns]
