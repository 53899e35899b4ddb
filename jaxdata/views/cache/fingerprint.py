"""A name for a source's rows that changes when its data or its functions do."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from types import CodeType
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, examples
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import runs_at
from jaxdata.views.cache.inputs import Outside, changed
from jaxdata.views.cache.reach import (
    IMPLIED_NAMES,
    computed_parts,
    named_parts,
    names_in,
    own_parts,
    store_of,
)

_PLAIN = (type(None), int, float, complex, str, np.generic, np.dtype, range, PurePath, Enum)
_MOST_COMPUTED_LEVELS = 2
_ROWS_SAMPLED = 32
# A value with more texts than this is a table, such as a vocabulary, and no setting.
_MOST_TEXTS = 1000
_ENVIRONMENT_READERS = frozenset(["environ", "getenv"])


def sample_of(source: Source) -> Batch:
    """A few rows from all over a source. Compressed files give theirs from their starts."""
    blocks = source.blocks
    spread = np.linspace(0, source.size - 1, _ROWS_SAMPLED).astype(np.int64)
    if blocks.sequential:
        starts = blocks.starts[runs_at(blocks.starts, spread)]
        spread = np.minimum(starts + np.arange(_ROWS_SAMPLED), source.size - 1)
    return source.get(Request.direct(np.unique(spread), "cache"))


def rows_fingerprint(batch: Batch) -> str:
    """A digest of a batch's layout and values."""
    return _digest([str(jax.tree.structure(batch)), list(examples(batch))], [])


def source_fingerprint(source: Source) -> tuple[str, Outside]:
    """A digest of a source's settings, file versions, arrays and code, and what the code uses.

    With it comes what the code may read from outside the program.
    """
    foreign: list[Any] = []
    ours = _digest(source, foreign)
    before, outside = _uses(foreign)
    files = outside.files()
    source.get(Request.direct([0]))
    outside = outside._replace(outputs=frozenset(changed(files, outside.files())))
    after, _ = _uses(foreign)
    # What changes as the functions run, such as a counter or a log, is no setting.
    return _digest([ours, [item for item in before.items() if item in after.items()]], []), outside


def _digest(value: Any, foreign: list[Any], texts: list[str] | None = None) -> str:
    """Hashes data, and the objects of this package. Other objects are added to `foreign`."""
    hasher = hashlib.sha256()
    seen: dict[int, int] = {}

    def note(*words: Any) -> None:
        hasher.update(repr(words).encode())

    def add(value: Any) -> None:
        kind = type(value)
        if isinstance(value, _PLAIN):
            note(value)
            if texts is not None and isinstance(value, str | PurePath):
                texts.append(str(value))
        elif isinstance(value, bytes):
            note(len(value))
            hasher.update(value)
        elif isinstance(value, np.memmap) and value.filename and os.path.exists(value.filename):
            note(value.dtype, value.shape, value.strides, _place_in_file(value))
        elif isinstance(value, jax.Array):
            is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
            add(np.asarray(jax.random.key_data(value) if is_key else value))
        elif isinstance(value, np.ndarray):
            note(value.dtype, value.shape)
            if value.dtype.hasobject:
                add(value.tolist())
            else:
                hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, set | frozenset):
            note(*sorted(_digest(item, []) for item in value))
        elif isinstance(value, CodeType):
            add([value.co_code, value.co_names, value.co_consts])
        elif isinstance(value, tuple):
            note(len(value))
            for item in value:
                add(item)
            if kind is not tuple and not kind.__module__.startswith("jaxdata."):
                foreign.append(kind)
        elif id(value) in seen:
            note("again", seen[id(value)])
        else:
            seen[id(value)] = len(held)
            held.append(value)
            note(kind.__name__)
            if isinstance(value, list | dict):
                add(tuple(value.items() if isinstance(value, dict) else value))
                if kind not in (list, dict):
                    foreign.append(value)
            elif kind.__module__.startswith("jaxdata."):
                add(tuple(_settings_of(value)))
            else:
                foreign.append(value)

    held: list[Any] = []  # so that no id is used twice
    add(value)
    return hasher.hexdigest()


def _settings_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Private and cached attributes follow from the others, and may fill up during reads."""
    for name, part in getattr(value, "__dict__", {}).items():
        if name[0] != "_" and not isinstance(getattr(type(value), name, None), cached_property):
            yield name, part


def _place_in_file(array: Any) -> tuple[str, int, int]:
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return array.filename, os.stat(array.filename).st_mtime_ns, offset


def _uses(objects: Sequence[Any]) -> tuple[dict[str, str], Outside]:
    """Digests of some functions' code, and of each value that the code reaches by name.

    Any object may be passed to any function, so each is searched for the names in all of them.
    """
    found: dict[str, str] = {}
    texts: set[str] = set()
    reached: dict[int, tuple[str, Any]] = {}
    names = set(IMPLIED_NAMES)

    def visit(path: str, parts: Iterable[tuple[str, Any]]) -> None:
        for name, part in parts:
            if (place := f"{path}/{name}") in found:
                continue
            foreign: list[Any] = []
            own_texts: list[str] = []
            found[place] = _digest(part, foreign, own_texts)
            texts.update(own_texts if len(own_texts) <= _MOST_TEXTS else ())
            for number, item in enumerate(foreign):
                if id(item) not in reached:
                    reached[id(item)] = f"{place} {number}", item
                    names.update(names_in(item))
                    visit(f"{place} {number}", own_parts(item))

    visit("", [("source", tuple(objects))])
    count = 0
    while count < (count := len(found)):
        for path, item in list(reached.values()):
            visit(path, named_parts(item, frozenset(names)))
            # A proxy makes up new objects without end.
            if path.count("/?") < _MOST_COMPUTED_LEVELS:
                visit(f"{path}/?", computed_parts(item, names - IMPLIED_NAMES))
    stores = {store for _, item in reached.values() if (store := store_of(item))}
    return found, Outside(texts, bool(names & _ENVIRONMENT_READERS), stores)
