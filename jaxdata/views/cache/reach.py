"""Digests all that a function or an object leads to.

Users' functions, classes and modules are taken apart here, and other objects as pickle would.
"""

import builtins
import copyreg
import functools
import gc
import importlib
import inspect
import io
import itertools
import json
import logging
import os
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from jaxdata.core.batches import loaded_class
from jaxdata.core.source import Source, source_of
from jaxdata.views.cache.bytecode import (
    LOOKUP,
    Uses,
    argument_uses,
    global_names,
    imports,
    is_library,
    is_users_function,
    uses,
)
from jaxdata.views.cache.credentials import is_credential
from jaxdata.views.cache.tree import PLAIN_KINDS, DataWalk, Tree, branch, hash_of, undigestable

# No row can come out of these, but for the environment, whose reads are recorded.
_INERT = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Semaphore, threading.Condition),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, Executor, itertools.count),
    type(os.environ),
)
_MAPPING_VIEWS = (types.MappingProxyType, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_WRAPPED_FUNCTION = {property: "fget", functools.cached_property: "func"}
# These reach code or values under names that are only known as the function runs.
_DYNAMIC = (globals, eval, exec, __import__, importlib.import_module)
_MISSING = object()


class Walk(DataWalk):
    """Digests functions and objects too."""

    def __init__(self) -> None:
        super().__init__()
        # The folders of arrays that keep a file for each chunk.
        self.stores: set[str] = set()
        self.memoised: list[Any] = []

    def _used(self, name: str, value: Any, chains: Uses) -> Tree:
        """As much of the value called `name` as these uses can show."""
        names = {chain[0] if chain else None for chain in chains}
        if is_credential(name, value):
            return "a credential"
        if type(value) is list and names <= {"append", "extend"}:
            return "a log"
        # A tokenizer's vocabulary comes in another order in each process.
        if type(value) is dict and names <= {LOOKUP, "get"}:
            return self._container(value, ordered=False)
        if type(value) in PLAIN_KINDS or isinstance(value, _INERT):
            return self.whole(value)
        return self._attributes_used(value, chains) or self.whole(value)

    def _attributes_used(self, value: Any, chains: Uses) -> Tree | None:
        """`None` where the whole of the value may matter."""
        is_class = isinstance(value, type)
        if is_library(value) if is_class else is_users_function(type(value).__getattribute__):
            return None
        parts: dict[str, Tree] = {}
        rests: dict[str, Uses] = defaultdict(set)
        pending, seen = sorted(chains), set(chains)
        for chain in pending:
            if not chain or chain[0] in (LOOKUP, "__dict__", "__class__"):
                return None
            name = chain[0]
            member = inspect.getattr_static(value if is_class else type(value), name, _MISSING)
            if is_class and (member is _MISSING or hasattr(type(member), "__get__")):
                return None
            is_own = name in _vars(value)
            if member is _MISSING and not is_own:
                member = getattr(type(value), "__getattr__", None)
                member = member if is_users_function(member) else _MISSING
            method = getattr(member, _WRAPPED_FUNCTION.get(type(member), ""), member)
            if is_users_function(method):
                parts[f".{name}()"] = self.whole(member)
                pending += sorted(argument_uses(method, 0) - seen)
                seen.update(pending)
            elif hasattr(type(member), "__get__") and not _is_stored(value, name, member):
                return None
            if is_own or not is_users_function(method):
                rests[name].add(chain[1:])
        is_installed = isinstance(value, types.ModuleType) and is_library(value)
        for name, rest in sorted(rests.items()):
            try:
                part = getattr(value, name)
            except Exception:  # as the function will find too
                continue
            # An installed module's functions lead to state such as numpy's global generator.
            is_named = is_installed and callable(part) and hasattr(part, "__name__")
            is_named = is_named and part not in _DYNAMIC and not is_users_function(part)
            parts[f".{name}"] = "by name" if is_named else self._used(name, part, rest)
        if isinstance(value, types.ModuleType):
            parts["module"] = value.__name__ if is_installed else ""
        return branch(dict(sorted(parts.items())))

    def _file(self, path: Any, settings: Any) -> Tree:
        self.texts.add(os.fsdecode(path))
        return self.whole((path, settings))

    def _object(self, value: Any) -> Tree:
        kind = type(value)
        # A JSON scanner repeats the settings of the decoder that holds it.
        if isinstance(
            value, (*_INERT, loaded_class("tqdm", "tqdm"), loaded_class("_json", "make_scanner"))
        ):
            return "inert"
        if any(value is each for each in _DYNAMIC):
            return undigestable(value, f"{value.__name__}(), which can run any code")
        # The source of a user's `Dataset` leads back to the object, so that goes as any other.
        if isinstance(value, Source) or (hasattr(kind, "_as_source") and is_library(kind)):
            return self.source(source_of(value))
        if kind is np.memmap:
            whole = value
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            offset = whole.offset + value.ctypes.data - whole.ctypes.data
            return self._file(value.filename, (value.dtype, value.shape, value.strides, offset))
        if isinstance(value, types.CodeType):
            if "__subclasses__" in value.co_names:
                return undigestable(value, "__subclasses__(), which can find any class")
            names = value.co_argcount, value.co_varnames, value.co_freevars, value.co_names
            steps = hash_of(value.co_code + value.co_exceptiontable + ascii(names).encode())
            return branch({"": steps, "constants": self.whole(value.co_consts)})
        if isinstance(value, types.FunctionType):
            return branch(dict(self._function_parts(value)))
        if isinstance(value, types.ModuleType):
            return value.__name__ if is_library(value) else self._members(vars(value))
        if isinstance(value, type):
            if is_library(value):
                return _name_of(value)
            kinds = self.whole((type(value), *value.__bases__))
            return branch({"name": value.__name__, "": self._members(vars(value)), "bases": kinds})
        if isinstance(value, types.MethodType | types.BuiltinMethodType) and _is_exported(value):
            return _name_of(value)
        if isinstance(value, types.MethodType):
            return self._call(value.__func__, [value.__self__], {})
        if kind is functools.partial:
            return self._call(value.func, value.args, value.keywords)
        if isinstance(value, functools._lru_cache_wrapper) and not _is_exported(value):
            return self._memo(value)
        if (inside := self._inside(value)) is not _MISSING:
            return self.whole(inside)
        return self._reduced(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[tuple[str, Tree]]:
        code, scope = function.__code__, function.__globals__
        is_users = is_users_function(function)
        yield "name", code.co_name if is_users else _name_of(function)
        if is_users or not str(scope.get("__name__")).startswith(("jax.", "jaxdata.")):
            yield "code", self.whole(code)
        if not is_users and _is_exported(function):
            return
        names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        variables = dict(zip(names[::-1], defaults[::-1], strict=False))
        variables |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        named = list(variables.items())
        if is_users:
            for name in global_names(function):
                if name in scope or vars(builtins).get(name) in _DYNAMIC:
                    named.append((f"global {name}", scope.get(name, vars(builtins).get(name))))
        for label, value in named:
            name = label.removeprefix("global ")
            yield label, self._used(name, value, uses(function, name) if is_users else {()})
        if is_users:
            yield "attributes", self._members(vars(function))
            for at, (name, names, level, chains) in enumerate(imports(function)):
                with suppress(ImportError):
                    module = __import__(name, scope, None, names, level)
                    yield f"import {at} of {name}", self._used(name, module, chains)

    def _call(self, function: Any, args: Iterable[Any], keywords: Mapping[str, Any]) -> Tree:
        """A function with some of its arguments."""
        parts = {"function": self.whole(function)}
        arguments: list[tuple[Any, Any]] = [*enumerate(args), *keywords.items()]
        for name, value in arguments:
            parts[f"argument {name}"] = self._used(str(name), value, argument_uses(function, name))
        return branch(parts)

    def _memo(self, function: Any) -> Tree:
        """Plain results can be made again, with their files seen. Others may have been changed."""
        results = _results_of(function)
        if all(type(result) in PLAIN_KINDS for result in results.values()):
            self.memoised.append(function)
            results = {}
        code = self.whole(function.__wrapped__)
        return branch({"": code, "results": self._container(results, ordered=False)})

    def _members(self, members: Mapping[str, Any]) -> Tree:
        """What a class or a module defines, less what Python keeps about it."""
        return self._attributes({n: each for n, each in members.items() if _is_defined(n, each)})

    def _attributes(self, values: Mapping[str, Any]) -> Tree:
        return branch({f".{n}": self._used(n, values[n], {()}) for n in sorted(values)})

    def _inside(self, value: Any) -> Any:
        """What stands for an object that pickle refuses, or would give differently each time."""
        kind = type(value)
        if isinstance(value, staticmethod | classmethod):
            return kind, value.__func__
        if kind in _WRAPPED_FUNCTION:
            return kind, getattr(value, _WRAPPED_FUNCTION[kind])
        if str(kind.__module__).startswith(("jax", "numba")) and hasattr(value, "__wrapped__"):
            return _name_of(value) if _is_exported(value) else value.__wrapped__
        if isinstance(value, _MAPPING_VIEWS):
            return dict(value)
        if isinstance(value, type({}.keys()) | type({}.values()) | type({}.items())):
            return list(value)
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, threading.local):
            return kind, vars(value)
        name = getattr(value, "name", None) if isinstance(value, io.IOBase) else None
        if isinstance(name, str | PurePath):
            return self._file(name, kind) if value.closed or value.readable() else "an output"
        if value is sys.stdout or value is sys.stderr:
            return "an output"
        if isinstance(value, loaded_class("absl.flags", "FlagValues")):
            return value.flag_values_dict()
        if isinstance(value, loaded_class("torch", "Tensor")):
            flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return str(value.dtype), tuple(value.shape), flat.numpy()
        if isinstance(value, np.lib.npyio.NpzFile) and value.zip:
            return value.zip.fp
        if isinstance(value, loaded_class("h5py", "HLObject")) and os.path.isfile(
            value.file.filename
        ):
            return self._file(value.file.filename, value.name)
        if isinstance(value, (loaded_class("zarr", "Array"), loaded_class("zarr", "Group"))):
            if hasattr(value.store, "root"):
                self.stores.add(str(Path(value.store.root, value.path)))
            elif hasattr(value.store, "fs") or hasattr(value.store, "store"):
                raise TypeError("its chunks are not on a disk")
        if (
            isinstance(value, loaded_class("tensorstore", "TensorStore"))
            and value.kvstore is not None
        ):
            if value.kvstore.spec().to_json()["driver"] != "file":
                raise TypeError("its chunks are not on a disk")
            self.stores.add(value.kvstore.path)
            return json.dumps(value.spec().to_json(), sort_keys=True)
        return _MISSING

    def _reduced(self, value: Any) -> Tree:
        kind = type(value)
        reduce = copyreg.dispatch_table.get(kind)
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return self.whole((reduced, getattr(value, "__wrapped__", None)))
        state: Any
        make, args, state, items, entries = (*reduced, None, None, None)[:5]
        if not is_library(kind) and isinstance(state, dict | None):
            state = _vars(value) | (state or {})  # `__getstate__` may drop what a function reads
        has_names = type(state) is dict and all(isinstance(name, str) for name in state)
        if has_names:
            state = {name: part for name, part in state.items() if not _is_derived(kind, name)}
        parts = {
            "type": self.whole(kind),
            "maker": _name_of(make) if _is_exported(make) else self.whole(make),
            "arguments": self.whole(args),
            "": self._attributes(state) if has_names else self.whole(state),
            "items": self.whole(list(items or ())),
            "entries": self.whole(dict(entries or ())),
        }
        return branch(parts)


def _results_of(function: Any) -> dict[Any, Any]:
    """What an `lru_cache` holds, which it shows only to the garbage collector."""
    held, info = gc.get_referents(function), function.cache_info()
    if info.maxsize is None:
        return dict(next(each for each in held if type(each) is dict))
    # Its own class, and then a key, a result and a class for each entry.
    return dict(zip(held[1 : 3 * info.currsize : 3], held[2::3], strict=False))


def _is_defined(name: str, member: Any) -> bool:
    is_slot = inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)
    is_code = callable(member) or inspect.isroutine(member)
    return not is_slot and name != "_abc_impl" and (is_code or not name.startswith("__"))


def _is_stored(value: Any, name: str, member: Any) -> bool:
    """Whether a slot or a library's property gives a value that can stand for itself."""
    is_property = type(member) in _WRAPPED_FUNCTION
    is_plain = is_property and type(getattr(value, name, ())) in PLAIN_KINDS
    return is_plain or inspect.ismemberdescriptor(member)


def _is_derived(kind: type, name: str) -> bool:
    """Whether a library fills this attribute from the others, whenever it is first asked for."""
    member = inspect.getattr_static(kind, name, None)
    return isinstance(member, functools.cached_property) and not is_users_function(member.func)


def _vars(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _name_of(value: Any) -> str:
    """The package and the name, since libraries move things among their private modules."""
    return f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"


def _is_exported(value: Any) -> bool:
    """Whether an installed module has this very function under its name."""
    owner = type(getattr(value, "__self__", None)).__module__
    module = sys.modules.get(getattr(value, "__module__", None) or owner)
    found = getattr(module, getattr(value, "__name__", ""), None)
    return module is not None and is_library(module) and found is value
