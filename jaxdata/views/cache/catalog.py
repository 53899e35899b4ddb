"""A finished cache's index: its parts in order, and what it was made from."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxdata.core.batches import column_names
from jaxdata.core.lists import ListKey, list_key
from jaxdata.errors import DataError
from jaxdata.indices import Indices, starts_of
from jaxdata.storage.file import File
from jaxdata.storage.folder import Folder
from jaxdata.storage.index_file import decode, encode
from jaxdata.views.cache.columns import ColumnType, damaged, unified
from jaxdata.views.cache.part import VERSION, Footer, table_bytes

PREFIX = "index-"
is_index = re.compile(PREFIX + "[0-9a-f]{16}").fullmatch
_MOST_VALUES = 1 << 50


@dataclass(frozen=True, eq=False)
class Catalog:
    """Arrays have a row for each part.

    Attributes:
        numbers: A pytree like an example, with the number of each column.
        counts: Each column's number of values.
        shapes: For each column, the shape of all its rows there, or 0s if it has a table.
        tabled: Whether each column has a table there.
        data: Digests of the data that it was made from.
        inputs: The state of each file and variable that the functions read.
        grown_from: The indexes that were there before it, and all of whose parts it has.
    """

    names: Sequence[str]
    numbers: Any
    classes: Sequence[str] | None
    layouts: Sequence[ColumnType]
    rows: Indices
    sizes: Indices
    seals: Indices
    counts: Indices
    tabled: Indices
    shapes: Sequence[Indices]
    substituted: Indices
    data: dict[str, Any]
    inputs: dict[str, str]
    grown_from: Sequence[str] = ()
    # That of its own file.
    name: str = ""

    @classmethod
    def of(cls, footers: dict[str, Footer], order: Sequence[str], structure: Any) -> Self:
        """The catalog of the parts that `order` names, with nothing yet of where they came from."""
        parts = [footers[name] for name in order]
        counts = np.array([part.counts for part in parts], np.int64)
        by_column = list(zip(*(part.layouts for part in parts), strict=True))
        layouts = list(map(unified, column_names(structure), by_column, counts.T))
        rows, sizes, seals = np.array([(p.rows, p.size, p.seal) for p in parts], np.int64).T
        firsts = zip(parts, starts_of(rows), strict=False)
        return cls(
            order,
            structure.unflatten(range(structure.num_leaves)),
            None,
            layouts,
            *(rows, sizes, seals, counts),
            np.array([[each.shape is None for each in p.layouts] for p in parts], np.int64),
            [np.array([e.shape or [0] * e.rank for e in column], np.int64) for column in by_column],
            np.concatenate([part.substituted + first for part, first in firsts]),
            {},
            {},
        )

    @classmethod
    def empty(cls) -> Self:
        """That of a dataset with no rows, whose columns nobody knows."""
        none, table = np.zeros(0, np.int64), np.zeros((0, 0), np.int64)
        return cls([], {}, None, [], none, none, none, table, table, [], none, {}, {})

    def encoded(self) -> bytes:
        own = {
            "numbers": _as_json(self.numbers),
            "layouts": list(map(asdict, self.layouts)),
            "shapes": np.concatenate(self.shapes or [self.counts], axis=1),
        }
        return encode({"version": VERSION}, vars(self) | own)

    @classmethod
    def read(cls, file: File) -> Self:
        content = file.read()
        try:
            label, found = decode(content)
            if type(version := label["version"]) is int and version > VERSION:
                problem = f"This cache has version {version}. Upgrade jaxdata."
                raise DataError(problem, file=file.path)
            name = file.path.rpartition("/")[2]
            if not found["names"] and content == cls.empty().encoded():
                return replace(cls.empty(), name=name)
            layouts = [ColumnType(**each) for each in found["layouts"]]
            shapes = np.split(found["shapes"], np.cumsum([each.rank for each in layouts])[:-1], 1)
            own: dict[str, Any]
            own = {"numbers": _from_json(found["numbers"]), "layouts": layouts, "shapes": shapes}
            own["name"] = name
            (catalog := cls(**found | own))._check()
        except DataError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(file.path) from error
        return catalog

    def extents(self) -> Indices:
        """In each part, where each column's values start, then its table, and last the footer."""
        sizes = np.zeros((len(self.rows), 2 * len(self.layouts) + 1), np.int64)
        for number, layout in enumerate(self.layouts):
            sizes[:, 2 * number + 1] = self.counts[:, number] * layout.stored_dtype.itemsize
            sizes[:, 2 * number + 2] = self.tabled[:, number] * table_bytes(layout, self.rows)
        return sizes.cumsum(axis=1)

    def _check(self) -> None:
        """Kernels trust it, so it must add up."""
        parts, columns = len(self.names), len(self.layouts)
        shapes = [(parts,)] * 3 + [(parts, columns)] * 2 + [(len(self.substituted),)]
        shapes += [(parts, layout.rank) for layout in self.layouts]
        arrays = self.rows, self.sizes, self.seals, self.counts, self.tabled, self.substituted
        for array, shape in zip([*arrays, *self.shapes], shapes, strict=True):
            is_typed = array.dtype == np.int64 and array.shape == shape
            _require(is_typed and 0 <= array.min(initial=0) <= array.max(initial=0) < _MOST_VALUES)
        _require(self.rows.min() > 0 and self.substituted.max(initial=0) < self.rows.sum())
        _require(all(name.startswith("part-") and name[5:].isalnum() for name in self.names))
        _require(sorted(jax.tree.leaves(self.numbers)) == list(range(columns)))
        _require(isinstance(self.data, dict) and isinstance(self.inputs, dict))
        _require(all(isinstance(name, str) for name in self.grown_from))
        _require(self.classes is None or isinstance(self.classes, list))
        for number, layout in enumerate(self.layouts):
            layout.check()
            even, own = self.tabled[:, number] == 0, self.shapes[number]
            values = self.rows * own.prod(axis=1, dtype=float)
            _require(np.array_equal(values[even], self.counts[even, number]))
            if layout.shape is not None:
                _require(
                    even.all() and (own == layout.shape).all() and math.prod(layout.shape) >= 0
                )
        _require(self.tabled.max() <= 1 and np.all(self.extents()[:, -1] < self.sizes))


def catalogs_in(folder: Folder) -> list[Catalog]:
    """Those of a folder, which may as well hold a user's "index-1.html"."""
    files = folder.files(PREFIX).items()
    return [Catalog.read(file) for name, file in files if is_index(name)]


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("It does not add up.")


def _as_json(node: Any) -> Any:
    """Containers other than dicts, lists and tuples become dicts, since their class is code."""
    if node is None or isinstance(node, int):
        return node
    if type(node) in (list, tuple):
        return [type(node).__name__, *map(_as_json, node)]
    if type(node) is not dict or not all(isinstance(key, str | int) for key in node):
        paths = jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node)
        node = {jax.tree_util.keystr(path, simple=True): child for path, child in paths}
    marks = [[k.depth, k.holds_objects] if type(k) is ListKey else [0, False] for k in node]
    entries = zip(node.items(), marks, strict=True)
    return ["dict", *([key, *mark, _as_json(child)] for (key, child), mark in entries)]


def _from_json(node: Any) -> Any:
    if node is None or type(node) is int:
        return node
    kind, *items = node
    if kind == "dict":
        return {list_key(*key): _from_json(child) for *key, child in items}
    return {"list": list, "tuple": tuple}[kind](map(_from_json, items))
