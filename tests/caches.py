"""What the tests of caches share."""

import numpy as np

import jaxdata as jd

NUMBERS = jd.from_arrays({"x": np.arange(300)})
# No sample of rows holds this one, so only a cache's name or record can tell that it has changed.
RARE = 1


def entries(folder):
    return sorted(index.parent for index in folder.glob("*/index*"))


def replace(row, value):
    return value if row["x"] == RARE else 0
