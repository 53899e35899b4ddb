"""What `concat` and `mix` share: checks that datasets fit together, and reading many as one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata.core.batches import column_name
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.indices import Indices, starts_of
from jaxdata.rendering import first_few


class Merged(NamedTuple):
    """One source that reads the rows of several, which is quicker than asking each for a few.

    Attributes:
        views: For each of them, the views that only choose rows of a part of `whole`.
        starts: For each of them, where that part starts.
    """

    whole: Source
    views: list[list[View]]
    starts: Indices

    def indices(self, number: int, indices: Indices) -> Indices:
        """What the rows of one of the sources are called in `whole`."""
        for view in self.views[number]:
            [(indices, _, _)] = view.route(indices)
        shifted: Indices = indices + self.starts[number]
        return shifted

    def stays_streaming(self, streams: int) -> bool:
        return all(view.stays_streaming(streams) for chain in self.views for view in chain)


def merge(sources: Sequence[Source], *, through_views: bool = True) -> Merged | None:
    chains, bases = [], []
    for source in sources:
        chains.append(list[View]())
        while through_views and isinstance(source, View) and _only_chooses_rows(source):
            chains[-1].append(source)
            source = source.child
        bases.append(source)
    first, *others = distinct = list(dict.fromkeys(bases))
    if any(base.random_steps or type(base) is not type(first) for base in distinct):
        return None
    whole = first.merged(others) if others else first
    if whole is None or whole.mixture:
        return None
    starts = dict(zip(distinct, starts_of([base.size for base in distinct]), strict=False))
    return Merged(whole, chains, np.array([starts[base] for base in bases]))


def _only_chooses_rows(view: View) -> bool:
    is_fixed = not (view.mixture or view.random_steps)
    return view.is_built_in and view.passes_rows and len(view.children) == 1 and is_fixed


def check_same_columns(
    children: Sequence[Source],
    names: Sequence[str] | None = None,
    *,
    any_length: bool,
    any_shape: bool = False,
) -> None:
    """Raises for the first column that differs, unless only in a way that is allowed."""

    def show(leaf: Any) -> str:
        return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"

    def alike(ours: Any, theirs: Any) -> bool:
        if ours is None or theirs is None or ours.dtype != theirs.dtype:
            return False
        is_free = any_shape or (any_length and ours.ndim == 1)
        return bool(ours.shape == theirs.shape or (is_free and ours.ndim == theirs.ndim))

    described = [
        (title, _columns(child)) for title, child in _titled(children, names) if child.size
    ]
    for title, found in described[1:]:
        first, expected = described[0]
        for name in sorted(expected.keys() | found.keys()):
            if not alike(expected.get(name), found.get(name)):
                raise ValueError(
                    f"Column {name!r} is {show(expected.get(name))} in {first} and "
                    f"{show(found.get(name))} in {title}. "
                    "Make them agree with select or map."
                )


def common_classes(
    children: Sequence[Source], names: Sequence[str] | None = None
) -> tuple[str, ...] | None:
    """The class names of all, if all have them. Raises if one label would have two names."""
    lists = [(*pair, own) for pair in _titled(children, names) for own in _class_lists(pair[1])]
    if not lists:
        return children[0].classes
    owner, _, fullest = max(lists, key=lambda entry: len(entry[2]))
    for title, child, classes in lists:
        for label in (n for n, name in enumerate(classes) if name != fullest[n]):
            if not _may_hold_labels(child):
                return None
            raise ValueError(
                f"Label {label} is {fullest[label]!r} in {owner} and {classes[label]!r} in "
                f"{title}, whose classes are {first_few(classes)}. Number them alike: pass "
                "both the same classes=, or renumber one in a map and name the result with "
                "with_classes(names). If the labels are meant to differ, drop the names with "
                "with_classes(None)."
            )
    return fullest if all(child.classes for child in children if child.size) else None


def _titled(children: Sequence[Source], names: Sequence[str] | None) -> list[tuple[str, Source]]:
    """Each child, after what an error calls it."""
    labels = names or range(len(children))
    return [(f"dataset {label!r}", child) for label, child in zip(labels, children, strict=True)]


def _class_lists(source: Source) -> Iterator[tuple[str, ...]]:
    """Its class names, or if only some of its parts have any, theirs."""
    if source.size and source.classes:
        yield source.classes
    elif source.size and not isinstance(source, Named):
        for child in source.children:
            yield from _class_lists(child)


def _columns(source: Source) -> dict[str, Any]:
    return {column_name(path): leaf for path, leaf in jax.tree.leaves_with_path(source.spec)}


def _may_hold_labels(source: Source) -> bool:
    """Whether it has more than pictures, encoded or not."""
    return any(
        "label" in name or "mask" in name or not (leaf.dtype == object or leaf.ndim == 3)
        for name, leaf in _columns(source).items()
    )


class Named(View):
    """The child's rows, with other class names."""

    def __init__(self, child: Source, classes: Sequence[str] | None) -> None:
        super().__init__([child])
        if isinstance(classes, str):
            raise TypeError(f"with_classes takes a list of names or None, not {classes!r}.")
        self.classes = None if classes is None else tuple(classes)

    def key(self) -> tuple[Any, ...]:
        return ("with_classes-1",)
