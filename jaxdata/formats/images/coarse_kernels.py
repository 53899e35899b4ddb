"""The loops of `coarse`. Damaged bits give wrong pixels, as in libjpeg, and never a wild access.

A Huffman table entry holds, a byte each from the lowest: the bits that a symbol takes with its
value, how many coefficients it advances by, and the bits of the value.
"""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from jaxdata.indices import Array
from jaxdata.runtime.intrinsics import lowest_bit, put, word_at
from jaxdata.runtime.jit import inlined, kernel, uncounted

# The 2 x 2 lowest coefficients are numbers 0, 1, 2 and 4 in a block's zigzag order.
LOWEST = 5
# More than one block can read past the end of the stream.
SLACK = 512

_SHORT_BITS = 10
_RUN_BITS = 13
_END_OF_BLOCK = 128
_TOO_LONG = 127
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


@uncounted
@kernel
def unstuff(data: Array, at: int, stream: Array, starts: Array) -> int:
    """Copies the scan at `at` without its markers, and notes where each restart interval starts.

    Returns the length, or -1 unless it finds just those intervals and then the image's end.
    """
    length = restarts = 0
    while at + 1 < len(data):
        while at + 10 < len(data):
            word = word_at(data, at)
            put(stream, length, word)
            found = (~word - _LOW_BITS) & word & _HIGH_BITS  # the top bit of the first 0xFF
            if found:
                plain = lowest_bit(found) >> 3
                at, length = at + plain, length + plain
                break
            at, length = at + 8, length + 8
        while at + 2 < len(data) and data[at] != 0xFF:
            stream[length] = data[at]
            at, length = at + 1, length + 1
        marker = data[at + 1] if data[at] == 0xFF else 1
        at += 2
        if marker == 0:
            stream[length] = 0xFF
            length += 1
        elif marker == 0xD0 + restarts % 8 and restarts + 1 < len(starts):
            restarts += 1
            starts[restarts] = length
        elif marker == 0xD9 and restarts + 1 == len(starts):
            for after in range(length, length + SLACK):
                stream[after] = 0
            return length
        else:
            break
    return -1


def empty_tables(count: int) -> tuple[Any, Any, Any]:
    """Room for `count` pairs of DC and AC codes, as `fill_tables` fills them."""
    return (
        np.empty((count, 2, 1 << 16), np.uint32),
        np.empty((count, 2, 1 << _SHORT_BITS), np.uint32),
        np.empty((count, 1 << _RUN_BITS), np.uint16),
    )


@uncounted
@kernel
def fill_tables(dc: Array, ac: Array, whole: Array, short: Array, runs: Array) -> bool:
    """Makes the tables that the next bits index. Returns whether the codes are valid.

    `whole` has every code, and `short`, which stays in the CPU's cache, has 0 for the long ones.
    `runs` sums up all the AC symbols whose codes lie within its bits.
    """
    taken: Any
    advance: Any
    for is_ac in range(2):
        codes, table = (ac if is_ac else dc), whole[is_ac]
        filled, symbol_at = 0, 16
        for length in range(1, 17):
            for _ in range(codes[length - 1]):
                zeros, size = codes[symbol_at] >> 4, codes[symbol_at] & 15
                span = 1 << (16 - length)
                if filled + span >= len(table) or (zeros and not is_ac):
                    return False
                advance = zeros + 1 if size or zeros == 15 or not is_ac else _END_OF_BLOCK
                table[filled : filled + span] = length + size | advance << 8 | size << 16
                filled, symbol_at = filled + span, symbol_at + 1
        table[filled:] = 16 | _END_OF_BLOCK << 8
        for bits in range(1 << _SHORT_BITS):
            entry = table[bits << (16 - _SHORT_BITS)]
            short[is_ac, bits] = entry if (entry & 63) - (entry >> 16) <= _SHORT_BITS else 0

    for bits in range(1 << _RUN_BITS):
        taken = advance = 0
        while taken < _RUN_BITS and advance < 48:
            entry = np.int64(whole[1, bits << (16 - _RUN_BITS + taken) & 0xFFFF])
            if taken + (entry & 63) - (entry >> 16) > _RUN_BITS:
                break
            taken, advance = taken + (entry & 63), advance + (entry >> 8 & 255)
        runs[bits] = taken | (advance if taken else _TOO_LONG) << 8
    return True


@intrinsic
def _swapped(typing: Any, word: Any) -> Any:
    """A word with its bytes in the other order."""
    return word(word), lambda context, builder, signature, args: builder.bswap(args[0])


@inlined
def _refill(stream: Array, at: int, bits: Any, count: int) -> Any:
    """Tops `bits` up to 56 or more, without a branch. `count` says how many are there."""
    word: Any = _swapped(word_at(stream, at))  # type: ignore[call-arg]
    bits |= np.int64(word >> np.uint64(count & 63))
    return at + ((63 - count) >> 3), bits, count | 56


@inlined
def _first(bits: int, count: int) -> Any:
    return np.uint64(bits) >> np.uint64(64 - count)


@inlined
def _byte(value: int) -> int:
    return min(max(value, 0), 255)


@uncounted
@kernel
def decode_scan(
    stream: Array,
    starts: Array,
    interval: int,
    whole: Array,
    short: Array,
    runs: Array,
    blocks: Array,
    steps: Array,
    columns: int,
    window: Any,
    planes: Array,
    scratch: Array,
) -> None:
    """Writes 2 x 2 samples of each block in a window of units to its component's plane.

    `scratch` takes a block's lowest coefficients, one to discard, and each component's DC.
    """
    top, left, bottom, right = window
    bits: Any
    count: Any
    done: Any
    at = bits = count = remaining = restarts = 0
    for line in range(bottom):
        for column in range(columns):
            if not remaining:
                at, bits, count = _refill(stream, starts[restarts], 0, 0)
                remaining, restarts = interval, restarts + 1
                scratch[:] = 0
            remaining -= 1
            wanted = LOWEST if line >= top and left <= column < right else 1
            for block in range(len(blocks)):
                component, pair = np.uint64(blocks[block, 0]), np.uint64(blocks[block, 1])
                at = min(at, len(stream) - SLACK)
                scratch[1] = scratch[2] = scratch[4] = 0
                done = is_ac = 0
                # Enough bits are always left to look up, so the refill can run alongside.
                while done < wanted:
                    entry = np.int64(short[pair, is_ac, _first(bits, _SHORT_BITS)])
                    if not entry:
                        entry = np.int64(whole[pair, is_ac, _first(bits, 16)])
                    at, bits, count = _refill(stream, at, bits, count)
                    taken, mask = entry & 63, (1 << (entry >> 16 & 15)) - 1
                    value = bits >> (-taken & 63) & mask
                    done += entry >> 8 & 255
                    scratch[np.uint64(min(done - 1, LOWEST))] = value - mask * (2 * value <= mask)
                    bits, count, is_ac = bits << taken, count - taken, 1
                while done < 64:
                    entry = np.int64(runs[pair, _first(bits, _RUN_BITS)])
                    # A block may end without a code, and a run must not pass that end.
                    if done + (entry >> 8 & 127) > 63:
                        entry = np.int64(whole[pair, 1, _first(bits, 16)])
                    at, bits, count = _refill(stream, at, bits, count)
                    bits, count = bits << (entry & 63), count - (entry & 63)
                    done += entry >> 8 & 255
                scratch[np.uint64(6) + component] += scratch[0]
                if wanted == 1:
                    continue

                # Each sample is the mean of a quarter of the block, in 2048ths.
                mean = 256 * scratch[np.uint64(6) + component] * steps[component, 0] + 257 * 1024
                across = 232 * scratch[1] * steps[component, 1]
                down = 232 * scratch[2] * steps[component, 2]
                both = 210 * scratch[4] * steps[component, 4]
                y = np.uint64(2 * (line * blocks[block, 4] + blocks[block, 2]))
                x = np.uint64(2 * (column * blocks[block, 5] + blocks[block, 3]))
                one = np.uint64(1)
                planes[component, y, x] = _byte(mean + down + (across + both) >> 11)
                planes[component, y, x + one] = _byte(mean + down - (across + both) >> 11)
                planes[component, y + one, x] = _byte(mean - down + (across - both) >> 11)
                planes[component, y + one, x + one] = _byte(mean - down - (across - both) >> 11)


@inlined
def _sample_row(plane: Array, y: int, down: int, across: int, halve: bool, row: Any) -> None:
    """Row `y` of the result, from a plane that is coarser by the shifts `down` and `across`."""
    if halve:
        upper, lower = plane[2 * y >> down], plane[2 * y + 1 >> down]
        for x in range(len(row)):
            left, right = np.uint64(2 * x >> across), np.uint64(2 * x + 1 >> across)
            row[x] = upper[left] + upper[right] + lower[left] + lower[right] + 2 >> 2
    elif across:
        source = plane[y >> down]
        for x in range(len(row) // 2):
            row[2 * x] = row[2 * x + 1] = source[x]
        row[-1] = source[(len(row) - 1) // 2]
    else:
        source = plane[y >> down]
        for x in range(len(row)):
            row[x] = source[x]


@kernel
def to_rgb(planes: Array, down: int, across: int, halve: bool, top: int, pixels: Array) -> None:
    """Fills `pixels` from row `top` on. The chroma is coarser by the shifts `down` and `across`."""
    height, width, _ = pixels.shape
    rows = np.empty((3, width), np.uint8)
    luma, blue, red = rows[0], rows[1], rows[2]
    for y in range(top, height):
        for plane in range(3):
            shift = min(plane, 1)
            _sample_row(planes[plane], y, down & shift, across & shift, halve, rows[plane])
        out = pixels[y].reshape(-1)
        for x in range(width):
            gray, cb, cr = (luma[x] << 12) + 2048, blue[x] - 128, red[x] - 128
            out[3 * x] = _byte(gray + 5743 * cr >> 12)
            out[3 * x + 1] = _byte(gray - 1410 * cb - 2925 * cr >> 12)
            out[3 * x + 2] = _byte(gray + 7258 * cb >> 12)
