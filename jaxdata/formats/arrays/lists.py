"""Whether a list that `from_arrays` is given holds a column's rows, or several columns."""

from collections.abc import Callable
from typing import Any

import jax

from jaxdata.core.batches import is_plain_list

_MOST_LISTED_COLUMNS = 4


def refuse_examples(tree: Any) -> None:
    is_listed = isinstance(tree, list) and not is_plain_list(tree)
    if is_listed and (len(tree) > _MOST_LISTED_COLUMNS or isinstance(tree[0], dict | tuple)):
        raise TypeError(
            f"This list of {len(tree)} looks like examples, which go to jd.from_source. "
            "If they are columns, pass them as a tuple."
        )


def is_list_of_arrays(node: Any) -> bool:
    return type(node) is list and all(getattr(item, "shape", ()) for item in node)


def column_test(tree: Any) -> Callable[[Any], bool]:
    """The test for those lists in `tree` that are one column each."""

    def may_be_rows(node: Any) -> bool:
        return node is not tree and is_list_of_arrays(node)

    # How many rows the columns have that leave no doubt.
    sizes = set[int]()
    for leaf in jax.tree.leaves(tree, is_leaf=lambda n: is_plain_list(n) or may_be_rows(n)):
        if not isinstance(leaf, list):
            sizes.update(getattr(leaf, "shape", ())[:1])
        elif is_plain_list(leaf) or len(_lengths_in(leaf)) > 1:
            sizes.add(len(leaf))
    return lambda node: is_plain_list(node) or (may_be_rows(node) and _are_rows(node, sizes))


def _lengths_in(arrays: list[Any]) -> set[int]:
    return {array.shape[0] for array in arrays}


def _are_rows(arrays: list[Any], sizes: set[int]) -> bool:
    lengths = _lengths_in(arrays)
    if len(lengths) > 1 or (sizes and lengths.isdisjoint(sizes)):
        return True
    return len(arrays) > _MOST_LISTED_COLUMNS and (not sizes or len(arrays) in sizes)
