"""Names columns by text, for views that find them by name or add others beside them.

JAX sorts a dict's keys, so it refuses one that has both 0 and "0_mask".
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxdata.core.batches import Batch, column_name
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View


def names_without_text(spec: Any) -> Iterator[str]:
    """The full names of the columns and groups to which a key leads that is no text, such as 0."""
    for path, _ in jax.tree.leaves_with_path(spec):
        while not all(isinstance(getattr(step, "key", ""), str) for step in path):
            yield column_name(path)
            path = path[:-1]


def with_text_keys(source: Source, names: Iterable[str]) -> Source:
    """The source, or if it names one of these columns by a number, its rows with text for keys."""
    is_dict = source.size and isinstance(source.spec, Mapping)
    needs_text = is_dict and not set(names).isdisjoint(names_without_text(source.spec))
    return TextKeys([source]) if needs_text else source


class TextKeys(View):
    """The child's rows, with "0" for the key 0."""

    def key(self) -> tuple[Any, ...]:
        return ("text-keys-1",)

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        return _rekeyed(batches[0])


def _rekeyed(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    return {key if isinstance(key, str) else str(key): _rekeyed(node[key]) for key in node}
