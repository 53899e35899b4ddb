"""Stand-ins for some of numba's passes, which lead to the same machine code in less time."""
# mypy: allow-untyped-calls

from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils, lowering, ssa, typed_passes, untyped_passes
from numba.core.compiler_machinery import register_pass
from numba.np import arrayobj


# Numba ends these two passes by finding where each variable dies, which no later pass asks.
@register_pass(mutates_CFG=False, analysis_only=False)
class _ReconstructSSA(untyped_passes.ReconstructSSA):
    _name = "jaxdata_reconstruct_ssa"

    def run_pass(self, state: Any) -> bool:
        return _replace_code(state, ssa.reconstruct_ssa(state.func_ir))


@register_pass(mutates_CFG=False, analysis_only=False)
class _StripPhis(typed_passes.PreLowerStripPhis):
    _name = "jaxdata_strip_phis"

    def run_pass(self, state: Any) -> bool:
        return _replace_code(state, self._strip_phi_nodes(state.func_ir))


def _replace_code(state: Any, code: Any) -> bool:
    state.func_ir, code._definitions = code, ir_utils.build_definitions(code.blocks)
    return True


class _Lower(lowering.Lower):
    def lower_binop(self, result: Any, expr: Any, op: Any) -> Any:
        """Numba would first try three forms for constants, by way of exceptions."""
        if expr.static_lhs is not ir.UNDEFINED or expr.static_rhs is not ir.UNDEFINED:
            return super().lower_binop(result, expr, op)
        signature, typing = self.fndesc.calltypes[expr], self.context.typing_context
        operands = list(map(self._cast_var, (expr.lhs, expr.rhs), signature.args))
        function = typing.resolve_value_type(op)
        apply = self.context.get_function(
            function, function.get_call_type(typing, signature.args, {})
        )
        return self.context.cast(
            self.builder, apply(self.builder, operands), signature.return_type, result
        )

    def lower_getitem(self, result: Any, expr: Any, array: Any, index: Any, signature: Any) -> Any:
        if (pointer := self._element(array, index, signature)) is None:
            return super().lower_getitem(result, expr, array, index, signature)
        value = arrayobj.load_item(self.context, self.builder, signature.args[0], pointer)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        is_number = isinstance(signature.args[2], types.Number | types.Boolean)
        if not is_number or (pointer := self._element(array, index, signature)) is None:
            return super().lower_setitem(array, index, value, signature)
        kind, _, given = signature.args
        stored = self.context.cast(self.builder, self._cast_var(value, given), given, kind.dtype)
        return arrayobj.store_item(self.context, self.builder, kind, stored, pointer)

    def _element(self, array: Any, index: Any, signature: Any) -> Any:
        """The pointer to one element, if that is what is indexed.

        Numba would copy the array's fields to the stack, and leave it to LLVM to undo that.
        """
        kind, index_kind, *_ = signature.args
        is_tuple = isinstance(index_kind, types.BaseTuple)
        axes = list(index_kind) if is_tuple else [index_kind]
        is_array = type(kind) is types.Array and kind.ndim == len(axes)
        if not (is_array and all(isinstance(axis, types.Integer) for axis in axes)):
            return None
        context, builder = self.context, self.builder
        model, whole = context.data_model_manager[kind], self._cast_var(array, kind)
        fields = {name: model.get(builder, whole, name) for name in ("data", "shape", "strides")}
        given = self._cast_var(index, index_kind)
        indices = cgutils.unpack_tuple(builder, given, len(axes)) if is_tuple else [given]
        return arrayobj.basic_indexing(
            context,
            builder,
            kind,
            SimpleNamespace(**fields),
            axes,
            indices,
            context.enable_boundscheck,
        )[0]


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "jaxdata_lowering"
    lowering_class = _Lower


STAND_INS = {each.__base__: each for each in (_ReconstructSSA, _StripPhis, _Lowering)}
