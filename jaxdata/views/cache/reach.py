"""What a user's functions and objects lead to: the code and the values that they can reach."""

import argparse
import dis
import functools
import inspect
import os
import pickle
import site
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

# What is called or read without being named. The last two are Hugging Face's.
IMPLIED_NAMES = frozenset(
    {"__call__", "__getitem__", "__getitems__", "__getattr__", "__contains__", "__iter__"}
    | {"__wrapped__", "pyfunc", "_fingerprint", "_tokenizer"}
)
# Code that uses one of these can read any attribute.
_REFLECTION = frozenset(["getattr", "vars", "asdict", "astuple", "__dict__"])
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{PurePath(__file__).parents[2]}{os.sep}",
    "<frozen",
)

Parts = Iterator[tuple[str, Any]]


def names_in(
    function: Any, operations: str | tuple[str, ...] = ("LOAD_", "IMPORT_FROM")
) -> set[str]:
    """The globals and attributes that a user's function loads.

    A library's would lead all through it, and to values that differ from process to process.
    """
    if not isinstance(function, types.FunctionType):
        return set()
    codes = [] if function.__code__.co_filename.startswith(_LIBRARIES) else [function.__code__]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
    return {
        step.argval
        for each in codes
        for step in dis.get_instructions(each)
        if step.opcode in dis.hasname and step.opname.startswith(operations)
    }


def own_parts(value: Any) -> Parts:
    """What is part of `value`, whichever code uses it."""
    if isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif wrapper := next((kind for kind in _WRAPPERS if isinstance(value, kind)), None):
        yield from ((name, getattr(value, name)) for name in _WRAPPERS[wrapper])
    elif isinstance(value, types.BuiltinMethodType):
        yield "name", (value.__module__, value.__qualname__)
        if not isinstance(value.__self__, types.ModuleType):
            yield "self", value.__self__
    elif isinstance(value, type):
        yield "name", value.__qualname__
    elif isinstance(value, dict | list | tuple):
        if isinstance(value, defaultdict):
            yield "default", value.default_factory
    elif _is_library(type(value)):
        with suppress(Exception):
            if hasattr(type(value), "__dlpack__"):
                yield "tensor", np.asarray(value)
            elif not _attributes(value) or hasattr(type(value), "iloc"):
                # Only a pickle shows the inside of a compiled tokenizer, a pattern or a data frame.
                yield "pickle", pickle.dumps(value)


def _function_parts(function: types.FunctionType) -> Parts:
    yield "code", function.__code__
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name in sorted(names_in(function, "LOAD_GLOBAL") & function.__globals__.keys()):
        yield f"global {name}", function.__globals__[name]
    for name in sorted(names_in(function, "IMPORT_NAME") & sys.modules.keys()):
        yield f"import {name}", sys.modules[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield f"free {name}", cell.cell_contents


def named_parts(value: Any, names: Set[str]) -> Parts:
    """The attributes of `value` that code which mentions `names` can reach."""
    is_class, own = isinstance(value, type), _attributes(value)
    classes = (value if is_class else type(value)).__mro__
    ours = [kind for kind in classes if not _is_library(kind)]
    if is_class:
        names, own = names | {"__init__", "__post_init__"}, {}
    elif ours or isinstance(value, argparse.Namespace | types.SimpleNamespace):
        if names & _REFLECTION:
            names = names | own.keys() | set(getattr(type(value), "__slots__", ()))
    elif _is_library(value if isinstance(value, types.ModuleType) else type(value)):
        # Private names in a user's code are not a library's, whose values may vary by process.
        names = {name for name in names if name[0] != "_"} | IMPLIED_NAMES
        if _holds_rows(value):
            names |= own.keys() - set(dir(type(value)))  # less what cached properties have kept
        # A module's functions lead to state such as numpy's global generator.
        if isinstance(value, types.ModuleType):
            names = {name for name in names if not inspect.isroutine(own.get(name))}
    yield from ((name, own[name]) for name in sorted(names & own.keys()))

    # A library calls the methods that override its own, such as `forward` or `get_batch`.
    bases = [vars(kind) for kind in classes if kind not in ours] if ours else []
    names = names | {n for b in bases for n in b if isinstance(b[n], types.FunctionType)}
    for kind in ours:
        for name in sorted(names & vars(kind).keys()):
            part = vars(kind)[name]
            is_slot = isinstance(part, types.MemberDescriptorType) and not is_class
            yield f"{kind.__name__}.{name}", getattr(value, name, None) if is_slot else part


def computed_parts(value: Any, names: Set[str]) -> Parts:
    """The attributes that only `__getattr__` knows, as with absl's flags and most configs."""
    if hasattr(type(value), "__getattr__") and not isinstance(value, types.ModuleType):
        for name in sorted(names - set(dir(type(value))) - _attributes(value).keys()):
            with suppress(Exception):
                yield name, getattr(value, name)


def store_of(value: Any) -> Path | None:
    """The folder of a zarr array on a disk."""
    if (type(value).__module__, type(value).__name__) != ("zarr.core.array", "Array"):
        return None
    root = getattr(value.store, "root", None)
    return Path(root, value.path) if isinstance(root, Path) else None


def _holds_rows(value: Any) -> bool:
    """Whether a library's object is a dataset that nothing but its attributes can tell apart."""
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    is_told = hasattr(type(value), "iloc") or "_fingerprint" in _attributes(value)
    return is_indexed and not is_told and not isinstance(value, Mapping)


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _is_library(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module was installed, rather than written by the user."""
    name = owner.__module__ if isinstance(owner, type) else owner.__name__
    # Some compiled classes name a module that cannot be imported.
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    if module is None:
        return isinstance(owner, type) and not any(map(names_in, vars(owner).values()))
    path = vars(module).get("__file__") or ""
    return name in sys.builtin_module_names or path.startswith(_LIBRARIES)
