"""What masks and boxes share: they describe an image, and must go where its pixels go."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from jaxdata.core.batches import Batch, objects
from jaxdata.core.collate import collate
from jaxdata.core.request import Request
from jaxdata.formats.images.cache import PixelCache
from jaxdata.formats.images.columns import Path, paths_by_name
from jaxdata.formats.images.cutter import Geometry
from jaxdata.formats.images.outputs import Output
from jaxdata.indices import Array


@dataclass(frozen=True)
class Annotation(ABC):
    """A column that follows the crops.

    Attributes:
        paths: The columns that it is read from, which lie in one dict.
        stem: The key that its result has there.
        is_turned: Whether it describes the image as stored, and so needs the image's EXIF turn.
    """

    name: str
    paths: tuple[Path, ...]
    stem: str
    is_turned: bool
    is_ragged: bool
    suffixes: ClassVar[tuple[str, ...]] = ("",)

    @abstractmethod
    def follow(
        self,
        batch: Batch,
        images: Sequence[Geometry],
        outputs: Sequence[Output],
        cache: PixelCache | None,
    ) -> list[list[Array]]:
        """For each of `names`, the values of every row."""

    def names(self, outputs: Sequence[Output]) -> list[str]:
        return [each.named(self.stem) + suffix for each in outputs for suffix in self.suffixes]

    def column(self, rows: list[Array], request: Request) -> Batch:
        return objects(rows) if self.is_ragged else collate(rows, request)

    def key(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name) for each in fields(self) if each.name != "paths"
        }


def path_of(spec: Any, name: str, setting: str) -> Path:
    paths = paths_by_name(spec)
    if name not in paths:
        raise KeyError(f"{setting} names {name!r}, which is no column. They are {list(paths)}.")
    return paths[name]
