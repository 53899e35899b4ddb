"""Seeded damage to valid files."""

import os

import numpy as np

_EXTREMES = (
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\0\0\0\0",
    b"\xff\xff\xff\x7f",
    b"77777777",
)


def mutations(content, count, focus=None):
    """Damaged copies: `count`, or $JAXDATA_FUZZ. Most damage is at the offsets in `focus`."""
    rng = np.random.default_rng(len(content))
    for _ in range(int(os.environ.get("JAXDATA_FUZZ", count))):
        data = bytearray(content)
        for kind in rng.integers(8, size=rng.integers(1, 3)):
            near = focus is not None and rng.random() < 0.8
            at = int(focus[rng.integers(len(focus))] if near else rng.integers(len(content)))
            if kind == 0:
                del data[at:]
            elif kind == 1:
                data[at:at] = rng.bytes(int(rng.integers(1, 9)))
            elif kind in (2, 3):
                extreme = _EXTREMES[rng.integers(len(_EXTREMES))]
                data[at : at + len(extreme)] = extreme
            else:
                data[at : at + 1] = rng.bytes(1)
        yield bytes(data)
