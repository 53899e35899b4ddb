"""Names a source's parts, has the missing ones made, and joins them with an index."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.cuts import spans_of
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.hashing import digest
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.folder import Folder
from jaxdata.storage.manifest import map_files
from jaxdata.views.cache import keyed
from jaxdata.views.cache.catalog import Catalog, catalogs_in
from jaxdata.views.cache.fingerprint import rows_digest, sample_of, sampled_rows
from jaxdata.views.cache.inputs import NEVER_AGAIN, Inputs
from jaxdata.views.cache.making import PART, Maker, Making, stored_inputs
from jaxdata.views.cache.origins import Origins
from jaxdata.views.cache.part import Footer, read_footer
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.tree import DataWalk
from jaxdata.workers.base import Workers


class Assembly:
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

    def extends(self, catalog: Catalog) -> bool:
        """Whether it has all of that cache's parts and more, as when shards have been added."""
        return self.names.keys() > {*catalog.names}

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
        try:
            footers, inputs = self._make(folder, index)
            if not folder.file(index):
                order = [name for parts in self._files for name, _ in parts]
                catalog = replace(
                    Catalog.of(self._footers(folder, footers), order, self._structure),
                    classes=self._source.classes,
                    data=self.data | more(),
                    inputs=inputs,
                    grown_from=[each.name for each in catalogs_in(folder) if self.extends(each)],
                )
                folder.write(index, catalog.encoded())
        except OSError as error:
            error.add_note(f"The cache in {folder} is not finished. Its whole parts are kept.")
            raise
        return Catalog.read(folder.files(index)[index])

    def _make(self, folder: Folder, index: str) -> tuple[dict[str, Footer], dict[str, str]]:
        """The footers of the parts made here, and what the functions read here or elsewhere."""
        maker = Maker(self._source, self._structure, folder, inputs := self._inputs)
        own = [{n: span for n, span in parts if self.names[n] == span} for parts in self._files]
        making = Making(maker, [parts for parts in own if parts], self._workers)
        is_finished = partial(folder.file, index)
        if not inputs:
            making.run(is_finished)
            return making.footers, {}
        maker.note(inputs.settled())
        try:
            making.run(is_finished)
            maker.note(record := inputs.settled())
        except BaseException:
            if inputs.changed():  # Undoing the change must not bring the parts back.
                maker.note(NEVER_AGAIN)
            raise
        for states in stored_inputs(folder, but=maker.noted):
            inputs.check_same(states)
            record = states | record
        return making.footers, record

    def _footers(self, folder: Folder, made: dict[str, Footer]) -> dict[str, Footer]:
        others = [name for name in self.names if name not in made]
        present = folder.files(PART) if others else {}
        footers = map_files(read_footer, [present[name] for name in others])
        return made | dict(zip(others, footers, strict=True))
