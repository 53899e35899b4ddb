"""`windows`: each row with its neighbours, on a new axis.

A window's *frames* are the child's rows in it, and its *anchor* is the row at offset 0. An
*episode* is a run of rows that no window leaves.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jaxdata.core.selection import Selection, selected_names
from jaxdata.core.source import ENDLESS, Source, source_of
from jaxdata.core.view import View
from jaxdata.errors import one_of, whole_number
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.subset import draws_rows
from jaxdata.views.text_keys import names_without_text, with_text_keys
from jaxdata.views.windows.episodes import borders_of
from jaxdata.views.windows.source import ColumnOffsets, Offsets, Windows

_FARTHEST = 1 << 48


def windows(
    dataset: Dataset,
    offsets: Iterable[int] | Mapping[str, Iterable[int]],
    *,
    within: str | None = None,
    edge: Literal["drop", "repeat"] = "drop",
    stride: int = 1,
) -> Dataset:
    """A dataset whose rows each hold the rows at i + `offsets`, on a new first axis.

    All of a window's rows get the same draws from the random steps before it, such as one crop.
    Windows overlap, so split a dataset before this call. Mix or sample after it.

    Args:
        dataset: Rows in order, such as a series or the steps that `Dataset.unnest` gives.
        offsets: Integers for all columns, as `range(8)` or `[-1, 0]`, or a dict of them by column.
            Columns that a dict leaves out come from row i, with no new axis.
        within: A column, such as an episode's number. No window crosses a change in it.
            Without it, steps from `unnest` keep to the row that they came from.
        edge: "drop" leaves out windows that do not fit. "repeat" keeps them, with the nearest row
            in place of each one that is missing, and adds `<column>_mask`, which is False there.
        stride: The distance from one i to the next.

    Examples:
        >>> jd.windows(jd.from_arrays(np.arange(5)), range(3)).to_numpy().tolist()
        [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
        >>> steps = jd.from_arrays({"episode": [0, 0, 1, 1, 1], "action": [1, 2, 3, 4, 5]})
        >>> chunks = jd.windows(steps, {"action": range(3)}, within="episode", edge="repeat")
        >>> chunks[0]["action"].tolist(), chunks[0]["action_mask"].tolist()
        ([1, 2, 2], [True, True, False])
    """
    one_of("edge", edge, "drop", "repeat")
    stride = min(whole_number("stride", stride, 1), _FARTHEST)
    if not isinstance(within, str | None):
        raise TypeError(f'within takes the name of a column, such as "episode", not {within!r}.')
    source = source_of(dataset)
    if has_unrelated_neighbours(source):
        raise ValueError(
            "The neighbouring rows of a mix or a sample are unrelated. "
            "Apply windows to each dataset before you mix or sample it."
        )
    if not source.size:
        raise ValueError("The dataset has no rows, so no window fits.")
    spec = source.spec
    is_by_column = isinstance(offsets, Mapping)
    if not isinstance(spec, Mapping) and (is_by_column or within is not None or edge == "repeat"):
        raise TypeError(
            'within, edge="repeat" and offsets by column need examples that are dicts. '
            'Make some with jd.zip({"x": dataset}).'
        )
    if is_by_column:
        source = with_text_keys(source, names_without_text(spec))
    elif within is not None or edge == "repeat":
        source = with_text_keys(source, [*map(str, spec), *filter(None, [within])])
    spec = source.spec
    by_column: ColumnOffsets
    if isinstance(offsets, Mapping):
        by_column, named = _by_column(spec, offsets)
    else:
        by_column = _checked("offsets", offsets)
        named = {(name,): by_column for name in spec} if edge == "repeat" else {}
    masks = {_mask_path(spec, p): each for p, each in named.items()} if edge == "repeat" else None
    borders = borders_of(source, within)
    view = Windows(source, by_column, borders, stride, masks)
    if not view.size:
        unnamed = "the dataset" if len(borders) == 2 else "the longest episode"
        holder = unnamed if within is None else f"the longest episode by {within!r}"
        raise ValueError(
            f"The offsets need {sum(view.margins) + 1:,} rows, from {-view.margins[0]} to "
            f"{view.margins[1]}, but {holder} has {np.diff(borders).max():,}. "
            'Use a shorter window, or edge="repeat".'
        )
    return SourceDataset(view)


def has_unrelated_neighbours(source: Source) -> bool:
    """Whether its rows are those of a mix or a sample. The steps of mixed episodes are not."""
    if source.mixture or source.size == ENDLESS or draws_rows(source):
        return True
    keeps_rows = isinstance(source, View) and (source.passes_rows or source.is_rowwise)
    return keeps_rows and any(map(has_unrelated_neighbours, source.children))


def _checked(name: str, offsets: Any) -> Offsets:
    is_list = np.iterable(offsets) and not isinstance(offsets, str | bytes | set)
    if not (is_list and (listed := list(offsets))):
        raise TypeError(
            f"{name} must be one or more integers, as range(8) or [-1, 0], not {offsets!r}."
        )
    checked = tuple(whole_number(f"Each of {name}", each, -_FARTHEST) for each in listed)
    if max(checked) > _FARTHEST:
        raise ValueError(f"Each of {name} must be at most {_FARTHEST}, not {max(checked)}.")
    return checked


def _by_column(
    spec: Any, offsets: Mapping[str, Any]
) -> tuple[ColumnOffsets, dict[tuple[Any, ...], Offsets]]:
    """The offsets of each column, and of each named path. The longest path counts."""
    if not offsets or not all(isinstance(name, str) or str(name) in spec for name in offsets):
        raise TypeError(f'offsets must name columns, as {{"action": range(8)}}, not {offsets!r}.')
    offsets = {str(name): each for name, each in offsets.items()}
    by_column: dict[str, Offsets | None] = dict.fromkeys(selected_names(spec, list(map(str, spec))))
    named = {}
    for name in sorted(offsets, key=len):
        selection = Selection([name], spec)
        named[selection.paths[0]] = checked = _checked(f"offsets[{name!r}]", offsets[name])
        by_column |= dict.fromkeys(selected_names(spec, selection), checked)
    return by_column, named


def _mask_path(spec: Any, path: tuple[Any, ...]) -> tuple[Any, ...]:
    for name in path[:-1]:
        spec = spec[name]
    if (mask := f"{path[-1]}_mask") in spec:
        raise ValueError(
            f'edge="repeat" adds {"/".join([*path[:-1], mask])!r}, and there is such a column '
            "already. Rename it in a map, or leave it out with select."
        )
    return *path[:-1], mask
