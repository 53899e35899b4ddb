"""The view whose rows are windows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdata.core.batches import Batch, nested
from jaxdata.core.pieces import Pieces
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected, selected_names
from jaxdata.core.source import Origin, Source
from jaxdata.core.view import Route, Select, View
from jaxdata.indices import Indices, place_of, runs_at, starts_of
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.unnest.source import sharing_episodes
from jaxdata.views.windows.frames import Frames, Places

Offsets: TypeAlias = tuple[int, ...]
# The offsets of all columns, or those of each by its full name. `None` adds no axis.
ColumnOffsets: TypeAlias = Offsets | dict[str, Offsets | None]

_MOST_FRAMES_AHEAD = 1 << 22
# A piece is this many times as long as what it needs of its neighbours. Saved states depend on it.
_PIECE_TO_OVERLAP = 4


def _reach_of(offsets: ColumnOffsets) -> Offsets:
    """The offsets of the frames that a window holds in any column."""
    if isinstance(offsets, tuple):
        return offsets
    return tuple(sorted({offset for each in offsets.values() for offset in each or (0,)}))


class Windows(View):
    """Windows at every `stride` rows of each episode.

    Args:
        borders: Each episode's first row, and then the child's size. It rises strictly.
        masks: The offsets of each mask, by its path. `None` drops the windows that need one.
    """

    def __init__(
        self,
        child: Source,
        offsets: ColumnOffsets,
        borders: Indices,
        stride: int,
        masks: dict[tuple[Any, ...], Offsets] | None,
    ) -> None:
        self.offsets, self.borders, self.stride = offsets, borders, stride
        self.masks, self.repeats_edges = masks or {}, masks is not None
        self.reach = _reach_of(offsets)
        # How many rows of an episode come before its first anchor, and must follow its last.
        self.margins = (0, 0) if self.repeats_edges else (-min(0, *self.reach), max(0, *self.reach))
        self.starts = borders  # each episode's first window
        if stride > 1 or any(self.margins):
            counts = np.diff(borders)
            counts += stride - 1 - sum(self.margins)
            counts //= stride
            self.starts = starts_of(counts.clip(0, out=counts))
        super().__init__([child], self.starts[-1])

    def key(self) -> tuple[Any, ...]:
        return "windows-1", self.offsets, list(self.masks.items()), self.row_key()

    def row_key(self) -> Any:
        return [self.borders, self.margins, self.stride]

    def _places(self, indices: Indices) -> Places:
        if len(self.borders) == 2 and not self.repeats_edges:
            return Places(indices * self.stride + self.margins[0])
        episodes = runs_at(self.starts, indices)
        firsts = self.borders[episodes]
        anchors = (indices - self.starts[episodes]) * self.stride + firsts + self.margins[0]
        bounds = (firsts, self.borders[episodes + 1] - 1) if self.repeats_edges else None
        return Places(anchors, bounds)

    def route(self, indices: Indices) -> list[Route]:
        """Only where each window lies, which is all that an order needs."""
        return [Route(self._places(indices).anchors)]

    @cached_property
    def _groups(self) -> list[Frames]:
        if isinstance(self.offsets, tuple):
            return [Frames(self.child, self.offsets)]
        names: dict[Offsets | None, list[str]] = {}
        for name, offsets in self.offsets.items():
            names.setdefault(offsets, []).append(name)
        with sharing_episodes():
            return [Frames(Select(self.child, each), offsets) for offsets, each in names.items()]

    def read(self, request: Request) -> Batch:
        places = self._places(request.indices)
        masks = [places.mask(np.array(offsets)) for offsets in self.masks.values()]
        return self._joined([group.read(request, places) for group in self._groups], masks)

    def example(self, index: int) -> Any:
        if not self.repeats_edges and isinstance(self.offsets, tuple):
            episode, number = place_of(self.starts, index)
            anchor = self.borders.item(episode) + self.margins[0] + number * self.stride
            if (window := self._groups[0].example(anchor)) is not None:
                return window
        return super().example(index)

    def _joined(self, groups: list[Any], masks: list[Any]) -> Any:
        return reduce(_merged, [*groups, nested(self.masks, masks)] if masks else groups)

    def prefetch(self, request: Request) -> None:
        places = self._places(request.indices)
        for group in self._groups:
            group.prefetch(request, places)

    @cached_property
    def lookahead(self) -> int:  # type: ignore[override]
        rows = -(-self.child.lookahead * self.size // self.child.size)
        return min(rows, _MOST_FRAMES_AHEAD // len(self.reach) + 1)

    @cached_property
    def pieces(self) -> Pieces:
        """Longer than the child's, since windows at a piece's ends read the blocks beside it."""
        beneath = self.pieces_beneath()
        span = max(self.reach) - min(self.reach)
        blocks, rows = beneath.blocks, self.child.size
        if (episodes := len(self.borders) - 1) > 1:
            beneath = replace(beneath, episode_bytes=blocks.nbytes // episodes)
        if beneath.rows is not None or not blocks.nbytes:
            return beneath
        cuts, sides = blocks.starts, (min(self.reach) < 0) + (max(self.reach) > 0)
        # In windows, how far a piece reads into its neighbours: the span, and a block on each side.
        overlap = -(-span * self.size // rows) + sides * self.size // (len(cuts) - 1)
        is_kept = np.diff(cuts // max(_PIECE_TO_OVERLAP * overlap, 1), prepend=-1) > 0
        is_kept |= self.starts[self.starts.searchsorted(cuts)] == cuts  # between episodes
        blocks = replace(blocks, starts=np.union1d(cuts[is_kept], blocks.file_starts))
        span_bytes = max(beneath.span_bytes, span * blocks.nbytes // rows)
        return replace(beneath, blocks=blocks, span_bytes=span_bytes)

    def origins(self, request: Request) -> list[list[Origin]]:
        frames = self._places(request.indices).frames(np.array(self.reach))
        found = iter(self.child.origins(Frames(self.child, self.reach).part(request, frames)))
        return [[origin for _ in self.reach for origin in next(found)] for _ in frames]

    @cached_property
    def spec(self) -> Any:
        def of_group(group: Frames) -> Any:
            axis = group.offsets.shape if group.has_axis else ()
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct((*axis, *leaf.shape), leaf.dtype),
                group.source.spec,
            )

        masks = [jax.ShapeDtypeStruct((len(each),), bool) for each in self.masks.values()]
        return self._joined(list(map(of_group, self._groups)), masks)

    def select_columns(self, columns: Sequence[str]) -> Source:
        names, offsets = selected_names(self.child.spec, columns), self.offsets
        twin = self.with_children([Select(self.child, names)] if names else self.children)
        twin.offsets = {
            name: offsets if isinstance(offsets, tuple) else offsets[name] for name in names
        }
        twin.masks = {path: each for path, each in self.masks.items() if is_selected(path, columns)}
        return twin

    def describe(self) -> str:
        return f"{self.child.describe()}.windows"


def _merged(tree: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    return {**tree, **{k: _merged(tree[k], v) if k in tree else v for k, v in other.items()}}
