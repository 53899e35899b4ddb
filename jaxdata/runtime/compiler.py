"""Numba's compiler, less the work that kernels do not need. It builds on numba's private parts.

By itself numba optimises each function three times and makes machine code of it, and then does so
again for every caller. Here only a whole kernel is optimised, and only once.
"""
# mypy: allow-untyped-calls

import logging
from typing import Any

from numba.core import codegen, compiler, typed_passes, untyped_passes

from jaxdata.runtime.quick_typing import quick_context

# They serve closures, `with`, array expressions, `literally` and reports. Kernels do without.
_IDLE_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.DeadBranchPrune,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    typed_passes.NopythonRewrites,
    typed_passes.AnnotateTypes,
)

_log = logging.getLogger("jaxdata")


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


class _LeanCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = quick_context(state.typingctx)
        changes, library = {"typing_context": state.typingctx}, _KernelLibrary
        if state.flags.no_cpython_wrapper:
            # Numba files a callee under its entry point, which any new built-in can stand in for.
            changes["get_executable"], library = lambda *_: object().__dir__, _StepLibrary
        state.targetctx = state.targetctx.subtarget(**changes)
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        # The last notes where each variable dies, which only matters to a count of references.
        idle = _IDLE_PASSES if state.flags.nrt else (*_IDLE_PASSES, typed_passes.IRLegalization)
        passes.passes = [each for each in passes.passes if each[0] not in idle]
        passes.finalize()
        return [passes]


class Compiler(compiler.Compiler):
    """Tries the lean way first. Whatever stops that, numba's own way may still work."""

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._settings = settings

    def compile_extra(self, function: Any) -> Any:
        try:
            return _LeanCompiler(*self._settings).compile_extra(function)
        except Exception:
            _log.debug("%s is compiled the slow way.", function.__name__, exc_info=True)
        return super().compile_extra(function)
