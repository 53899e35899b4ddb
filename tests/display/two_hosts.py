"""What each of two hosts prints."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout

import jax
import numpy as np

import jaxdata as jd

address, count, index = sys.argv[1], *map(int, sys.argv[2:])
jax.distributed.initialize(address, count, index)
with redirect_stderr(io.StringIO()) as bar, redirect_stdout(io.StringIO()) as table:
    [batch] = jd.Loader({"n": np.arange(4), "text": list("abcd")}, 4, progress=True)
    jd.show(batch)
assert bool(bar.getvalue()) == (index == 0)
assert "".join(table.getvalue().split()) == ["ntext0a1b", "ntext2c3d"][index]
