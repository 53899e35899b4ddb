"""A name for a source's rows that changes when its data or its functions do."""

import dis
import hashlib
import inspect
import os
import pickle
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxdata.dataset.batches import Batch, examples
from jaxdata.dataset.request import Request
from jaxdata.dataset.source import Source

_PLAIN = (type(None), int, float, complex, str, np.generic, np.dtype, range, PurePath)
# Where an object keeps what it does. The last two are Hugging Face's.
_TELLING_NAMES = frozenset(
    ["__call__", "__getitem__", "get_batch", "__wrapped__", "_fingerprint", "_tokenizer"]
)
_PACKAGE = f"{PurePath(__file__).parents[1]}{os.sep}"
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE, "<frozen")
_ROWS_SAMPLED = 32


def sample_of(source: Source) -> Batch:
    """A few rows from all over a source. Compressed files give theirs from their starts."""
    blocks = source.blocks
    spread = np.linspace(0, source.size - 1, _ROWS_SAMPLED).astype(np.int64)
    if blocks.sequential:
        starts = blocks.starts[blocks.starts.searchsorted(spread, "right") - 1]
        spread = np.minimum(starts + np.arange(_ROWS_SAMPLED), source.size - 1)
    return source.read(Request.direct(np.unique(spread)))


def rows_fingerprint(batch: Batch) -> str:
    """A digest of a batch's layout and values."""
    return _digest([str(jax.tree.structure(batch)), examples(batch)], [])


def source_fingerprint(source: Source) -> str:
    """A digest of a source's settings, file versions, arrays and code, and what the code uses."""
    foreign: list[Any] = []
    ours = _digest(source, foreign)
    before = _Uses(foreign).found
    source.read(Request.direct([0]))
    after = _Uses(foreign).found
    # What changes as the functions run, such as a counter or a log, is no setting.
    return _digest([ours, [item for item in before.items() if item in after.items()]], [])


def _digest(value: Any, foreign: list[Any]) -> str:
    """Hashes data, and the objects of this package. Other objects are added to `foreign`."""
    hasher = hashlib.sha256()
    seen: dict[int, int] = {}

    def note(*words: Any) -> None:
        hasher.update(repr(words).encode())

    def add(value: Any) -> None:
        kind = type(value)
        if isinstance(value, _PLAIN):
            note(value)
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
        elif id(value) in seen:
            note("again", seen[id(value)])
        else:
            seen[id(value)] = len(held)
            held.append(value)
            note(kind.__name__)
            if isinstance(value, list | dict):
                add(tuple(value.items() if isinstance(value, dict) else value))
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


class _Uses:
    """Digests of some functions' code, and of each value that the code reaches by name."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.found: dict[str, str] = {}
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}
        for number, value in enumerate(objects):
            self._visit(str(number), value, frozenset())

    def _visit(self, path: str, value: Any, names: frozenset[str]) -> None:
        foreign: list[Any] = []
        self.found[path] = _digest(value, foreign)
        for number, item in enumerate(foreign):
            key = id(item), frozenset() if isinstance(item, FunctionType) else names
            if key not in self._seen:
                self._seen[key] = item
                for name, part, part_names in _parts(item, names):
                    self._visit(f"{path}/{number}.{name}", part, part_names)


def _parts(value: Any, names: frozenset[str]) -> Iterator[tuple[str, Any, frozenset[str]]]:
    """What `value` leads to, for code that mentions `names`, and the names to look for there."""
    if isinstance(value, FunctionType):
        names = _names_in(value)
        yield "code", value.__code__, names
        yield "defaults", (value.__defaults__, value.__kwdefaults__), names
        yield "wrapped", vars(value).get("__wrapped__"), names
        for name in sorted(_names_in(value, "LOAD_GLOBAL") & value.__globals__.keys()):
            yield f"global {name}", value.__globals__[name], names
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents, names
    elif isinstance(value, MethodType):
        yield "function", value.__func__, names
        yield "self", value.__self__, _names_in(value.__func__)
    elif isinstance(value, partial):
        for key, part in [("", value.func), *enumerate(value.args), *value.keywords.items()]:
            yield str(key), part, _names_in(value.func)
    else:
        if isinstance(value, type | np.ufunc) or not hasattr(value, "__dict__"):
            # Only a pickle shows the inside of a compiled object, such as a tokenizer or a pattern.
            with suppress(Exception):
                yield "pickle", pickle.dumps(value), names
        for name in sorted(names | _TELLING_NAMES):
            part = inspect.getattr_static(value, name, None)
            if isinstance(part, FunctionType) and not isinstance(value, ModuleType | type):
                yield f"for {name}", value, _names_in(part)
            if part is not None:
                yield name, part, names


def _names_in(function: Any, operation: str = "LOAD_") -> frozenset[str]:
    """The globals and attributes that a user's function loads.

    A library's would lead all through it, and to values that differ from process to process.
    """
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename.startswith(_LIBRARIES):
        return frozenset()
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    steps = [step for each in codes for step in dis.get_instructions(each)]
    return frozenset(
        step.argval
        for step in steps
        if step.opcode in dis.hasname and step.opname.startswith(operation)
    )
