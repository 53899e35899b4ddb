"""Finds the columns that hold images or describe them, and puts others in their place."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import Batch, column_name, objects
from jaxdata.core.blame import BadRow
from jaxdata.core.lists import depth_of, list_key
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.indices import Array

Path: TypeAlias = tuple[Any, ...]
# Batches of one row, each with that row's index.
Rows: TypeAlias = Iterable[tuple[int, Batch]]

_ROWS_TRIED = 16


def first_rows(source: Source) -> Rows:
    """Those of the first few rows that can be read."""
    for row in range(min(source.size, _ROWS_TRIED)):
        try:
            yield row, source.get(Request.direct([row]))
        except DataError as error:
            # A bad record comes again at its own step. Other trouble may pass, or hit one host.
            if error.record is None:
                raise


def paths_by_name(spec: Any) -> dict[str, Path]:
    leaves = jax.tree.leaves_with_path(spec, is_leaf=_is_struct)
    return {column_name(path): tuple(path) for path, _ in leaves}


def find_images(spec: Any, column: str) -> Path:
    """The pytree path of the encoded images."""
    found = {}
    for path, node in jax.tree.leaves_with_path(spec, is_leaf=_is_struct):
        leaf = unwrapped(node)
        if (leaf.dtype == object and len(leaf.shape) <= 1) or leaf.shape == (0,):
            found[column_name(path) if path else column] = path
        elif not path or column_name(path) == column:
            raise TypeError(
                f"Column {column!r} is {leaf.dtype}{list(leaf.shape)}, not one encoded image a "
                "row. Pixels need no decoding: crop them in the loader's transform."
            )
    if column not in found:
        raise KeyError(
            f"There is no column {column!r}. Set column= to the one that holds the images; those "
            f"with bytes or text are {list(found)}."
        )
    return tuple(found[column])


def selectable(path: Path) -> str:
    """The name by which `select` keeps a column. It looks only into dicts."""
    return column_name(list(takewhile(lambda step: hasattr(step, "key"), path)))


def _is_struct(node: Any) -> bool:
    """Whether `node` is the pair of columns in which Hugging Face keeps an image."""
    return isinstance(node, Mapping) and node.keys() == {"bytes", "path"}


def unwrapped(node: Any) -> Any:
    return node["bytes"] if _is_struct(node) else node


def node_at(tree: Any, path: Path) -> Any:
    for step in path:
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)  # noqa: B023
        tree = dict(children)[step,]
    return tree


def column_at(tree: Any, path: Path) -> Any:
    return unwrapped(node_at(tree, path))


def with_node(tree: Any, path: Path, new: Any) -> Any:
    old = node_at(tree, path)
    return jax.tree.map_with_path(
        lambda at, node: new if at == path else node, tree, is_leaf=lambda node: node is old
    )


def with_columns(
    tree: Any, paths: Sequence[Path], columns: Mapping[str, Any], keeps_lists: bool = True
) -> Any:
    """`tree` with named columns in place of those at `paths`, which lie in one dict.

    A tree that is one array becomes such a dict. Without `keeps_lists`, a list of dicts stays
    as columns in an example too, which it must if the new ones have another first axis.
    """
    if not paths[0]:
        return dict(columns)
    old = node_at(tree, paths[0][:-1])
    new = (
        copy.copy(old) if keeps_lists or not depth_of(old) else {str(k): v for k, v in old.items()}
    )
    for path in paths:
        if path[-1].key not in columns:
            del new[path[-1].key]
    depth = depth_of(old) if keeps_lists else 0
    new.update({list_key(name, depth): column for name, column in columns.items()})
    return with_node(tree, paths[0][:-1], new)


def is_list(value: Any) -> bool:
    # Empty lists that are read by themselves come as floats.
    is_array = isinstance(value, np.ndarray) and value.dtype != np.uint8
    return is_array or isinstance(value, list | tuple)


def is_ragged(leaf: Any) -> bool:
    """Whether the rows of a column of sequences differ in length, going by its spec."""
    return bool(leaf.shape == (0,) or (leaf.dtype == object and not leaf.shape))


def as_numbers(value: Any) -> Array:
    """Numbers in any nest of lists and object arrays, as one array."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(map(as_numbers, value))
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        raise ValueError(f"Expected numbers, not {type(value).__name__} {value!r:.40}.")
    return numbers


def as_bytes(value: Any) -> bytes:
    is_byte_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1
    if not (isinstance(value, bytes | bytearray | memoryview) or is_byte_array):
        raise ValueError(
            f"Expected the bytes of one image, not {type(value).__name__}. If the column holds "
            "paths, read the files with jd.files, and put them beside it with jd.zip."
        )
    return bytes(value)


def first_image(value: Any) -> bytes:
    """A row's image, or the first of its list."""
    if is_list(value) and not len(value):
        raise ValueError("The list of images is empty.")
    return as_bytes(unwrapped(value[0]) if is_list(value) else value)


def stacked(images: Array | list[Array]) -> Array:
    """The images of one row."""
    if isinstance(images, list) and len({image.shape for image in images}) > 1:
        return objects(map(np.array, images))
    return np.asarray(images)


@contextmanager
def naming(row: int, column: str) -> Iterator[None]:
    """Says which value an error is about."""
    try:
        yield
    except ValueError as error:
        raise BadRow(row, str(error), column) from error
