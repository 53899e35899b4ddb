"""Loads and stores at any byte offset, for kernels. They obey NUMBA_BOUNDSCHECK.

All are plain LLVM, with no CPU's own instructions, so they compile for every target.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from jaxdata.runtime.jit import inlined, uncounted

# Callers leave out an intrinsic's first argument, which numba's own annotations do not know.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic
_FALSE = ir.IntType(1)(0)
_BYTES = types.Array(types.uint8, 1, "C")


def call(builder: Any, name: str, result: Any, arguments: Any, overload: Any = ()) -> Any:
    """Calls one of LLVM's own functions. `overload` has the types that complete its name."""
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, overload, shape), arguments)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offset: Any, size: Any) -> Any:
    """The pointer to `size` bytes at `offset` in an array of bytes."""
    array = context.make_array(kind)(context, builder, array)
    if getattr(context, "enable_boundscheck", False):
        from numba.core.cgutils import do_boundscheck

        limit = builder.add(array.nitems, offset.type(1))
        size = offset.type(size) if isinstance(size, int) else size
        for value in (offset, size, builder.add(offset, size)):
            do_boundscheck(context, builder, value, limit)
    return builder.gep(array.data, [offset])


def _load(context: Any, builder: Any, signature: Any, args: Any, what: Any, size: int) -> Any:
    pointer = _pointer(context, builder, signature.args[0], args[0], args[1], size)
    return builder.load(builder.bitcast(pointer, what.as_pointer()), align=1)


@intrinsic
def byte_at(typing: Any, data: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte = _load(context, builder, signature, args, ir.IntType(8), 1)
        return builder.zext(byte, ir.IntType(64))

    return types.int64(data, types.int64), generate


@intrinsic
def int32_at(typing: Any, data: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, signature, args, ir.IntType(32), 4)

    return types.int32(data, types.int64), generate


@intrinsic
def word_at(typing: Any, data: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, signature, args, ir.IntType(64), 8)

    return types.uint64(data, types.int64), generate


@intrinsic
def top_bits(typing: Any, data: Any, offset: Any) -> Any:
    """The top bit of each of 64 bytes, as one word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = _load(context, builder, signature, args, ir.VectorType(ir.IntType(8), 64), 64)
        return builder.bitcast(builder.icmp_signed("<", block, block.type(None)), ir.IntType(64))

    return types.uint64(data, types.int64), generate


def _comparison(operator: str) -> Callable[..., Any]:
    """Compares each of 64 bytes with one, as signed numbers, and gives the answers as one word."""

    def compare(typing: Any, data: Any, offset: Any, byte: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = ir.VectorType(ir.IntType(8), 64)
            block = _load(context, builder, signature, args, vector, 64)
            one = builder.trunc(args[2], vector.element)
            first = builder.insert_element(vector(None), one, ir.IntType(32)(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
            return builder.bitcast(builder.icmp_signed(operator, block, spread), ir.IntType(64))

        return types.uint64(data, types.int64, types.int64), generate

    return intrinsic(compare)


bits_equal, bits_below = _comparison("=="), _comparison("<")


@intrinsic
def put(typing: Any, out: Any, offset: Any, value: Any) -> Any:
    """Stores an integer in as many bytes as its type has."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(context, builder, out, args[0], args[1], value.bitwidth // 8)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(out, types.int64, value), generate


@intrinsic
def copy(typing: Any, out: Any, at: Any, data: Any, offset: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = _pointer(context, builder, out, args[0], args[1], args[4])
        source = _pointer(context, builder, data, args[2], args[3], args[4])
        overload = [target.type, source.type, args[4].type]
        call(builder, "llvm.memcpy", ir.VoidType(), [target, source, args[4], _FALSE], overload)

    return types.void(out, types.int64, data, types.int64, types.int64), generate


@intrinsic
def clear(typing: Any, out: Any, at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, size = _pointer(context, builder, out, *args), args[2]
        arguments = [target, ir.IntType(8)(0), size, _FALSE]
        call(builder, "llvm.memset", ir.VoidType(), arguments, [target.type, size.type])

    return types.void(out, types.int64, types.int64), generate


def _bytes(context: Any, builder: Any, pointer: Any, size: Any) -> Any:
    array, one = context.make_array(_BYTES)(context, builder), size.type(1)
    context.populate_array(
        array, data=pointer, shape=[size], strides=[one], itemsize=one, meminfo=None
    )
    return array._getvalue()


@intrinsic
def bytes_at(typing: Any, address: Any, size: Any) -> Any:
    """The memory at an address, as an array of bytes that holds no reference to its owner."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        return _bytes(context, builder, pointer, args[1])

    return _BYTES(types.int64, types.int64), generate


@intrinsic
def stack_bytes(typing: Any) -> Any:
    """256 bytes that last until the function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            words = builder.alloca(ir.ArrayType(ir.IntType(64), 32))
        pointer = builder.bitcast(words, ir.IntType(8).as_pointer())
        return _bytes(context, builder, pointer, ir.IntType(64)(256))

    return _BYTES(), generate


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), generate


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest bit that is set, or 64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], _FALSE)

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def multiply_add(typing: Any, one: Any, other: Any, added: Any) -> Any:
    """`one * other + added`, rounded only once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.fma", ir.DoubleType(), args, [ir.DoubleType()])

    return types.float64(types.float64, types.float64, types.float64), generate


@uncounted
@inlined
def move(target: int, source: int, size: int) -> None:
    """Copies between addresses, which no bounds check can see."""
    copy(bytes_at(target, size), 0, bytes_at(source, size), 0, size)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32, pointer = ir.IntType(32), builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        # For reading, to be kept close, as data.
        arguments = [pointer, int32(0), int32(3), int32(1)]
        call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.void(types.int64), generate


@intrinsic
def publish(typing: Any) -> Any:
    """Makes the writes before it visible to other threads no later than those after it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("release")

    return types.void(), generate
