"""The loops that give rows to examples which have several lengths.

An example's *level* is the largest share that it takes of any track, and it is listed under that
track. A row takes examples from the list of its emptiest track, so that all fill together.
Only integers are used, so every machine finds the same rows.
"""

import numpy as np

from jaxdata.indices import Array, Indices
from jaxdata.runtime.jit import inlined, kernel, uncounted

LEVELS = 1 << 10
# A search goes on among examples that are a quarter smaller after so many that do not fit.
_MOST_MISSES = 16
# With a seed, an example is listed as smaller than it is by up to so many 1024ths.
_MOST_DISCOUNT = 31
# The ways to fill a row. None is best for all data, so each group tries them.
_LARGEST_FIRST, _IN_TURN, _PACED = range(3)


@kernel
def fit(
    sizes: Indices,
    lengths: Indices,
    most: int,
    noise: Array,
    group_starts: Indices,
    order: Indices,
    counts: Indices,
) -> int:
    """Writes the examples row after row into `order`, and how many each row has into `counts`.

    Args:
        sizes: For each example, its length in each track.
        most: How many examples a row may have.
        noise: Random numbers, or zeros, that vary the lists. Its length is a power of two.

    Returns:
        The number of rows.
    """
    rows = 0
    for group in range(len(group_starts) - 1):
        start, stop = group_starts[group], group_starts[group + 1]
        members, heads = _listed(sizes[start:stop], lengths, noise)
        listed = np.empty((len(members), len(lengths)), np.int64)
        totals = np.zeros(len(lengths), np.int64)
        for place in range(len(members)):
            for track in range(len(lengths)):
                listed[place, track] = sizes[start + members[place], track]
                totals[track] += listed[place, track]
        best, fewest = np.empty(len(members), np.int64), len(members) + 1
        found = np.empty_like(best)
        least = _rows_needed(totals, lengths, len(members), most)
        for way in range(3 if most < lengths.sum() else 2):
            count = _fill(listed, heads, lengths, totals.copy(), most, way, found)
            if count < fewest:
                fewest, best, found = count, found, best
            if fewest <= least + least // 256:
                break
        for place in range(len(members)):
            found[members[place]] = best[place]
        _gather(found, start, order[start:stop], counts[rows : rows + fewest])
        rows += fewest
    return rows


@inlined
def _gather(rows: Indices, start: int, order: Indices, counts: Indices) -> None:
    """Lists the examples by their `rows`, which come in the order of their first examples."""
    numbers, seen = np.full(len(counts), -1), 0
    for row in rows:
        if numbers[row] < 0:
            numbers[row], counts[seen] = seen, 0
            seen += 1
        counts[numbers[row]] += 1
    places = np.zeros_like(numbers)
    for number in range(1, len(counts)):
        places[number] = places[number - 1] + counts[number - 1]
    for example in range(len(rows)):
        order[places[numbers[rows[example]]]] = start + example
        places[numbers[rows[example]]] += 1


@inlined
def _rows_needed(totals: Indices, lengths: Indices, examples: int, most: int) -> int:
    rows = -(-examples // most)
    for track in range(len(lengths)):
        rows = max(rows, -(-totals[track] // lengths[track]))
    return rows


@inlined
def _level(size: int, length: int) -> int:
    return size * LEVELS // length


@inlined
def _slot(track: int, level: int) -> int:
    return track * (LEVELS + 1) + LEVELS - level


@inlined
def _listed(sizes: Indices, lengths: Indices, noise: Array) -> tuple[Indices, Indices]:
    """The examples by track and falling level, and where each slot starts among them."""
    slots = np.empty(len(sizes), np.int64)
    heads = np.zeros(len(lengths) * (LEVELS + 1) + 1, np.int64)
    for example in range(len(sizes)):
        widest, level = 0, -1
        for track in range(len(lengths)):
            own = _level(sizes[example, track], lengths[track])
            if own > level:
                widest, level = track, own
        level -= level * (noise[example & (len(noise) - 1)] & _MOST_DISCOUNT) // LEVELS
        slots[example] = _slot(widest, level)
        heads[slots[example]] += 1
    for slot in range(1, len(heads)):
        heads[slot] += heads[slot - 1]
    members, ends = np.empty_like(slots), heads.copy()
    for example in range(len(sizes) - 1, -1, -1):
        slot = slots[example]
        heads[slot] -= 1
        # A shuffle of the slot, one example at a time.
        other = heads[slot] + (noise[example & (len(noise) - 1)] >> 8) % (ends[slot] - heads[slot])
        members[heads[slot]] = members[other]
        members[other] = example
    return members, heads


@uncounted
@inlined
def _free(after: Indices, place: int) -> int:
    """The first place from this one on whose example has no row yet."""
    while after[place] != place:
        after[place] = after[after[place]]
        place = after[place]
    return place


@uncounted
@inlined
def _fits(sizes: Indices, place: int, rooms: Indices) -> bool:
    spare = 0
    for track in range(len(rooms)):
        spare |= rooms[track] - sizes[place, track]
    return spare >= 0


@uncounted
@inlined
def _largest(
    sizes: Indices, heads: Indices, after: Indices, rooms: Indices, track: int, level: int
) -> int:
    """The place of a large example of this track that fits, from `level` down, or -1."""
    end, place, misses = heads[_slot(track, -1)], _free(after, heads[_slot(track, level)]), 0
    while place < end:
        if _fits(sizes, place, rooms):
            return int(place)
        place, misses = place + 1, misses + 1
        if misses % _MOST_MISSES == 0:
            level = level * 3 // 4 if level else -1
            place = max(place, heads[_slot(track, level)])
        place = _free(after, place)
    return -1


@uncounted
@inlined
def _best(
    sizes: Indices,
    heads: Indices,
    after: Indices,
    lengths: Indices,
    rooms: Indices,
    shares: int,
    levels: Indices,
) -> int:
    """The place of an example for one of `shares` of the room, from the emptiest track, or -1."""
    for track in range(len(lengths)):
        levels[track] = _level(rooms[track], lengths[track] * shares)
    for _ in range(len(lengths)):
        emptiest = 0
        for track in range(len(lengths)):
            if levels[track] > levels[emptiest]:
                emptiest = track
        place = _largest(sizes, heads, after, rooms, emptiest, levels[emptiest])
        if place >= 0:
            return int(place)
        levels[emptiest] = -1
    return -1


@inlined
def _fill(
    sizes: Indices,
    heads: Indices,
    lengths: Indices,
    totals: Indices,
    most: int,
    way: int,
    rows: Indices,
) -> int:
    """Fills one row after another, and returns their count.

    Taking the largest that fits can leave only small examples, with too few places for them. So
    a row may first take examples of all sizes in turn, until one does not fit. Or it is paced,
    and saves room for as many examples as the remaining rows must have on average.
    """
    after, left, row = np.arange(len(sizes) + 1), len(sizes), 0
    rooms, levels = np.empty_like(lengths), np.empty_like(lengths)
    # An odd stride visits every place once, and the golden ratio spreads the visits.
    mask = 1
    while mask < left:
        mask = 2 * mask + 1
    stride, turn = mask * 618 // 1000 | 1, 0
    while left:
        for track in range(len(lengths)):
            rooms[track] = lengths[track]
        due = -(-left // _rows_needed(totals, lengths, left, most)) if way == _PACED else 0
        count, in_turn = 0, way == _IN_TURN
        while count < most:
            shares = max(due - count, 1) if count else 1
            if in_turn and count < min(left, max(most - 1, 1)):
                while turn >= len(sizes) or after[turn] != turn:
                    turn = (turn + stride) & mask
                in_turn = _fits(sizes, turn, rooms)
            else:
                in_turn = False
            place = turn if in_turn else _best(sizes, heads, after, lengths, rooms, shares, levels)
            if place >= 0:
                rows[place], after[place] = row, place + 1
                for track in range(len(lengths)):
                    rooms[track] -= sizes[place, track]
                    totals[track] -= sizes[place, track]
                count += 1
            elif shares > 1:
                due = count + shares * 3 // 4
            else:
                break
        left, row = left - count, row + 1
    return row
