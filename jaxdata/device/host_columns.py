"""Takes the columns that stay on the host out of a batch, and puts them back."""

from typing import Any

import jax

from jaxdata.core.batches import Batch
from jaxdata.device.narrowing import stays_on_host

MASK = "row_mask"


def separate(batch: Batch) -> tuple[Batch, Batch]:
    """The columns for the devices, and the rest, or `None` if there is no rest."""
    if not any(stays_on_host(column.dtype) for column in jax.tree.leaves(batch)):
        return batch, None
    return _only(batch, on_host=False), _only(batch, on_host=True)


def _only(tree: Any, *, on_host: bool) -> Any:
    """Other columns leave their dict, and elsewhere become `None`."""

    def keep(node: Any) -> Any:
        if type(node) is not dict:
            return node if stays_on_host(node.dtype) == on_host else None
        kept = {name: _only(child, on_host=on_host) for name, child in node.items()}
        return {name: child for name, child in kept.items() if jax.tree.leaves(child)}

    return jax.tree.map(keep, tree, is_leaf=lambda node: type(node) is dict)


def rejoin(batch: Batch, host: Batch) -> Batch:
    """Undoes `separate`, on a batch that a transform may have changed."""

    def join(kept: Any, changed: Any) -> Any:
        if not jax.tree.leaves(kept):
            return changed
        if type(kept) is not dict or changed is None:
            return kept if changed is None else changed
        if type(changed) is not dict:
            raise ValueError
        return changed | {name: rejoin(changed.get(name), child) for name, child in kept.items()}

    if host is None or batch is None:
        return host if batch is None else batch
    try:
        return jax.tree.map(join, host, batch, is_leaf=lambda n: n is None or type(n) is dict)
    except ValueError:
        raise ValueError(
            "The batch has text, bytes or ragged columns, which go around transform, but what "
            "transform returned has no place for them. Return the same kind of container, or "
            "leave those columns out with select."
        ) from None


def with_mask(batch: Batch, mask: Any) -> Batch:
    """Adds the mask of a padded batch, if there is one."""
    if mask is None:
        return batch
    if not isinstance(batch, dict):
        return batch, mask
    if MASK in batch:
        raise ValueError(f'remainder="pad" adds a column {MASK!r}. Rename the one that is there.')
    return {**batch, MASK: mask}
