"""Newer JAX's calls, for releases back to 0.7.2. Every workaround for an old JAX belongs here."""

import contextlib
import importlib
from collections.abc import Callable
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
