"""What one host keeps of one step of an `ArrayWriter`, as bytes.

A record is a little-endian u64 length, that many bytes of JSON, the pieces' raw values, and from
format 2 on a CRC-32 of all that. Nothing is pickled, so opening one runs no code.
"""

import base64
import io
import json
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.core.batches import column_name, from_list, is_plain_list, objects
from jaxdata.formats.npy import parse_npy
from jaxdata.indices import Array

FORMAT = 2
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


def encode(outputs: Any, mask: Any) -> tuple[dict[str, Any], bytes]:
    """The header and the record of this host's pieces of a step. The mask is the first column."""
    named = [
        (column_name(path), leaf if isinstance(leaf, jax.Array) else _host_array(leaf))
        for path, leaf in jax.tree.leaves_with_path(outputs, is_leaf=is_plain_list)
    ]
    if mask is not None and not isinstance(mask, jax.Array):
        mask = np.asarray(mask)
    if not named or (mask is not None and not mask.ndim):
        raise ValueError("write needs a pytree of arrays, and a mask with one flag for each row.")
    given = [*([] if mask is None else [("mask", mask)]), *named]
    for name, leaf in given:
        if not leaf.ndim:
            raise ValueError(f"Column {name!r} is a scalar. Every output needs a row per example.")
        if mask is not None and leaf.shape[1 : mask.ndim] != mask.shape[1:]:
            raise ValueError(
                f"Column {name!r} has the shape {leaf.shape}, and the mask {mask.shape}. Every "
                "output must start with the mask's axes. Give it those, or write it with a mask "
                "of its own to another ArrayWriter."
            )
    on_devices = [leaf for _, leaf in given if isinstance(leaf, jax.Array)]
    height = len(on_devices[0] if on_devices else given[0][1])
    if mask is None:
        given.insert(0, ("mask", np.ones(height, bool)))

    columns, values = [], []
    for name, leaf in given:
        pieces = []
        for starts, piece in _pieces(name, leaf, height, on_devices):
            pieces.append({"starts": starts, "shape": piece.shape})
            if piece.dtype == object:
                pieces[-1]["objects"] = [_to_json(name, value) for value in piece.flat]
            else:
                values.append(piece.tobytes())
        dtype = _name_of(leaf.dtype)
        columns.append({"name": name, "dtype": dtype, "shape": leaf.shape[1:], "pieces": pieces})
    header = {"format": FORMAT, "height": height, "tree": _outline(outputs), "columns": columns}
    text = json.dumps(header).encode()
    parts = [len(text).to_bytes(_LENGTH_BYTES, "little"), text, *values]
    return header, b"".join([*parts, _checksum(parts)])


def decode(records: Sequence[bytes]) -> tuple[dict[str, Any], list[Array]]:
    """From every host's record of a step: the first one's header, and each column's real rows.

    Raises a ValueError on a damaged record.
    """
    with _refusing():
        first = _header(records[0])[0]
        by_column = zip(*map(_stored_pieces, records), strict=True)
        mask, *outputs = (
            _assembled(column, first["height"], [piece for host in hosts for piece in host])
            for column, hosts in zip(first["columns"], by_column, strict=True)
        )
        left = iter(outputs)
        rebuild(first["tree"], left)
        if not outputs or list(left):
            raise ValueError("its columns are not those of its tree")
        return first, [column[mask.astype(bool)] for column in outputs]


def columns_of(header: dict[str, Any]) -> list[str]:
    """The name, dtype and row shape of each output."""
    mask, *outputs = header["columns"]
    masked = len(mask["shape"])
    return [f"{each['name']}: {each['dtype']}{list(each['shape'][masked:])}" for each in outputs]


def rows_in(header: dict[str, Any]) -> int:
    """The rows of a step, on all hosts, with padding: one for each flag of its mask."""
    return _count([header["height"], *header["columns"][0]["shape"]])


def height_of(record: bytes) -> int:
    """`rows_in` for a record. Raises a ValueError on a damaged header."""
    with _refusing():
        return rows_in(_header(record)[0])


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RuntimeError,
        StopIteration,
    ) as error:
        raise ValueError(f"its header is damaged ({error!r})") from error


def _checksum(parts: Iterable[Any]) -> bytes:
    from zlib_ng import zlib_ng

    checksum = 0
    for part in parts:
        checksum = zlib_ng.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _stored_pieces(record: bytes) -> list[list[tuple[list[int], Array]]]:
    """For each column, what `_pieces` gave when the record was written."""
    header, offset = _header(record)
    content = memoryview(record)
    if header["format"] > 1:
        content = content[:-_CHECKSUM_BYTES]
        if _checksum([content]) != record[-_CHECKSUM_BYTES:]:
            raise ValueError("it does not match its checksum")
    columns: list[list[tuple[list[int], Array]]] = []
    for column in header["columns"]:
        columns.append([])
        dtype = jnp.dtype(column["dtype"])
        if column["dtype"] != _name_of(dtype) or not dtype.itemsize:
            raise ValueError(f"no column has the dtype {column['dtype']!r}")
        for piece in column["pieces"]:
            if dtype.hasobject:
                values = objects(map(_from_json, piece["objects"]))
            else:
                values = np.frombuffer(content, dtype, _count(piece["shape"]), offset)
                offset += values.nbytes
            columns[-1].append((piece["starts"], values.reshape(piece["shape"])))
    if offset != len(content):
        raise ValueError("its length is not as its header says")
    return columns


def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else dtype.str


def _count(shape: Any) -> int:
    return math.prod(map(operator.index, shape))


def _assembled(column: Any, height: int, pieces: Sequence[tuple[list[int], Array]]) -> Array:
    shape = (height, *column["shape"])
    problem = f"the pieces of column {column['name']!r} do not fill it"
    if sum(values.size for _, values in pieces) < _count(shape):
        raise ValueError(problem)
    whole, filled = np.empty(shape, jnp.dtype(column["dtype"])), np.zeros(shape, bool)
    for starts, values in pieces:
        place = tuple(slice(at, at + n) for at, n in zip(starts, values.shape, strict=True))
        whole[place], filled[place] = values, True
    if not filled.all():
        raise ValueError(problem)
    return whole


def rebuild(outline: Any, columns: Iterator[Array]) -> Any:
    """The pytree that a header's "tree" describes. Named tuples come back as plain ones."""
    if outline is None or outline == "array":
        return outline and next(columns)
    [(kind, children)] = outline.items()
    if kind == "dict":
        return {_key(key): rebuild(child, columns) for key, child in children}
    return {"list": list, "tuple": tuple}[kind](rebuild(child, columns) for child in children)


def _key(stored: Any) -> Any:
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored


def structure_of(outputs: Any) -> Any:
    return jax.tree.structure(outputs, is_leaf=is_plain_list)


def _host_array(leaf: Any) -> Array:
    array = np.asarray(from_list(leaf))
    if array.dtype.names:
        raise TypeError(f"ArrayWriter takes no structured dtype. Split {array.dtype} into columns.")
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _outline(node: Any) -> Any:
    if node is None:
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if is_plain_list(node) or (children and not children[0][0]):
        return "array"
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": list(map(_outline, node))}
    keys = [getattr(path[0], "key", column_name(path)) for path, _ in children]
    return {
        "dict": [[key, _outline(child)] for key, (_, child) in zip(keys, children, strict=True)]
    }


def _header(record: bytes) -> tuple[dict[str, Any], int]:
    end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    header = json.loads(record[_LENGTH_BYTES:end])
    if header["format"] not in range(1, FORMAT + 1):
        raise ValueError(f"it has format {header['format']}, and this jaxdata reads up to {FORMAT}")
    return header, end


def _pieces(
    name: str, leaf: Any, height: int, on_devices: Sequence[jax.Array]
) -> Iterator[tuple[list[int], Array]]:
    """The parts of a column that this host keeps, each with its corner in the whole."""
    if isinstance(leaf, jax.Array) and len(leaf) == height:
        for shard in leaf.addressable_shards:
            if shard.replica_id == 0:
                yield [axis.start or 0 for axis in shard.index], jax.device_get(shard.data)
        return
    # A column on the host has all the rows, or those that this host holds of some other column.
    choices = [] if isinstance(leaf, jax.Array) else [[range(height)], *map(_own_runs, on_devices)]
    runs = next((runs for runs in choices if sum(map(len, runs)) == len(leaf)), None)
    if runs is None:
        raise ValueError(
            f"Column {name!r} has {len(leaf)} rows, and the step has {height}. A column needs a "
            "row for each example. One on the host may have this host's rows instead, if the mask "
            "or another column is sharded as the batch was."
        )
    taken = 0
    for run in runs:
        yield [run.start] + [0] * (leaf.ndim - 1), leaf[taken : (taken := taken + len(run))]


def _own_runs(array: jax.Array) -> list[range]:
    runs = {range(len(array))[shard.index[0]] for shard in array.addressable_shards}
    return sorted(runs, key=lambda run: run.start)


def _to_json(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [_to_json(name, item) for item in value]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(stream := io.BytesIO(), value)
        return {"npy": base64.b64encode(stream.getvalue()).decode()}
    raise TypeError(
        f"Column {name!r} holds a {type(value).__name__}. "
        "ArrayWriter keeps numbers, text, bytes, arrays and lists of them."
    )


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    [(kind, text)] = value.items()
    content = base64.b64decode(text)
    return content if kind == "bytes" else parse_npy(content)[()]
