"""The `sharding` setting: how each column is split, and which rows this host therefore needs."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdata.core.batches import column_name
from jaxdata.indices import Indices
from jaxdata.runtime.jax_compat import get_mesh, single_device_sharding


class Layout:
    """A sharding for each column of a batch.

    Args:
        sharding: A `Sharding`, `PartitionSpec`, `Device` or `None`, or a pytree of them.
        lenient: Whether a column that the pytree leaves out is split by rows like the first.
    """

    def __init__(self, sharding: Any, *, lenient: bool = False) -> None:
        entries = jax.tree.leaves_with_path(sharding, is_leaf=_is_entry)
        if not entries:
            raise ValueError(f"sharding={sharding!r} holds no sharding.")
        named = [entry.mesh for _, entry in entries if isinstance(entry, NamedSharding)]
        mesh = named[0] if named else get_mesh()
        if mesh.empty:
            mesh = _default_mesh([entry for _, entry in entries])
        self._shardings = {_keys(path): _resolve(entry, mesh) for path, entry in entries}
        self.lenient = lenient
        self._rows: dict[int, Indices] = {}
        self.first = next(iter(self._shardings.values()))
        self.mesh: Any = self.first.mesh if isinstance(self.first, NamedSharding) else None
        self.devices: list[Any] = sorted(
            {device for each in self._shardings.values() for device in each.device_set},
            key=attrgetter("id"),
        )
        self.spans_hosts = len({device.process_index for device in self.devices}) > 1

    @property
    def replicated(self) -> Sharding:
        return self.first if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, path: Sequence[Any], rank: int, *, lenient: bool = False) -> Sharding:
        """The sharding of the column at `path`, whose batches have `rank` axes."""
        keys = _keys(path)
        for length in range(len(keys) + 1):
            if keys[:length] in self._shardings:
                return _for_rank(self._shardings[keys[:length]], rank)
        if lenient or self.lenient:
            return _for_rank(self.first, min(rank, 1))
        given = ["/".join(keys) for keys in self._shardings]
        raise ValueError(
            f"sharding has no entry for column {column_name(path)!r}, only for {given}. "
            "Add one, or leave the column out with select."
        )

    def sharding_if_named(self, path: Sequence[Any], rank: int) -> Sharding:
        """For an array that has no rows: its entry in a pytree of shardings, or else replicated."""
        keys = _keys(path)
        is_named = any(keys[: length + 1] in self._shardings for length in range(len(keys)))
        return self.sharding(path, rank) if is_named else self.replicated

    def check_entries(self, columns: Any) -> None:
        """Raises if an entry of the pytree of shardings is for none of these pytrees' columns."""
        paths = [_keys(path) for tree in columns for path, _ in jax.tree.leaves_with_path(tree)]
        for keys in self._shardings:
            if not any(path[: len(keys)] == keys for path in paths):
                raise ValueError(
                    f"sharding has an entry for {'/'.join(keys)!r}, but the columns on the devices "
                    f"are {sorted({'/'.join(path) for path in paths})}. Rename or remove it."
                )

    @property
    def row_parts(self) -> int:
        """A batch's height must be a multiple of this."""
        return math.lcm(*(_parts(each, 0)[0] for each in self._shardings.values()))

    def describe_row_parts(self) -> str:
        axes = {name for each in self._shardings.values() for name in _parts(each, 0)[1]}
        names = ", ".join(map(repr, sorted(axes)))
        return f"the {self.row_parts} devices of mesh {'axes' if len(axes) > 1 else 'axis'} {names}"

    def rows_by_host(self, height: int) -> dict[int, set[range]]:
        """For each process that has a device here, the runs of rows that its devices hold."""
        held: dict[int, set[range]] = {}
        device: Any
        for sharding in set(self._shardings.values()):
            for device, (rows,) in _for_rank(sharding, 1).devices_indices_map((height,)).items():
                held.setdefault(device.process_index, set()).add(range(height)[rows])
        return held

    def rows(self, height: int) -> Indices:
        """The rows that this host's devices hold of a batch of `height` rows, in order."""
        if height not in self._rows:
            needed = np.zeros(height, bool)
            for run in self.rows_by_host(height).get(jax.process_index(), ()):
                needed[run.start : run.stop] = True
            self._rows[height] = np.flatnonzero(needed)
        return self._rows[height]

    def host_shard(self) -> tuple[int, int]:
        """Which of how many equal, separate parts of each batch this host holds."""
        held = {
            host: frozenset(row for run in runs for row in run)
            for host, runs in self.rows_by_host(self.row_parts).items()
        }
        parts = sorted(set(held.values()), key=min)
        if any(len(part) * len(parts) != self.row_parts for part in parts):
            raise ValueError(
                "Under this sharding the hosts' rows overlap in part or differ in number, so no "
                "(index, count) describes them. Reorder the mesh's devices, or use jd.Loader."
            )
        return parts.index(held.get(jax.process_index(), parts[0])), len(parts)


def layout_of(sharding: Any, *, lenient: bool = False) -> Layout | None:
    """The layout that a `sharding` setting asks for, or `None` for numpy arrays."""
    on_host = isinstance(sharding, str) and sharding == "host"
    return None if on_host else Layout(sharding, lenient=lenient)


def check_divisible(sharding: Sharding, shape: Sequence[int], column: str) -> None:
    for axis, length in enumerate(shape):
        parts, names = _parts(sharding, axis)
        if length % parts:
            raise ValueError(
                f"Column {column!r} has shape {tuple(shape)}, whose axis {axis} cannot be split "
                f"over the {parts} devices of mesh axis {', '.join(map(repr, names))}. "
                "Pad that axis, or give the column a sharding of its own."
            )


def _is_entry(node: Any) -> bool:
    return node is None or isinstance(node, PartitionSpec)


def _keys(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(column_name([key]) for key in path)


def _axis_names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _parts(sharding: Sharding, axis: int) -> tuple[int, tuple[str, ...]]:
    """How many ways an array axis is split, and over which mesh axes."""
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec):
        return 1, ()
    names = _axis_names(sharding.spec[axis])
    return math.prod(sharding.mesh.shape[name] for name in names), names


def _default_mesh(entries: Sequence[Any]) -> Mesh:
    specs = [entry for entry in entries if isinstance(entry, PartitionSpec)]
    names = {name for spec in specs for entry in spec for name in _axis_names(entry)}
    if len(names) > 1:
        raise ValueError(
            f"The sharding names the mesh axes {sorted(names)}, but no mesh is in context. "
            "Pass NamedSharding(mesh, spec), or make the loader under jax.set_mesh(mesh)."
        )
    return Mesh(np.array(jax.devices()), tuple(names) or ("data",))


def _resolve(entry: Any, mesh: Any) -> Sharding:
    if entry is None:
        if len(mesh.axis_names) > 1:
            raise ValueError(
                f"The mesh has the axes {mesh.axis_names}, so say which one splits the rows, "
                f"as in sharding=jax.P({mesh.axis_names[0]!r})."
            )
        return NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
    if isinstance(entry, PartitionSpec):
        return NamedSharding(mesh, entry)
    if isinstance(entry, jax.Device):
        entry = single_device_sharding(entry)
    if isinstance(entry, Sharding):
        return entry
    raise TypeError(
        'sharding must be a Sharding, a PartitionSpec, a Device, a pytree of them, "host" or None, '
        f"not {entry!r}."
    )


def _for_rank(sharding: Sharding, rank: int) -> Sharding:
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:rank]))
    return sharding
