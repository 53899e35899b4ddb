"""Newer JAX's calls for releases back to 0.7.2, and what JAX tells only in private or in part."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, Sharding


def _first_of(*names: str) -> Any:
    """The first of these that JAX has. Later ones are not touched, since they may warn."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        with contextlib.suppress(AttributeError):
            return getattr(importlib.import_module(module), attribute)
    raise ImportError(f"JAX {jax.__version__} has no {names[0]}. Upgrade jaxdata.")


enable_x64: Callable[[bool], Any] = _first_of("jax.enable_x64", "jax.experimental.enable_x64")
get_mesh: Callable[[], Mesh] = _first_of("jax.sharding.get_mesh", "jax._src.mesh.get_concrete_mesh")
single_device_sharding: Callable[[Any], Sharding] = _first_of(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)
# Older releases take no `None` for a mesh.
_NO_MESH: Any = None if jax.__version_info__ >= (0, 10, 2) else Mesh(np.empty((), object), ())


def set_mesh(mesh: Mesh | None) -> Any:
    """`jax.set_mesh`. With `None`, it hides the caller's mesh."""
    return jax.set_mesh(_NO_MESH if mesh is None else mesh)


def x64_enabled() -> bool:
    """Ask on the caller's thread: a `jax.enable_x64` context holds on no other."""
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def put_quickly(
    kind: Any, sharding: Any, arrays: Iterable[Sequence[Any]], devices: Sequence[Any]
) -> list[jax.Array] | None:
    """Global arrays of one type, each from a piece for each device, or `None` if JAX has changed.

    This call, which `device_put` ends in, is three times quicker than that.
    """
    try:
        put = sys.modules["jaxlib.xla_client"].batched_device_put
        return [put(kind, sharding, pieces, devices, enable_x64=True) for pieces in arrays]
    except (LookupError, AttributeError, TypeError, ValueError):
        return None


def backends_started() -> bool:
    """If JAX's inside has changed, assume that they have."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", True))


def coordinator_port() -> int | None:
    """JAX has no public way to ask. Without this one, the process counts as alone."""
    with contextlib.suppress(AttributeError, ValueError):
        address = jax._src.distributed.global_state.coordinator_address
        if address and jax.distributed.is_initialized():
            return int(address.rpartition(":")[2])
    return None


def memory_stats(device: Any) -> dict[str, int]:
    """Empty for CPU devices, and for those that are not PjRt's, which raise."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return device.memory_stats() or {}
    return {}
