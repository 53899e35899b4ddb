"""Turns a run of serialized Examples into columns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxdata import features as F
from jaxdata.core.blame import BadRow
from jaxdata.formats.example import codes
from jaxdata.formats.example.advice import explain
from jaxdata.formats.example.columns import FeatureColumn, elements_of, rows_of
from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty
from jaxdata.storage.range_reader import Records

# A section of a record, and a name in it.
Key: TypeAlias = tuple[int, str]
# What one feature gives, by the ending that each array adds to the column's name.
Parts: TypeAlias = dict[str, Array]


class Mismatch(BadRow):
    """A well-formed record, which other features could read."""


class Parser:
    """Reads some columns from records.

    Args:
        columns: What to read, by the names that errors give.
        declared: Other keys that the records are known to have.
        strict: Whether any further key is an error.
        steps: Whether each record is a lone Feature, a step of a feature list.
    """

    def __init__(
        self,
        columns: Mapping[str, FeatureColumn],
        declared: Collection[Key] = (),
        *,
        strict: bool = False,
        steps: bool = False,
    ) -> None:
        self.names = list(columns)
        self.columns = list(columns.values())
        self.strict = strict
        self.step_parsers = {
            column: Parser({name: FeatureColumn(column.key, column.element)}, steps=True)
            for name, column in columns.items()
            if column.kind == codes.STEPS
        }
        self.sections = 0 if steps else 2 if self.step_parsers or strict else 1

        wanted = [(column.section, column.key) for column in self.columns]
        numbers = {key: number for number, key in enumerate(dict.fromkeys([*wanted, *declared]))}
        declared = set(numbers)
        self.table = np.zeros(len(columns), codes.COLUMN)
        for row, column in zip(self.table, self.columns, strict=True):
            other = (codes.CONTEXT + codes.FEATURE_LISTS - column.section, column.key)
            row["key"] = numbers[column.section, column.key]
            row["mistaken"] = (
                -1 if strict or other in declared else numbers.setdefault(other, len(numbers))
            )
            for name, value in column.settings().items():
                row[name] = value
        self.ragged = [number for number, column in enumerate(self.columns) if column.ragged]
        self.ragged_table = self.table[self.ragged]
        self.ragged_table["ragged"] = True

        names = bytearray()
        self.keys = np.zeros(len(numbers), codes.KEY)
        for (section, name), number in numbers.items():
            start = len(names)
            names += name.encode(errors="surrogateescape")
            self.keys[number] = section, start, len(names)
        self.key_names = np.frombuffer(names + bytes(8), np.uint8).copy()

    def parse(
        self, records: Records, on_absent: Callable[[FeatureColumn], None] | None = None
    ) -> list[Parts]:
        """Each column's arrays, or `BadRow`. `on_absent` gets each that all the records lack."""
        rows = len(records.starts)
        stored: list[Any] = [
            None if c.ragged else empty((rows, *c.row_shape), c.dtype) for c in self.columns
        ]
        counts: list[Any] = [
            empty((rows,), np.int32) if c.repeated or c.default is not None else None
            for c in self.columns
        ]
        absences = self._fill(records, self.table, range(len(stored)), stored, counts)
        if self.ragged:
            for number in self.ragged:
                column = self.columns[number]
                stored[number] = empty((int(counts[number].sum()), *column.shape), column.dtype)
            self._fill(records, self.ragged_table, self.ragged, stored, counts)

        results: list[Parts] = []
        try:
            for column, values, count, absent in zip(
                self.columns, stored, counts, absences, strict=True
            ):
                if on_absent and absent == rows:
                    on_absent(column)
                if column.repeated:
                    results.append(
                        self._lists(column, column.repeated, values, count, records.data)
                    )
                elif absent:
                    results.append({"": column.with_defaults(values, count >= 0, records.data)})
                else:
                    results.append({"": column.decoded(values, records.data)})
        except BadRow as error:
            error.column = self.names[len(results)]
            raise
        return results

    def _fill(
        self,
        records: Records,
        table: Array,
        numbers: Sequence[int],
        stored: list[Any],
        counts: list[Any],
    ) -> list[int]:
        """Runs the kernel for some columns. Returns how many rows lack each."""
        from jaxdata.formats.example.kernels import blank_tables, parse

        outputs = np.array(
            [(*memory_of(stored[n]), memory_of(counts[n])[0], 0, 0) for n in numbers],
            np.int64,
            ndmin=2,
        )
        problem, row, place, cause = parse(
            *memory_of(records.data),
            np.ascontiguousarray(records.starts),
            np.ascontiguousarray(records.ends),
            self.key_names,
            self.keys,
            table,
            outputs,
            self.sections,
            self.strict,
            *blank_tables(len(self.keys)),
            np.empty(codes.SCRATCH_BYTES, np.uint8),
        )
        if problem:
            column = None if place < 0 else self.columns[numbers[place]]
            name = None if place < 0 else self.names[numbers[place]]
            signal = BadRow if problem == codes.MALFORMED else Mismatch
            raise signal(row, explain(problem, column, cause), name)
        return outputs[:, codes.ABSENCES].tolist() if len(table) else []

    def _lists(
        self, column: FeatureColumn, feature: F.Repeated, stored: Array, counts: Array, data: Array
    ) -> Parts:
        if not column.ragged:
            if any(feature.pad.tobytes()):  # the kernel pads with zeros
                stored[np.arange(stored.shape[1]) >= counts[:, None]] = feature.pad
            return {"": stored, "_length": counts}
        with elements_of(np.arange(len(counts)), counts):
            if column.kind == codes.STEPS:
                [elements] = self.step_parsers[column].parse(Records(data, *stored.T))
            else:
                elements = {"": column.decoded(stored, data)}
        parts = {"": rows_of(elements[""], counts, feature.max_len, feature.pad)}
        if "_length" in elements:
            parts["_lengths"] = rows_of(elements["_length"], counts, feature.max_len, 0)
        if feature.max_len:
            parts["_length"] = counts
        return parts


def memory_of(array: Array | None) -> tuple[int, int]:
    """The address and the size of a contiguous array."""
    return (0, 0) if array is None else (array.__array_interface__["data"][0], array.nbytes)
