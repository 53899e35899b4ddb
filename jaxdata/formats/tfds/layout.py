"""How TFDS stores each feature in an Example, and how the stored lists become rows again."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxdata import features as F
from jaxdata.core.batches import Batch, examples, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source
from jaxdata.formats.example.columns import rows_of
from jaxdata.formats.images.pixels import as_floats, decode_whole
from jaxdata.formats.sharded import OBJECT_ROW
from jaxdata.formats.tfds.schema import Leaf, Schema
from jaxdata.indices import Array
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.unnest.deferred import Decoder, DecodesSequences, deferred

Path: TypeAlias = tuple[str, ...]


class Stored(NamedTuple):
    """The features that read a leaf, and what makes one row of the leaf from one row of theirs."""

    features: Any
    rebuild: Callable[[Any], Any] | None = None


def leaves(schema: Schema, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(schema, Leaf):
        yield path, schema
    else:
        for name, child in schema.items():
            yield from leaves(child, (*path, name))


def features_of(schema: Schema) -> Any:
    if isinstance(schema, Leaf):
        return _stored(schema).features
    return {name: features_of(child) for name, child in schema.items()}


def _stored(leaf: Leaf) -> Stored:
    if leaf.encoding in ("bytes", "zlib") and leaf.shape.count(None) > 1:
        sizes = _stored(Leaf("int32", (len(leaf.shape),), lengths=leaf.lengths))
        value = _stored(replace(leaf, shape=(None,)))
        features = {"shape": sizes.features, "value": value.features}
        return Stored(features, partial(_shaped, sizes, value, len(leaf.lengths)))
    if len(leaf.lengths) > 1:
        flat = _stored(replace(leaf, lengths=(None,)))
        names = [f"ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]
        features = {"ragged_flat_values": flat.features, **dict.fromkeys(names, F.VarLen("int64"))}
        return Stored(features, partial(_nested, flat, names))
    if leaf.encoding != "none":
        element = _encoded(leaf)
        rebuild = _float_images if element == F.Bytes() and leaf.dtype == "float32" else None
        if not leaf.lengths:
            return Stored(element, rebuild)
        has_fixed_size = not F.row_type(element)[1].hasobject
        return Stored(F.VarLen(element, leaf.lengths[0] if has_fixed_size else None), rebuild)

    shape = (*leaf.lengths, *leaf.shape)
    is_text = leaf.dtype == "string"
    if is_text and not shape:
        return Stored(F.Bytes(_default(leaf)))
    if not is_text and None not in shape:
        return Stored(F.Fixed(shape, leaf.dtype, _default(leaf)))
    if not is_text and len(shape) > 1 and None not in shape[1:]:
        return Stored(F.VarLen(F.Fixed(shape[1:], leaf.dtype)))
    flat_list = F.VarLen("bytes" if is_text else leaf.dtype)
    if is_text and _default(leaf) is not None:
        return Stored(flat_list, partial(_texts_or_blanks, shape))
    if len(shape) == 1 or shape.count(None) > 1:
        return Stored(flat_list)
    return Stored(flat_list, partial(_reshaped, [-1 if size is None else size for size in shape]))


def _encoded(leaf: Leaf) -> F.Feature:
    """The feature for a tensor that is stored as one bytes value."""
    if leaf.encoding != "image":
        compression: Literal["zlib"] | None = "zlib" if leaf.encoding == "zlib" else None
        return F.Raw(leaf.shape, leaf.dtype, _default(leaf), compression=compression)
    known = len(leaf.shape) == 3 and None not in leaf.shape and leaf.shape[2] in (1, 3, 4)
    decodes = known and leaf.dtype in ("uint8", "uint16", "float32")
    return F.Image(leaf.shape, leaf.dtype) if decodes else F.Bytes()


def _float_images(encoded: Any) -> Array:
    """These are decoded whatever their size, since their PNGs would pass for RGBA later."""
    if isinstance(encoded, bytes):
        return as_floats(decode_whole(encoded, "stored"))
    return objects(map(_float_images, encoded))


def _default(leaf: Leaf) -> Any:
    """What TFDS gives for an optional tensor that is absent."""
    if not leaf.optional or leaf.lengths or None in leaf.shape:
        return None
    if leaf.dtype in ("string", "bool"):
        return b"" if leaf.dtype == "string" else False
    limits: Any = jax.numpy.iinfo if np.dtype(leaf.dtype).kind in "iu" else jax.numpy.finfo
    return limits(leaf.dtype).min


def _rebuilt(stored: Stored, row: Any) -> Any:
    return stored.rebuild(row) if stored.rebuild else row


def _reshaped(shape: Sequence[int], values: Array) -> Array:
    return values.reshape(shape)


def _texts_or_blanks(shape: Any, values: Array) -> Array:
    return values.reshape(shape) if len(values) else np.full(shape, b"", object)


def _shaped(shape: Stored, value: Stored, depth: int, row: dict[str, Any]) -> Any:
    def join(shapes: Array, values: Array, depth: int) -> Array:
        if depth:
            return objects(join(*pair, depth - 1) for pair in zip(shapes, values, strict=True))
        if shapes.min() < 0 or math.prod(shapes.tolist()) != len(values):
            raise ValueError(f"{len(values):,} values do not have the shape {shapes.tolist()}.")
        return values.reshape(shapes)

    return join(_rebuilt(shape, row["shape"]), _rebuilt(value, row["value"]), depth)


def _nested(flat: Stored, names: Sequence[str], row: dict[str, Any]) -> Any:
    values = _rebuilt(flat, row["ragged_flat_values"])
    for name in reversed(names):
        lengths = row[name]
        if lengths.min(initial=0) < 0 or sum(lengths.tolist()) != len(values):
            raise ValueError(f"Its {name} do not add up to {len(values):,}.")
        values = rows_of(values, lengths, None, 0)
    return values


def rebuilt(parsed: Source, schema: Schema) -> Source:
    """Gives their shapes back to the leaves of `parsed` that no one feature can read."""
    chosen = {path: leaf for path, leaf in leaves(schema) if _stored(leaf).rebuild}
    return _Rebuilt(parsed, chosen) if chosen else parsed


class _Rebuilt(DecodesSequences):
    def __init__(self, parsed: Source, leaves: dict[Path, Leaf]) -> None:
        super().__init__([parsed])
        self.leaves = leaves
        self.steps = {path: _stored(leaf) for path, leaf in leaves.items()}

    def key(self) -> tuple[Any, ...]:
        return "tfds-1", [(path, asdict(leaf)) for path, leaf in self.leaves.items()]

    def read(self, request: Request) -> Batch:
        batch = self.child.get(request)
        with request.report.stage("decode"):
            for path in self.steps:
                holder = _holder(batch, path)
                holder[path[-1]] = objects(self._rows(path, holder[path[-1]], request))
        return batch

    def _rows(self, path: Path, stored: Batch, request: Request) -> Iterator[Any]:
        for index, row in enumerate(examples(stored)):
            try:
                yield _rebuilt(self.steps[path], row)
            except ValueError as error:
                raise BadRow(index, str(error), "/".join(path)) from None

    @cached_property
    def spec(self) -> Any:
        spec = jax.tree.map(lambda leaf: leaf, self.child.spec)
        for path in self.steps:
            _holder(spec, path)[path[-1]] = OBJECT_ROW
        return spec

    def select_columns(self, columns: Sequence[str]) -> Source:
        chosen = {path: leaf for path, leaf in self.leaves.items() if is_selected(path, columns)}
        return _Rebuilt(self.child.select_columns(columns), chosen)

    def deferring(self, paths: Collection[Path]) -> tuple[Source, dict[Path, Decoder]]:
        child, decoders = deferred(self.child, [path for path in paths if path not in self.leaves])
        return self.with_children([child]), decoders


def _holder(tree: Any, path: Path) -> Any:
    for name in path[:-1]:
        tree = tree[name]
    return tree
