"""CRC-32C for kernels: by the processor's instruction where it has one, or else by tables."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxdata.runtime.intrinsics import byte_at, call, word_at
from jaxdata.runtime.jit import inlined, target, uncounted

# A state is an int64 that holds 32 bits.
INITIAL = 0xFFFFFFFF
_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8


def _instruction(name: str, state_bits: int, value_bits: int) -> Any:
    def declare(_: Any, state: Any, value: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
            kinds = [ir.IntType(state_bits), ir.IntType(value_bits)]
            result = call(builder, name, kinds[0], list(map(builder.trunc, values, kinds)))
            return builder.zext(result, ir.IntType(64))

        return types.int64(types.int64, types.int64), generate

    return intrinsic(declare)


def _tables() -> Any:
    """Row k holds the state after a byte and then k zero bytes."""
    first = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        first = (first >> 1) ^ (first & 1) * np.uint32(_POLYNOMIAL)
    rows = [first]
    for _ in range(7):
        rows.append((rows[-1] >> 8) ^ first[rows[-1] & 0xFF])
    return np.stack(rows)


# LLVM aborts the process on an instruction that the target lacks.
_triple, _features = target()
if _triple.startswith("x86_64") and "+crc32" in _features:
    add_word = _instruction("llvm.x86.sse42.crc32.64.64", 64, 64)
    _add_byte = _instruction("llvm.x86.sse42.crc32.32.8", 32, 8)
elif _triple.startswith(("aarch64", "arm64")) and "+crc" in _features:
    add_word = _instruction("llvm.aarch64.crc32cx", 32, 64)
    _add_byte = _instruction("llvm.aarch64.crc32cb", 32, 32)
else:
    _TABLES = _tables()

    @inlined
    def add_word(state: Any, word: Any) -> Any:
        word = np.int64(word) ^ state
        state = 0
        for byte in range(8):
            state ^= _TABLES[7 - byte, (word >> 8 * byte) & 0xFF]
        return state

    @inlined
    def _add_byte(state: Any, byte: Any) -> Any:
        return (state >> 8) ^ _TABLES[0, (state ^ byte) & 0xFF]


@uncounted
@inlined
def add_bytes(state: Any, data: Any, start: int, end: int) -> Any:
    while start + 8 <= end:
        state = add_word(state, word_at(data, start))
        start += 8
    for at in range(start, end):
        state = _add_byte(state, byte_at(data, at))
    return state


@inlined
def masked(state: Any) -> Any:
    """The checksum that a TFRecord stores for a final state."""
    crc = state ^ INITIAL
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF
