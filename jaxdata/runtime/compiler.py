"""Numba's compiler, less the work that kernels do not need. It builds on numba's private parts.

By itself numba optimises each function three times and makes machine code of it, and then does so
again for every caller. Here only a whole kernel is optimised, and only once.
"""
# mypy: allow-untyped-calls

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.np import linalg

from jaxdata.runtime.quick_passes import STAND_INS
from jaxdata.runtime.quick_typing import quick_context

# They serve closures, `with`, `raise`, array expressions, `literally` and reports. Kernels do
# without. What the first does, the rewrites after it do again.
_IDLE_PASSES = (
    untyped_passes.IRProcessing,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.LiteralPropagationSubPipelinePass,
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.DeadBranchPrune,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
    typed_passes.AnnotateTypes,
)

_log = logging.getLogger("jaxdata")
_sizes: dict[str, int] = {}


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        made = self._codegen._module_pass_manager()
        passes, *builder = made if isinstance(made, tuple) else (made,)  # a tuple from numba 0.62
        passes.run(self._final_module, *builder)


class _StepLibrary(_KernelLibrary):
    """Holds a step's code as it is, for kernels to link."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            is_compiled = function.name.startswith("_ZN") and function.blocks
            if is_compiled and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _sizeof(layout: Any, kind: Any) -> int:
    """Numba asks for every variable, and LLVM parses a module to answer."""
    if (name := str(kind)) not in _sizes:
        _sizes[name] = kind.get_abi_size(layout)
    return _sizes[name]


@contextmanager
def _without_importing_blas() -> Iterator[None]:
    """To learn whether scipy is there, numba imports its BLAS, which takes 0.1 s.

    Code that needs BLAS still imports it when it is compiled.
    """
    ensure = linalg.ensure_blas
    linalg.ensure_blas = lambda: find_spec("scipy") or ensure()
    try:
        yield
    finally:
        linalg.ensure_blas = ensure


class _LeanCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = quick_context(state.typingctx)
        sizeof = functools.partial(_sizeof, state.targetctx.target_data)
        changes = {"typing_context": state.typingctx, "get_abi_sizeof": sizeof}
        library = _KernelLibrary
        if state.flags.no_cpython_wrapper:
            # Numba files a callee under its entry point, which any new built-in can stand in for.
            changes["get_executable"], library = lambda *_: object().__dir__, _StepLibrary
        state.targetctx = state.targetctx.subtarget(**changes)
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        # The last notes where each variable dies, which only matters to a count of references.
        idle = _IDLE_PASSES if state.flags.nrt else (*_IDLE_PASSES, typed_passes.IRLegalization)
        passes.passes = [
            (STAND_INS.get(each, each), text) for each, text in passes.passes if each not in idle
        ]
        passes.finalize()
        return [passes]


class Compiler(compiler.Compiler):
    """Tries the lean way first. Whatever stops that, numba's own way may still work."""

    def __init__(self, *settings: Any) -> None:
        with _without_importing_blas():
            super().__init__(*settings)
        self._settings = settings

    def compile_extra(self, function: Any) -> Any:
        try:
            return _LeanCompiler(*self._settings).compile_extra(function)
        except Exception:
            _log.debug("%s is compiled the slow way.", function.__name__, exc_info=True)
        return super().compile_extra(function)
