"""A tree of digests of plain data: numbers, texts, containers, arrays and datasets' settings."""

import hashlib
import mmap
import os
import types
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxdata.core.lists import ListKey
from jaxdata.core.source import Source
from jaxdata.features import Feature, settings_of
from jaxdata.storage.file import File
from jaxdata.views.cache.bytecode import is_library
from jaxdata.views.cache.credentials import is_credential, secret_values, without_credentials
from jaxdata.views.cache.view import Cached

NUMBER = "#"
_PLAIN = (type(None), bool, complex, range, slice, np.generic, np.dtype, types.EllipsisType)
PLAIN_KINDS = frozenset([str, bytes, int, float, *_PLAIN])
_CONTAINERS = (list, tuple, dict, set, frozenset)
# A container with more entries is a table, such as a vocabulary: its texts name no files.
_MOST_SETTINGS = 1000


class Branch(NamedTuple):
    digest: str
    parts: "Mapping[str, Tree]"
    # The labels that lead to a value which cannot be digested, and then what that value is.
    problem: tuple[str, ...] = ()


Tree: TypeAlias = str | Branch


def digest_of(tree: Tree) -> str:
    return tree if isinstance(tree, str) else tree.digest


def branch(parts: Mapping[str, Tree]) -> Branch:
    trees = [(label, part) for label, part in parts.items() if not isinstance(part, str)]
    problem = next(((label, *part.problem) for label, part in trees if part.problem), ())
    digests = {**parts, **{label: part.digest for label, part in trees}}
    return Branch(hash_of(ascii(digests).encode()), parts, problem)


def hash_of(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def undigestable(value: Any, what: str) -> Branch:
    return Branch(f"undigestable {id(value)}", {}, (what,))


class DataWalk:
    """Digests data. What is not data goes to `objects`, and stands in the tree as a gap."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.files: list[File] = []
        # The datasets that read from one of the objects.
        self.opaque: list[Source] = []
        # Any of these may name a file that compiled code opens.
        self.texts: set[str] = set()
        self._in_table = False
        self._secrets = secret_values()
        # Each value is kept, so that no id is used twice.
        self._done: dict[int, tuple[Any, Tree]] = {}
        self._open: dict[int, int] = {}

    def whole(self, value: Any) -> Tree:
        kind = type(value)
        if kind is str or kind is ListKey:
            return self._text(value)
        if kind in (int, float) or isinstance(value, np.number):
            return f"{NUMBER}{value!a}"
        if isinstance(value, PurePath):
            return self._text(str(value))
        if isinstance(value, _PLAIN):
            return ascii(value)
        if kind in (bytes, bytearray, mmap.mmap):
            return hash_of(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return f"{len(self._open) - self._open[id(value)]} levels up"
        self._open[id(value)] = len(self._open)
        try:
            tree = self._compound(value)
        except Exception as error:
            tree = undigestable(value, f"a {kind.__name__} ({error})")
        del self._open[id(value)]
        if not self._in_table or kind not in _CONTAINERS or len(value) > _MOST_SETTINGS:
            self._done[id(value)] = value, tree
        return tree

    def _text(self, text: str) -> str:
        if text in self._secrets:
            return "a credential"
        if not self._in_table:
            self.texts.add(text)
        shown = ascii(without_credentials(text) if "://" in text else text)
        return shown if len(shown) < 64 else hash_of(shown.encode())

    def _compound(self, value: Any) -> Tree:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._container(value)
        if isinstance(value, jax.Array):
            is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
            return self.whole(np.asarray(jax.random.key_data(value) if is_key else value))
        is_file = kind is np.memmap and value.mode != "c" and os.path.isfile(value.filename or "")
        if kind in (np.ndarray, np.memmap) and not is_file:
            if value.dtype.hasobject:
                return self.whole((value.shape, value.tolist()))
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return f"{value.dtype} {value.shape} {hash_of(content.data)}"
        if isinstance(value, Feature) and is_library(kind):
            return self.whole(settings_of(value))
        if isinstance(value, tuple) and hasattr(kind, "_fields") and not hasattr(value, "__dict__"):
            is_ours = kind.__module__.startswith("jaxdata.")
            return self.whole(tuple(value) if is_ours else (kind, tuple(value)))
        return self._object(value)

    def _container(self, value: Any, ordered: bool = True) -> Tree:
        outer, is_table = self._in_table, len(value) > _MOST_SETTINGS
        self._in_table |= is_table
        entries: Iterable[tuple[str, Tree]]
        if isinstance(value, dict):
            entries = map(self._entry, list(value.items()))
        elif isinstance(value, set | frozenset):
            entries, ordered = ((digest_of(tree), tree) for tree in map(self.whole, value)), False
        else:
            entries = ((f"[{at}]", self.whole(item)) for at, item in enumerate(value))
        if is_table:  # whose whole tree would take more memory than the table does
            entries = ((n, t if isinstance(t, str) or t.problem else t.digest) for n, t in entries)
        parts = dict(entries if ordered else sorted(entries, key=lambda entry: entry[0]))
        self._in_table = outer
        if isinstance(value, dict) and len(parts) < len(value):  # keys that look alike
            return self._container(list(value.items()))
        return branch({"type": type(value).__name__} | parts)

    def _entry(self, entry: tuple[Any, Any]) -> tuple[str, Tree]:
        key, value = entry
        label = self.whole(key)
        if not isinstance(label, str):
            return f"[{label.digest}]", label if label.problem else self.whole(value)
        # A plain word is more likely in a table of words than the name of a setting.
        hidden = (
            type(key) is str and is_credential(key, value) and not (key.isalpha() and key.islower())
        )
        return f"[{label.removeprefix(NUMBER)}]", "a credential" if hidden else self.whole(value)

    def _object(self, value: Any) -> Tree:
        self.objects.append(value)
        return f"object {len(self.objects)}"

    def source(self, source: Source) -> Tree:
        """A dataset's settings and files, and those of the datasets beneath it."""
        if id(source) in self._done:
            return self._done[id(source)][1]
        known_objects = len(self.objects)
        # A cache stands for what it was made from, whose functions it no longer runs.
        stored, files = (
            source.store.identity() if isinstance(source, Cached) else (None, source.files)
        )
        children = () if isinstance(source, Cached) else source.children
        code = None if source.is_built_in else type(source)
        parts = {"settings": self.whole((source.size, source.key(), code, stored))}
        self.files.extend(files)
        if not source.children and len(self.objects) > known_objects:
            self.opaque.append(source)
        parts["files"] = hash_of(ascii([identity_of(file) for file in files]).encode())
        for number, child in enumerate(children):
            parts[f"dataset {number}"] = self.source(child)
        self._done[id(source)] = source, branch(parts)
        return self._done[id(source)][1]


def identity_of(file: File) -> tuple[str, int, str]:
    return file.path, file.size, file.version


def without_files(source: Any) -> Branch:
    """The tree of a dataset with its settings alone."""
    parts = {label: part for label, part in source.parts.items() if label != "files"}
    return branch(
        {n: part if n == "settings" else without_files(part) for n, part in parts.items()}
    )
