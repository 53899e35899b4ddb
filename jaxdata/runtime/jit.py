"""The decorator for compiled kernels. Importing this loads numba, so do it on first use."""

import contextlib
import functools
import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching, config
from numba.core.runtime.nrt import rtsys
from numba.core.types import unliteral

# Numba's types lack the options and the methods that are used here.
_njit: Any = numba.njit
_FunctionCache: Any = caching.FunctionCache

_PACKAGE_IMPORT = re.compile(r"^from (jaxdata[\w.]*) import", re.MULTILINE)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` on its first call, to run without the GIL.

    Nothing is bounds-checked, so a kernel checks every length that it reads from a file.
    """
    return _cached(function, nogil=True)


def with_gil(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that keeps the GIL, since it takes less time than getting the GIL back would."""
    return _cached(function, nogil=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A step that only kernels call. It becomes part of each, and is cached with them."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = _njit(error_model="numpy", **options)(function)
    return _without_literals(compiled)


def _without_literals(compiled: Any) -> Callable[..., Any]:
    """Numba would compile a callee once more for each constant that a caller passes it."""
    template_for = compiled.get_call_template
    compiled.get_call_template = lambda args, kws: template_for(tuple(map(unliteral, args)), kws)
    return compiled  # type: ignore[no-any-return]


def uncounted(compiled: Any) -> Callable[..., Any]:
    """Spares a kernel the atomic counting of references to its arrays. It cannot allocate."""
    compiled.targetoptions["_nrt"] = False
    return compiled  # type: ignore[no-any-return]


def _cached(function: Callable[..., Any], nogil: bool) -> Callable[..., Any]:
    compiled = _njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: each process compiles
        compiled._cache = _Cache(function)
    return _without_literals(compiled)


class _Cache(_FunctionCache):  # type: ignore[misc]
    """Numba's cache, made to notice callees in other files, load quickly and bear a full disk."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        sources = _sources_digest(self._py_func.__module__)
        return *super()._index_key(sig, codegen), sources, vars(config)["BOUNDSCHECK"]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all that compiling needs, scipy included, for half a second.
        # Finished code needs only the allocator, unless it hashes strings, which no kernel does.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except (OSError, EOFError, pickle.UnpicklingError):  # unreadable, or cut short by a crash
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        import filelock

        # Two processes that save at once could give one file name to two signatures.
        with contextlib.suppress(OSError), filelock.FileLock(Path(self.cache_path, "lock"), 10):
            try:
                listed = self._cache_file._load_index().values()
            except (EOFError, pickle.UnpicklingError):
                self.flush()
                listed = ()
            # Numba lists a file before it writes it, so an older kernel must not be under its name.
            for path in Path(self.cache_path).glob("*.nbc"):
                if path.name.startswith(f"{self._impl.filename_base}.") and path.name not in listed:
                    path.unlink()
            super().save_overload(sig, data)


@functools.cache
def _sources_digest(name: str) -> str:
    """A digest of a module's source, and of the package's modules that it imports."""
    module = sys.modules[name]
    source = Path(str(module.__file__)).read_text("utf-8")
    if not (
        name.startswith("jaxdata") and "jaxdata.runtime.jit" in _PACKAGE_IMPORT.findall(source)
    ):
        return hashlib.sha256(source.encode()).hexdigest()
    held = [value.__name__ for value in vars(module).values() if isinstance(value, ModuleType)]
    imports = {*_PACKAGE_IMPORT.findall(source), *(n for n in held if n.startswith("jaxdata."))}
    parts = [source, *map(_sources_digest, sorted(imports - {name}))]
    return hashlib.sha256("".join(parts).encode()).hexdigest()
