import threading

import numpy as np
import pytest
from contract import check_dataset

import jaxdata as jd

NUMBERS = jd.from_arrays({"x": np.arange(10_000)}, classes=["a"])


def test_keeps_the_accepted_rows_in_order_and_asks_once():
    asked = []
    kept = NUMBERS.filter(lambda row: asked.append(row["x"]) or row["x"] % 97 == 3)
    assert check_dataset(kept)["x"].tolist() == list(range(3, 10_000, 97))
    assert sorted(asked) == list(range(10_000))
    assert (kept.locate(1).record, kept.classes) == (100, ("a",))


def test_nothing_may_be_left():
    nothing = NUMBERS[:50].filter(lambda row: None)
    assert len(nothing) == len(nothing.filter(bool)) == 0


def test_a_state_knows_which_rows_were_kept():
    even, odd = (NUMBERS[:40].filter(lambda row, r=r: row["x"] % 2 == r) for r in (0, 1))
    with pytest.raises(ValueError, match="other data"):
        jd.Loader(odd, 4, sharding="host").set_state(
            jd.Loader(even, 4, sharding="host").get_state()
        )


def test_an_error_in_the_predicate_leaves_no_thread():
    with pytest.raises(ZeroDivisionError):
        NUMBERS.filter(lambda row: 1 // int(row["x"] - 500))
    assert not [thread for thread in threading.enumerate() if "jaxdata-pass" in thread.name]


def test_refusals():
    with pytest.raises(TypeError, match="needs a function"):
        NUMBERS.filter([True])
    with pytest.raises(TypeError, match="one truth value, but for example 0"):
        NUMBERS.filter(lambda row: row)
    with pytest.raises(ValueError, match="filter would freeze the random step"):
        NUMBERS.random_map(lambda row, rng: row).filter(bool)
    with pytest.raises(ValueError, match="Apply filter to each dataset before you mix"):
        jd.mix([NUMBERS], [1]).filter(bool)
