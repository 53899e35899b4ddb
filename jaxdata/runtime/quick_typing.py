"""Spares numba from looking up each operator anew, and from compiling the simplest built-ins.

Numba has `min`, `max`, `int`, `np.empty` and `np.zeros` as Python source, which it compiles for
each set of types. These give the same results in place. Other users of numba are not affected.
"""

import copy
import functools
import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np import arrayobj


def _extreme(beats: Any) -> Any:
    def declare(typing: Any, one: Any, other: Any) -> Any:
        kind = typing.unify_types(*map(types.unliteral, (one, other)))

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            compare = context.get_function(beats, types.boolean(kind, kind))
            return builder.select(compare(builder, args[::-1]), args[1], args[0])

        return kind(kind, kind), generate

    return intrinsic(declare)


@intrinsic
def _int(typing: Any, number: Any) -> Any:
    kind = number if isinstance(number, types.Integer) else types.int64

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[0], number, kind)

    return kind(number), generate


def _new_array(zeroed: bool) -> Any:
    def declare(typing: Any, shape: Any, dtype: Any = None) -> Any:
        axes = len(shape) if isinstance(shape, types.BaseTuple) else 1
        kind = types.Array(types.float64 if dtype is None else dtype.dtype, axes, "C")

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            sizes = arrayobj._parse_shape(context, builder, shape, args[0])
            array = arrayobj._empty_nd_impl(context, builder, kind, sizes)
            if zeroed:
                cgutils.memset(builder, array.data, builder.mul(array.nitems, array.itemsize), 0)
            return array._getvalue()

        return kind(shape, dtype or types.none), generate

    return intrinsic(declare)


_IN_PLACE = [
    (min, _extreme(operator.lt)),
    (max, _extreme(operator.gt)),
    (int, _int),
    (np.empty, _new_array(zeroed=False)),
    (np.zeros, _new_array(zeroed=True)),
]


# Code that gives an array differs with whether its caller counts references.
_UNCOUNTED = (types.Number, types.Boolean, types.NoneType, types.RangeType, types.Record)


class _Operator(types.Function):
    def get_call_type(self, context: Any, args: Any, named: Any) -> Any:
        return self._signature(context, tuple(args))

    @functools.cache  # noqa: B019 - there is one for each operator, for good
    def _signature(self, context: Any, args: Any) -> Any:
        return super().get_call_type(context, args, {})


@functools.cache
def quick_context(context: Any) -> Any:
    """A typing context that shares all that `context` knows."""

    def look_up(value: Any) -> Any:
        found = context._lookup_global(next((new for old, new in _IN_PLACE if old is value), value))
        is_operator = getattr(value, "__module__", None) == "_operator"
        return operator_of(found) if found and is_operator else found

    def resolve(function: Any, args: Any, named: Any) -> Any:
        """Numba asks about each call again in each round of its inference."""
        has_values = not all(isinstance(each, types.Type) for each in args)  # a constant index
        if named or has_values or isinstance(function, types.Dispatcher):
            return resolve_anew(function, args, named)
        if (signature := signatures.get(call := (function, *args))) is None:
            signature = resolve_anew(function, args, named)
            if signature is not None and isinstance(signature.return_type, _UNCOUNTED):
                signatures[call] = signature
        return signature

    signatures: dict[Any, Any] = {}
    operator_of = functools.cache(lambda found: _Operator(found.templates))
    quick = copy.copy(context)
    resolve_anew = quick.resolve_function_type
    quick._lookup_global, quick.resolve_function_type = look_up, resolve
    return quick
