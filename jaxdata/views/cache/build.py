"""Finds a cache's folder, and builds what it lacks."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.cuts import spans_of
from jaxdata.core.one_pass import check_fixed
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.hashing import digest
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.folder import Folder
from jaxdata.storage.manifest import map_files
from jaxdata.views.cache import keyed
from jaxdata.views.cache.catalog import PREFIX, Catalog
from jaxdata.views.cache.fingerprint import Fingerprint, rows_digest, sample_of, sampled_rows
from jaxdata.views.cache.format_1 import FolderStore
from jaxdata.views.cache.inputs import NEVER_AGAIN, Inputs
from jaxdata.views.cache.making import PART, Host, Maker, Making, stored_inputs
from jaxdata.views.cache.origins import Origins
from jaxdata.views.cache.part import Footer, read_footer
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.stores import Store, in_memory
from jaxdata.views.cache.tree import DataWalk
from jaxdata.views.cache.view import Cached
from jaxdata.workers.base import Workers

_log = logging.getLogger("jaxdata")


def cached(
    source: Source,
    path: str | os.PathLike[str] | None,
    key: str | None = None,
    workers: Workers | None = None,
    options: StorageOptions = None,
) -> Source:
    """Computes all of `source` now, but for what the folder `path` holds already."""
    check_fixed(source, "cache")
    _check_place(path, key)
    if not source.size:
        return source
    if path is None:
        sample = sample_of(source)
        store = in_memory(source, jax.tree.structure(sample), workers)
    else:
        parent = Folder.at(path, options)
        if parent.local:  # now, since a function may list what holds it
            parent.local.mkdir(parents=True, exist_ok=True)
        folder, find = (parent, _named) if key is None else (parent / key, _keyed)
        store, sample = find(source, folder, workers)
    structure: Any = jax.tree.structure(sample)
    return Cached(source, structure.unflatten(range(structure.num_leaves)), store)


def _check_place(path: Any, key: Any) -> None:
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(
            f"cache takes a folder, or nothing to keep the rows in memory, not {path!r}."
        )
    if key is None:
        return
    if path is None:
        raise ValueError(
            f'key names a folder inside path. Give both, as in cache("caches", key={key!r}).'
        )
    if not isinstance(key, str):
        raise TypeError(f'key must be a name, such as "v1", not {key!r}.')
    if not re.fullmatch(r"\w[\w.,=+@-]{0,99}", key) or key.endswith(".lock"):
        raise ValueError(
            f'key must be a plain name for a folder, such as "gpt2-v1", not {key!r}. Use up to 100 '
            "letters, digits and the signs _.,=+@-, and put any folders above it in path."
        )


def _named(source: Source, parent: Folder, workers: Workers | None) -> tuple[Store, Batch]:
    """The first folder of the source's kind whose inputs are as they are now, and a sample."""
    fingerprint = Fingerprint(source)
    sample, inputs, index = fingerprint.sample, fingerprint.inputs, PREFIX + fingerprint.name
    kind = digest([fingerprint.functions, Origins(fingerprint.data).kind(source)])

    def folders() -> Iterator[Folder]:
        return (parent / (digest([kind, n]) if n else kind) for n in itertools.count())

    def finished(folder: Folder) -> Catalog | None:
        catalog = Catalog.read(file) if (file := folder.file(index)) else None
        return catalog if catalog and inputs.matches(catalog.inputs) else None

    present = parent.folders()
    for folder in itertools.takewhile(lambda folder: folder.name in present, folders()):
        if catalog := finished(folder):
            fingerprint.remember(has_built=False)
            return PartStore(folder, catalog), sample
    build = _Build(source, sample, fingerprint.data, workers, inputs)
    for folder in folders():
        with folder.writing(_turn()) as folder:
            if catalog := finished(folder):
                break
            is_current = all(map(inputs.holds, stored_inputs(folder))) and not folder.file(index)
            if is_current and build.agrees_with(folder):
                _warn_of_others(source, sample, folder, build)
                catalog = build.finish(folder, index, dict)
                break
    assert catalog
    fingerprint.remember(has_built=True)
    return PartStore(replace(folder, scratch=None), catalog), sample


def _keyed(source: Source, folder: Folder, workers: Workers | None) -> tuple[Store, Batch]:
    build = _Build(source, sample := sample_of(source), walk := DataWalk(), workers, None)

    def refusal(difference: str | None) -> ValueError:
        return ValueError(
            f"The cache {folder} is of other data: {difference}. "
            "Give this dataset another key, or delete that folder to build it again."
        )

    def finished() -> Catalog | None:
        for file in folder.files(PREFIX).values():
            stored = Catalog.read(file)
            if not (difference := keyed.difference(walk.files, build.data, stored.data)):
                return stored
            if not build.names.keys() > {*stored.names}:  # as when shards have been added
                differences.append(difference)
        return None

    differences: list[str] = []
    if folder.local and any(folder.local.glob("*.values")):
        if difference := keyed.difference_in_rows(source, sample, old := FolderStore(folder.local)):
            raise refusal(difference)
        return old, sample
    if catalog := finished():
        return PartStore(folder, catalog), sample
    if differences:
        raise refusal(differences[0])
    if folder.folders() or not all(n.startswith((PART, PREFIX, "inputs-")) for n in folder.files()):
        raise ValueError(f"{folder} is there already, and is no cache. Choose another key.")
    with folder.writing(_turn()) as ready:
        if not (catalog := finished()):
            if differences or not build.agrees_with(ready):
                raise refusal([*differences, "it holds other rows than the dataset gives"][0])
            index = PREFIX + digest(build.data)
            catalog = build.finish(
                ready, index, lambda: {"contents": keyed.contents_of(walk.files)}
            )
    return PartStore(folder, catalog), sample


def _turn() -> str:
    """Jobs on one disk take turns, but the hosts of one job work at the same time."""
    return f".{number}" if (number := Host.this().number) else ""


class _Build:
    """A source's parts. `inputs` records what its functions read, unless the user vouches."""

    def __init__(
        self,
        source: Source,
        sample: Batch,
        walk: DataWalk,
        workers: Workers | None,
        inputs: Inputs | None,
    ) -> None:
        self._source, self._sample, self._walk = source, sample, walk
        self._structure: Any = jax.tree.structure(sample)
        self._workers, self._inputs = workers, inputs
        self._recording = inputs.recording if inputs else nullcontext

    @cached_property
    def data(self) -> dict[str, Any]:
        with self._recording():  # since it reads rows, which may fill a memo from a file
            return keyed.data_of(self._source, self._sample, self._walk)

    @cached_property
    def _files(self) -> list[list[tuple[str, range]]]:
        origins, source, samples = Origins(self._walk), self._source, self.data["samples"]

        def name_of(span: range) -> str:
            rows = origins.of_rows(source, np.arange(span.start, span.stop))
            return PART + digest([rows, samples], 32)

        with self._recording():
            return [[(name_of(span), span) for span in spans] for spans in spans_of(source)]

    @cached_property
    def names(self) -> dict[str, range]:
        """Rows that the source has twice are in one part."""
        return dict(itertools.chain(*self._files))

    def agrees_with(self, folder: Folder) -> bool:
        """Whether some rows of the parts that are there already are what the source gives now."""
        present, sampled = folder.files(PART), sampled_rows(self._source)
        spans = {name: span for name, span in self.names.items() if name in present}
        chosen = {
            n: sampled[slice(*sampled.searchsorted([s.start, s.stop]))] for n, s in spans.items()
        }
        chosen = {name: rows for name, rows in chosen.items() if len(rows)}
        for name in itertools.islice(spans, not chosen):
            chosen[name] = np.array([spans[name].start])
        for name, rows in chosen.items():
            if len((footer := read_footer(present[name])).layouts) != self._structure.num_leaves:
                return False
            store = PartStore(folder, Catalog.of({name: footer}, [name], self._structure))
            with self._recording():
                batch = self._source.get(Request.direct(rows, "cache"))
            if not keyed.holds(store, rows - spans[name].start, batch):
                return False
        return True

    def finish(self, folder: Folder, index: str, more: Callable[[], dict[str, Any]]) -> Catalog:
        """Makes the missing parts and then the index, which gets `more` facts of the data."""
        with self._recording():
            is_steady = rows_digest(sample_of(self._source)) == rows_digest(self._sample)
        if not is_steady:
            raise ValueError(
                "The same rows came out differently when they were read twice, so a cache of "
                "them could never be recognised again. Take the randomness or the clock out of "
                "the functions before cache."
            )
        maker = Maker(self._source, self._structure, folder, self._inputs)
        own = [{n: span for n, span in parts if self.names[n] == span} for parts in self._files]
        making = Making(maker, [parts for parts in own if parts], self._workers)
        try:
            maker.note()
            making.run(lambda: folder.file(index))
            inputs = self._record(maker)
            if not folder.file(index):
                order = [name for parts in self._files for name, _ in parts]
                catalog = Catalog.of(self._footers(folder, making.footers), order, self._structure)
                facts: Any = {"data": self.data | more(), "inputs": inputs}
                folder.write(
                    index, replace(catalog, classes=self._source.classes, **facts).encoded()
                )
        except OSError as error:
            error.add_note(f"The cache in {folder} is not finished. Its whole parts are kept.")
            raise
        return Catalog.read(folder.files(index)[index])

    def _footers(self, folder: Folder, made: dict[str, Footer]) -> dict[str, Footer]:
        others = [name for name in self.names if name not in made]
        present = folder.files(PART) if others else {}
        footers = map_files(read_footer, [present[name] for name in others])
        return made | dict(zip(others, footers, strict=True))

    def _record(self, maker: Maker) -> dict[str, str]:
        """What the functions have read here, in workers, on other hosts and in earlier runs."""
        if not self._inputs:
            return {}
        try:
            record = self._inputs.finish()
        except RuntimeError:
            maker.note(NEVER_AGAIN)
            raise
        for states in stored_inputs(maker.folder, but=maker.noted):
            self._inputs.check_same(states)
            record = states | record
        return record


def _warn_of_others(source: Source, sample: Batch, folder: Folder, build: _Build) -> None:
    parent, older = folder.parent, []
    others = [parent / name for name in parent.folders() if re.fullmatch("[0-9a-f]{16}", name)]
    for other in others:
        with suppress(DataError, OSError):
            if other.local and not keyed.difference_in_rows(
                source, sample, FolderStore(other.local)
            ):
                older.append(f'{other} with key="{other.name}"')
    catalogs = map(Catalog.read, folder.files(PREFIX).values())
    count = sum(other.name != folder.name for other in others)
    count += sum(not build.names.keys() >= {*catalog.names} for catalog in catalogs)
    if older:
        _log.warning(
            "Building the cache %s, since the names that jaxdata 0.2.0 and earlier gave could miss "
            "a change. If you know that it is up to date, you can instead open %s.",
            *(folder, ", or ".join(older)),
        )
    elif count:
        _log.warning(
            "Building the cache %s. %s holds %d for other data or functions; "
            "delete those that you no longer need.",
            *(folder, parent, count),
        )
