"""Running a step on any mesh, and one example at a time."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jaxdata.augment.checks import unguarded

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_any_mesh(step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs `step` under Auto axes. Its results' rows are split as those of its arguments are."""

    @functools.wraps(step)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        shardings = [jax.typeof(array).sharding for array in arrays.values()]
        explicit = [sharding for sharding in shardings if sharding.mesh.explicit_axes]
        if not explicit:
            return step(*args, **kwargs)

        def run(arrays: dict[int, jax.Array]) -> _Result:
            args, kwargs = jax.tree.unflatten(tree, map(arrays.get, range(len(leaves)), leaves))
            return step(*args, **kwargs)

        mesh = explicit[0].mesh
        rows = next((each.spec[0] for each in explicit if any(each.spec[:1])), None)
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=jax.P(rows))
            return cast(_Result, auto(arrays))

    return unguarded(call)


def each_example(function: Callable[..., Any], *columns: Any) -> Any:
    """`jax.vmap(function)(*columns)`, for a function that branches.

    Under `vmap`, every example runs every branch. So each device loops over its own rows, and
    runs only what they drew. A GPU would wait for the host at every branch, so it keeps `vmap`.
    """

    def loop(*rows: Any) -> Any:
        return jax.lax.map(lambda example: function(*example), rows)

    def on_own_rows(*rows: Any) -> Any:
        batched = jax.vmap(function)
        return jax.lax.platform_dependent(*rows, cuda=batched, rocm=batched, default=loop)

    # Left to the compiler, every device would fetch the whole batch and loop over all of it.
    leaves = jax.tree.leaves(columns)
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(leaf).sharding.mesh for leaf in leaves),
    ]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    axes, count = [], len(leaves[0])
    for axis in mesh.auto_axes:
        if mesh.shape[axis] > 1 and count % mesh.shape[axis] == 0:
            axes.append(axis)
            count //= mesh.shape[axis]
    if not axes or mesh.manual_axes:
        return on_own_rows(*columns)
    rows = jax.P(tuple(axes))
    split = jax.shard_map(
        on_own_rows,
        mesh=mesh,
        in_specs=rows,
        out_specs=rows,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )
    return split(*columns)
