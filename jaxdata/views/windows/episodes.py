"""Where a column changes from one row to the next."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxdata.core.one_pass import one_pass
from jaxdata.core.source import Source
from jaxdata.core.view import Select
from jaxdata.indices import Indices
from jaxdata.views.kept import Home
from jaxdata.views.substitute import Substituting
from jaxdata.views.unnest.source import Unnested
from jaxdata.views.windows.source import Windows

# A pass reads a few thousand rows at a time, which is too few of one small column.
_ROWS_AS_ONE = 256


def borders_of(source: Source, within: str) -> Indices:
    """The first row of each run of equal values, and then the number of rows."""
    narrow = Select(source, [within])
    first, *others = jax.tree.leaves(narrow.spec)
    if others or first.shape:
        raise TypeError(
            f"within must name a column of one value a row, such as an episode's number, but "
            f"{within!r} is {'several columns' if others else f'{first.dtype}{list(first.shape)}'}."
        )
    beneath: Source = narrow
    while isinstance(beneath, Select | Substituting):
        beneath = beneath.child
    if isinstance(beneath, Unnested) and not beneath.columns:  # It is the id_column.
        return np.unique(beneath.starts)
    home = Home.of(narrow, "episodes", [])
    if not (found := home and home.read()):
        found = {"borders": np.concatenate([[0], *_changes(narrow, within), [source.size]])}
        if home:
            home.write(found)
    return np.asarray(found["borders"], np.int64)


def _changes(narrow: Source, within: str) -> Iterator[Indices]:
    count, last = 1 if narrow.may_draw else _ROWS_AS_ONE, None
    stretches = Windows(narrow, tuple(range(count)), np.array([0, narrow.size]), count, {})
    for request, batch in one_pass(stretches, f"Reading {within}"):
        start = request.indices.item(0) * count
        values = jax.tree.leaves(batch)[0].ravel()[: narrow.size - start]
        if start and values[0] != last:
            yield np.array([start])
        yield np.flatnonzero(values[1:] != values[:-1]) + (start + 1)
        last = values[-1]
