"""The data that a command works on: a format, and what its reader is given."""

import os
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from typing import Any, Self

from jaxdata import features as F
from jaxdata.core.source import source_of, tree_of
from jaxdata.errors import DataError
from jaxdata.formats.arrays.source import from_arrays
from jaxdata.formats.example import infer_features
from jaxdata.formats.registry import Format
from jaxdata.storage.file import File, StorageOptions
from jaxdata.storage.urls import shown
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits
from jaxdata.workers import workers_of
from jaxdata.workers.base import Workers
from jaxdata.workers.ray_actors import Ray


@dataclass(frozen=True)
class Target:
    """`files` are those of `paths`, unless the reader finds them by itself."""

    format: Format
    paths: Sequence[str]
    storage_options: StorageOptions
    files: Sequence[File] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    def of(self, files: Sequence[File]) -> Self:
        return replace(self, paths=[file.address for file in files], files=files)

    def with_options(self, options: dict[str, Any]) -> Self:
        """With more arguments for the reader. Those of text shape its indexes too."""
        for name in filterfalse(self.format.takes, options):
            raise ValueError(f"--options has {name!r}, which {self.format.name} does not take.")
        format = self.format
        if format.suffixes and format.indexer:
            format = replace(format, indexer=partial(format.indexer, **options))
        return replace(self, format=format, settings=self.settings | options)

    def open(self, **settings: Any) -> Splits:
        """Its datasets, each opened on first use. Where there are no splits, one is named ""."""
        if self.format.takes("storage_options"):
            settings["storage_options"] = self.storage_options
        read = partial(self.format.reader, **self.settings | settings)
        if self.format.gives_array:
            paths = {os.path.basename(file.path): file.path for file in self.files}
            return Splits({n: partial(lambda p: from_arrays(read(p)), p) for n, p in paths.items()})
        if self.format.has_splits:
            splits: Splits = read(self.paths[0])
            return splits
        if self.format.reads_folder:  # which may turn out to hold splits
            data = read(_argument(self.paths))
            return data if isinstance(data, Splits) else Splits({"": data})
        return Splits({"": partial(read, _argument(self.paths))})

    def python(self, **settings: str) -> str:
        """The call that opens it, with `settings` given as source text."""
        words = {name: repr(value) for name, value in self.settings.items()} | settings
        paths = [self.files[0].path] if self.format.gives_array else list(map(shown, self.paths))
        arguments = [repr(_argument(paths)), *(f"{name}={text}" for name, text in words.items())]
        return f"jd.{self.format.reader.__name__}({', '.join(arguments)})"

    def example_features(self, records: Dataset) -> dict[str, F.Feature] | None:
        """The features of unparsed records, if they are Examples."""
        if self.format.is_sharded and self.format.takes("features") and records:
            with suppress(DataError):
                return infer_features(records)
        return None


def _argument(paths: Sequence[str]) -> str | list[str]:
    return paths[0] if len(paths) == 1 else list(paths)


def split_names(splits: Collection[str], chosen: str | None) -> list[str]:
    if chosen is not None and chosen not in splits:
        names = f"only {', '.join(splits)}" if any(splits) else "nor any other"
        raise ValueError(f"There is no split {chosen!r}, {names}.")
    return list(splits) if chosen is None else [chosen]


def workers_in(arguments: Namespace) -> Workers | None:
    if arguments.processes and arguments.ray:
        raise ValueError("Pass --processes for this machine or --ray for a cluster, not both.")
    return workers_of(arguments.processes, Ray(arguments.ray) if arguments.ray else None)


def files_of(dataset: Dataset) -> list[File]:
    return [file for source in tree_of(source_of(dataset)) for file in source.files]
