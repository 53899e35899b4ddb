"""Which fields of a sample make which column, and how each is decoded."""

import functools
import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import objects
from jaxdata.core.blame import BadRow
from jaxdata.formats.npy import parse_npy
from jaxdata.formats.small_files import read_up_to
from jaxdata.formats.webdataset import kernels
from jaxdata.indices import Array, starts_of
from jaxdata.runtime.buffers import empty
from jaxdata.storage.range_reader import Records

Kind: TypeAlias = Literal["integer", "text", "json", "array", "key", "bytes"]

KEY = "__key__"
NAMING = (
    "The files of a sample must follow one another, as `tar --sort=name` puts them, and be named "
    "key.field, with no dot in the key."
)
_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx"), "integer"),
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    "npy": "array",
    KEY: "key",
}
_PARSERS: dict[str, Callable[[bytes], Any]] = {
    "text": lambda data: data.decode("utf-8-sig") if data[:1] == b"\xef" else data.decode(),
    "json": json.loads,
    "array": parse_npy,
}
_MOST_INFLATED_BYTES = 1 << 30


@dataclass(frozen=True)
class Field:
    """A column, taken from the first of `names` that a sample has.

    `like` has the shape and dtype of every row, for arrays that are stacked.
    """

    names: tuple[str, ...]
    kind: Kind
    like: jax.ShapeDtypeStruct | None = None

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        if self.like is not None:
            return self.like
        return jax.ShapeDtypeStruct((), np.dtype(np.int32 if self.kind == "integer" else object))

    def decode(self, contents: Records, gzipped: Array | None = None) -> Array:
        if gzipped is not None and gzipped.any():
            contents = _inflated(contents, gzipped)
        if self.kind == "integer":
            return _integers(contents)
        if self.like is not None:
            return _stacked(contents, self.like)
        rows = contents.as_bytes()
        return objects(_each(_PARSERS[self.kind], rows) if self.kind in _PARSERS else rows)

    def filled(self, contents: Records, gzipped: Array, value: Any) -> Array:
        """`decode`, with `value` for the rows that have no content."""
        column = empty((len(gzipped), *self.spec.shape), self.spec.dtype)
        column[:] = objects([value]) if column.dtype.hasobject else value
        if len(rows := np.flatnonzero(contents.starts >= 0)):
            present = Records(contents.data, contents.starts[rows], contents.ends[rows])
            try:
                column[rows] = self.decode(present, gzipped[rows])
            except BadRow as bad:
                raise BadRow(rows[bad.row], bad.problem) from bad.__cause__
        return column

    def check_fill(self, column: str, value: Any) -> None:
        dtype = np.dtype(self.spec.dtype)
        try:
            stored = np.broadcast_to(np.array(value, dtype), self.spec.shape)
            fits = value is not None and (dtype.kind in "fc" or np.all(stored == value))
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not (fits or dtype.hasobject):
            shape = list(self.spec.shape)
            raise ValueError(f"fill[{column!r}] must fit {dtype}{shape}, which {value!r} does not.")


def chosen_fields(
    setting: Sequence[str] | Mapping[str, str] | None,
    counts: Counter[str],
    samples: int,
    is_sample: bool,
    filled: Collection[str],
) -> dict[str, Field]:
    """The columns for a `fields` setting, given how many of the samples have each field.

    If those are only a sample, the rest may spell a field in other ways.
    """
    if setting is None:
        chosen = _usual_fields(counts, samples, filled)
        if is_sample and set(chosen.get("image", [""])) <= set(_IMAGES):
            chosen["image"] = list(_IMAGES)
    elif isinstance(setting, str) or not setting or not _are_names(setting):
        raise TypeError(
            f'fields must be like ["jpg", "cls"] or {{"image": "jpg;png"}}, not {setting!r}.'
        )
    else:
        named = setting if isinstance(setting, Mapping) else {name: name for name in setting}
        chosen = {
            column: [(n if n in counts else n.lower()).removesuffix(".gz") for n in text.split(";")]
            for column, text in named.items()
        }

    fields = {}
    for column, plain in chosen.items():
        choices = ";".join(plain)
        spelt = tuple(n for name in plain for n in (name, f"{name}.gz"))
        names = tuple(name for name in spelt if name in counts)
        kinds = {_KINDS.get(name.rpartition(".")[2], "bytes") for name in plain}
        if len(kinds) > 1:
            raise ValueError(f"The fields {choices!r} decode to different things: {sorted(kinds)}.")
        if samples and not names and plain != [KEY] and column not in filled:
            who = f"None of the first {samples} samples" if is_sample else "No sample"
            raise KeyError(f"{who} has a field {choices!r}. The fields are {sorted(counts)}.")
        fields[column] = Field(
            names if plain == [KEY] or (names and not is_sample) else spelt, kinds.pop()
        )
    return fields


def _are_names(setting: Sequence[str] | Mapping[str, str]) -> bool:
    values = setting.values() if isinstance(setting, Mapping) else setting
    return all(isinstance(value, str) for value in values)


def _usual_fields(
    counts: Counter[str], samples: int, filled: Collection[str]
) -> dict[str, list[str]]:
    plain: Counter[str] = Counter()
    for name, count in counts.items():
        plain[name.removesuffix(".gz")] += count
    images = [name for name in _IMAGES if name in plain]
    # Where most samples have two images, they keep their own names.
    if images and sum(plain[name] for name in images) < 1.5 * samples:
        plain[";".join(images)] = sum(plain.pop(name) for name in images)
    renamed = {";".join(images): "image", "cls": "label"}
    fields = {
        column: images if images and name == ";".join(images) else [name]
        for name in sorted(plain)
        for column in [name if renamed.get(name, name) in plain else renamed.get(name, name)]
        if 2 * plain[name] >= samples or column in filled
    }
    if samples and not fields:
        raise ValueError(
            f"No field is in even half of the {samples:,} samples; some are {list(counts)[:6]}. "
            + NAMING
        )
    return fields


def _inflated(contents: Records, gzipped: Array) -> Records:
    """The contents, with those rows unwrapped that are `gzipped`."""
    pairs = list(zip(contents.as_bytes(), gzipped.tolist(), strict=True))
    rows = _each(lambda pair: _inflate(pair[0]) if pair[1] else pair[0], pairs)
    bounds = starts_of([len(row) for row in rows])
    return Records(np.frombuffer(bytearray().join(rows), np.uint8), bounds[:-1], bounds[1:])


def _inflate(data: bytes) -> bytearray:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        content = read_up_to(stream, _MOST_INFLATED_BYTES + 1)
    if len(content) > _MOST_INFLATED_BYTES:
        raise ValueError(f"it inflates to more than the limit of {_MOST_INFLATED_BYTES:,} bytes")
    return content


def _each(parse: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(map(parse, rows))
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadRow(len(values), f"It cannot be decoded: {error}.") from error
    return values


def _integers(contents: Records) -> Array:
    column = empty((len(contents.starts),), np.int32)
    if (row := kernels.parse_integers(*contents, column)) >= 0:
        text = contents.data[contents.starts[row] : contents.ends[row]][:40].tobytes()
        raise BadRow(row, f"It must be a decimal number that fits int32, not {text!r}.")
    return column


@functools.cache
def _usual_header(like: jax.ShapeDtypeStruct) -> Array:
    """What `np.save` writes before the values of such an array."""
    stream = io.BytesIO()
    description = {"descr": like.dtype.str, "fortran_order": False, "shape": like.shape}
    np.lib.format.write_array_header_1_0(stream, description)
    return np.frombuffer(stream.getvalue(), np.uint8)


def _stacked(contents: Records, like: jax.ShapeDtypeStruct) -> Array:
    count = len(contents.starts)
    column = empty((count, *like.shape), like.dtype)
    copied = np.zeros(count, bool)
    as_bytes = column.reshape(count, -1).view(np.uint8)
    kernels.copy_arrays(*contents, _usual_header(like), as_bytes, copied)
    for row in (~copied).nonzero()[0].tolist():
        try:
            array = parse_npy(contents.data[contents.starts[row] : contents.ends[row]].tobytes())
        except ValueError as error:
            raise BadRow(row, f"It cannot be decoded: {error}.") from error
        if (array.shape, array.dtype) != (like.shape, like.dtype):
            raise BadRow(
                row,
                f"It is {array.dtype}{list(array.shape)}, not {like.dtype}"
                f"{list(like.shape)}. To keep the column ragged, give it None in shapes=.",
            )
        column[row] = array
    return column
