"""Takes the columns that stay on the host out of a batch, and puts them back."""

import logging
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxdata.core.batches import Batch, column_name
from jaxdata.device.narrowing import stays_on_host

MASK = "row_mask"
_VALUES_LOOKED_AT = 1024

_log = logging.getLogger("jaxdata")


def warn_of_numbers_on_host(batch: Batch) -> None:
    """Decimals, records and numbers among text look as if they would reach the devices."""
    for path, column in jax.tree.leaves_with_path(batch):
        kinds = set(map(type, column.flat[:_VALUES_LOOKED_AT])) if column.dtype == object else ()
        if column.dtype.names or any(issubclass(kind, numbers.Number) for kind in kinds):
            _log.warning(
                "Column %r holds %s, so its numbers stay on the host. To train on them, make "
                "plain arrays of them in map_batch, as with astype(float).",
                column_name(path),
                " and ".join(sorted(kind.__name__ for kind in kinds)) or "records",
            )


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


@contextmanager
def hidden_from_transform(host: Batch) -> Iterator[None]:
    """Explains the error of a transform that reaches for one of these columns."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        paths = [path for path, _ in jax.tree.leaves_with_path(host)]
        if isinstance(error, KeyError):
            paths = [p for p in paths if any((getattr(s, "key", s),) == error.args for s in p)]
        if not (paths and (isinstance(error, KeyError) or "None" in str(error))):
            raise
        raise TypeError(
            f"transform runs on the devices, so it does not get {list(map(column_name, paths))}: "
            "text, bytes, dates and ragged rows stay on the host. Turn them into arrays before "
            "the loader, with encode for names, decode_images for pictures, or else a map."
        ) from error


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
