"""`pad`: ragged columns brought to one length."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.blame import BadRow
from jaxdata.core.lists import has_lists
from jaxdata.core.request import Request
from jaxdata.core.selection import selected_names
from jaxdata.core.source import Source, source_of, tree_of
from jaxdata.core.view import Select, View
from jaxdata.errors import whole_number
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.lengths import columns_of, framed_columns, sequence_columns, with_names
from jaxdata.views.ragged import (
    NO_FRAMES,
    ColumnReader,
    FrameAxes,
    blanks_of,
    padded,
    places_of,
    put,
)
from jaxdata.views.text_keys import with_text_keys
from jaxdata.views.windows.source import Windows


def pad(ds: Dataset, length: int | Mapping[str, int]) -> Dataset:
    """Ragged columns padded with zeros on their first axis, each with `<column>_length`.

    A longer example raises a `DataError` when it is read. Other columns pass through.
    After `windows`, each frame of a ragged column is padded, and has a length of its own.

    Args:
        ds: Examples that are dicts, or bare arrays, which come out as "tokens".
        length: One length for all ragged columns of numbers, or one for some columns by name.
            A list or a map does not say which columns are ragged, so 32 of its rows decide.
            Name a column whose rows may all be equally long there, and pad it before `windows`.

    Examples:
        >>> batch = jd.pad(jd.from_source([{"ids": [7, 8]}, {"ids": [9]}]), 3).to_numpy()
        >>> batch["ids"].tolist(), batch["ids_length"].tolist()
        ([[7, 8, 0], [9, 0, 0]], [2, 1])
    """
    source = source_of(ds)
    has_windows = any(isinstance(node, Windows) for node in tree_of(source))
    lengths = {str(name): n for name, n in length.items()} if isinstance(length, Mapping) else {}
    frames = framed_columns(source, lengths) if has_windows and source.size else {}
    if not isinstance(length, Mapping):
        ragged = [*sequence_columns(source), *frames]
        lengths = dict.fromkeys(ragged, whole_number("length", length, 1))
    if not source.size:
        return ds
    if not lengths:
        names = list(columns_of(with_names(source).spec))
        advice = " To pad the frames of windows, do so before any map of those."
        raise ValueError(
            f"pad found no ragged column of numbers among {names}. Make one with jd.tokenize, "
            f"or name the columns to pad, as in pad(ds, {{{names[0]!r}: 128}})."
            + (advice if has_windows else "")
        )
    return SourceDataset(Padded(with_text_keys(source, lengths), lengths, frames))


class Padded(View):
    """The child's rows, with the columns in `lengths`, by their full names, padded to those."""

    def __init__(
        self, child: Source, lengths: Mapping[str, int], frames: FrameAxes = NO_FRAMES
    ) -> None:
        super().__init__([with_names(child)])
        self.widths = {
            name: whole_number(f"The length of {name!r}", lengths[name], 1)
            for name in sorted(lengths)
        }
        self.frames = frames
        self.blanks = blanks_of(self.child, list(self.widths), frames)
        self._places = places_of(self.child, list(self.blanks), "pad", ["length"])

    def key(self) -> tuple[Any, ...]:
        return "pad-1", self.widths

    @cached_property
    def _reader(self) -> ColumnReader:
        return ColumnReader(self.child, self.blanks, self.frames)

    def read(self, request: Request) -> Batch:
        batch, ragged = self._reader.read(request)
        with request.report.stage("decode"):
            for name, (flat, lengths) in ragged.items():
                if lengths.max() > (width := self.widths[name]):
                    row = int(np.argmax(lengths > width))
                    problem = (
                        f"This example is {lengths[row]} long, and is to be padded to {width}. "
                        "Raise the length, or cut or drop long examples with map or filter."
                    )
                    raise BadRow(row * len(request) // len(lengths), problem, name)
                rows = padded(flat, lengths, width)
                if name in self.frames:
                    lengths = lengths.reshape(len(request), *self.frames[name])
                    rows = rows.reshape(*lengths.shape, *rows.shape[1:])
                put(batch, self._places[name], rows, length=lengths.astype(np.int32))
        return batch

    def example(self, index: int) -> Any:
        if not self._pads_examples:
            return super().example(index)
        example = self.child.example(index)
        for name, blank in self.blanks.items():
            values, width = example[name], self.widths[name]
            is_usual = type(values) is np.ndarray and values.ndim == 1 and len(values) <= width
            if not (is_usual and values.dtype == blank.dtype):
                return super().example(index)
            example[name] = row = np.zeros(width, blank.dtype)
            row[: len(values)] = values
            example[f"{name}_length"] = np.int32(len(values))
        return {name: example[name] for name in sorted(example)}

    @cached_property
    def _pads_examples(self) -> bool:
        """Whether the child's examples have flat columns to pad, just as its batches do."""
        is_flat = all(
            self._places[name] == [name] and b.ndim == 1 for name, b in self.blanks.items()
        )
        is_plain = type(self.child.spec) is dict and not has_lists(self.child.spec)
        return is_flat and is_plain and not (self.may_draw or self.frames)

    @cached_property
    def spec(self) -> Any:
        spec = jax.tree.map(lambda leaf: leaf, self.child.spec)
        for name, blank in self.blanks.items():
            axes = self.frames.get(name, ())
            values = jax.ShapeDtypeStruct((*axes, self.widths[name], *blank.shape[1:]), blank.dtype)
            put(spec, self._places[name], values, length=jax.ShapeDtypeStruct(axes, np.int32))
        return spec

    def select_columns(self, columns: Sequence[str]) -> Source:
        padded_by_added = {f"{name}_length": name for name in self.widths}
        names = {padded_by_added.get(name, name) for name in selected_names(self.spec, columns)}
        narrow = self.with_children([Select(self.child, sorted(names))])
        narrow.widths = {name: width for name, width in self.widths.items() if name in names}
        narrow.blanks = {name: self.blanks[name] for name in narrow.widths}
        return narrow if narrow.widths else narrow.child

    def describe(self) -> str:
        return f"pad of {self.child.describe()}"
