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

from jaxdata.runtime.collector import uncollected

with uncollected():
    import numba

# Numba's types lack the options and the methods that are used here.
_numba: Any = numba
# What a private part of numba raises once it is gone or has changed. Each only adds speed or
# bears a damaged cache, so numba's public behaviour then takes its place. It asserts that no pass
# is registered twice, as ours are if their import failed halfway.
_CHANGED = (ImportError, AttributeError, TypeError, LookupError, AssertionError)
_DAMAGED = (OSError, EOFError, pickle.UnpicklingError)  # unreadable, or cut short by a crash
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
    return _compiled(function, forceinline=True, **_known(no_cpython_wrapper=True))


def called(function: Callable[..., Any]) -> Callable[..., Any]:
    """A step that is too long or too rare to be repeated wherever a kernel calls it."""
    return _compiled(function, forceinline=False, **_known(no_cpython_wrapper=True))


def uncounted(compiled: Any) -> Callable[..., Any]:
    """Spares a kernel the atomic counting of references to its arrays. It cannot allocate."""
    with contextlib.suppress(*_CHANGED):
        compiled.targetoptions.update(_known(_nrt=False))
    return compiled  # type: ignore[no-any-return]


def target() -> tuple[str, list[str]]:
    """The triple and the processor features that kernels are compiled for, if numba tells."""
    try:
        from numba.core.registry import cpu_target

        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        return triple, features.split(",")
    except (*_CHANGED, ValueError):
        return "", []


def _known(**options: bool) -> dict[str, bool]:
    """Those of some undocumented options that this numba has."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


def _compiled(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    options |= _known(no_cfunc_wrapper=True)
    compiled: Callable[..., Any] = _numba.njit(error_model="numpy", **options)(function)
    _override(getattr(compiled, "_compiler", None), "compile", _compile_quickly)
    _override(compiled, "get_call_template", _template_without_literals)
    return compiled


def _cached(function: Callable[..., Any], nogil: bool) -> Callable[..., Any]:
    # Numba names its cache files after this. By itself it would overlook callees in other files
    # and bounds checks, and two releases of it would overwrite each other's files.
    checked = getattr(_numba.config, "BOUNDSCHECK", None)
    origin = f"{_sources_digest(function.__module__)} {checked} {_compiler_digest()}"
    function.__qualname__ += f"_{hashlib.sha256(origin.encode()).hexdigest()[:12]}"
    try:
        compiled = _compiled(function, nogil=nogil, cache=True)
    except RuntimeError:  # No folder is writable, so each process compiles.
        return _compiled(function, nogil=nogil)
    cache = getattr(compiled, "_cache", None)
    _override(cache, "load_overload", _load)
    _override(cache, "save_overload", _save)
    return compiled


def _override(owner: Any, name: str, better: Callable[..., Any]) -> None:
    """Puts `better(owner, method, ...)` before a private method, for as long as that works."""

    def call(*args: Any, **named: Any) -> Any:
        try:
            return better(owner, method, *args, **named)
        except _CHANGED:
            return method(*args, **named)

    with contextlib.suppress(AttributeError):
        method = getattr(owner, name)
        setattr(owner, name, call)


def _compile_quickly(owner: Any, compile: Any, *signature: Any) -> Any:
    with uncollected():
        # Imported only now, since a kernel that is cached needs none of it.
        from jaxdata.runtime.compiler import Compiler

        usual, owner.pipeline_class = owner.pipeline_class, Compiler
        try:
            return compile(*signature)
        finally:  # If numba cannot even make ours, the next try must not meet it again.
            owner.pipeline_class = usual


def _template_without_literals(_: Any, template: Any, args: Any, named: Any) -> Any:
    """Numba would compile a callee once more for each constant that a caller passes it."""
    return template(tuple(map(_numba.types.unliteral, args)), named)


def _load(cache: Any, _: Any, signature: Any, context: Any) -> Any:
    # Numba would first import all that compiling needs, scipy included, for half a second.
    # Finished code needs only the allocator, unless it hashes strings, which no kernel does.
    from numba.core.runtime.nrt import rtsys

    rtsys.initialize(context)
    with contextlib.suppress(*_DAMAGED):
        return cache._load_overload(signature, context)
    return None


def _save(cache: Any, save: Any, signature: Any, data: Any) -> None:
    import filelock

    # Two processes that save at once could give one file name to two signatures.
    with contextlib.suppress(OSError), filelock.FileLock(Path(cache.cache_path, "lock"), 10):
        try:
            listed = cache._cache_file._load_index().values()
        except (EOFError, pickle.UnpicklingError):
            cache.flush()
            listed = ()
        # Numba lists a file before it writes it, so an older kernel must not be under its name.
        for path in Path(cache.cache_path).glob("*.nbc"):
            if path.name.startswith(f"{cache._impl.filename_base}.") and path.name not in listed:
                path.unlink()
        save(signature, data)


@functools.cache
def _compiler_digest() -> str:
    names = "compiler.py", "quick_passes.py", "quick_typing.py"
    ours = (Path(__file__).with_name(name) for name in names)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, ours))).hexdigest()
    return f"{numba.__version__} {digest}"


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
