import itertools
import threading
import time

import grain
import jax
import numpy as np
import pytest
from contract import assert_same

import jaxdata as jd


def test_a_generator_may_reuse_its_buffer():
    def batches():
        buffer = np.empty((8, 16), np.int64)
        for step in range(100):
            buffer[:] = step
            yield {"x": buffer, "name": [str(step)] * 8}

    placed = jd.prefetch(batches())
    seen = list(placed)
    assert [(int(b["x"][7, 7]), b["name"][0]) for b in seen] == [(i, str(i)) for i in range(100)]
    assert len(seen[0]["x"].addressable_shards) == 8
    assert placed.stats.examples == 800
    assert list(placed) == []


def test_a_grain_iterator_resumes_from_the_last_batch_handed_over():
    dataset = grain.MapDataset.range(400).shuffle(seed=0).to_iter_dataset().batch(8)
    unbroken = list(jd.prefetch(dataset))
    first, second = jd.prefetch(dataset), jd.prefetch(dataset)
    start = first.get_state()
    list(itertools.islice(first, 7))
    second.set_state(first.get_state())
    assert_same(list(second), unbroken[7:])
    first.set_state(start)
    assert_same(list(first), unbroken)


def test_tf_data():
    tf = pytest.importorskip("tensorflow")
    placed = list(jd.prefetch(tf.data.Dataset.range(32).batch(8), jax.devices()[1]))
    assert np.concatenate(placed).tolist() == list(range(32))


def test_steps_takes_no_more_than_it_needs():
    batches = (np.full(8, step) for step in itertools.count())
    assert len(list(jd.prefetch(batches, steps=30))) == 30
    assert next(batches)[0] == 30
    with pytest.raises(ValueError, match="ran dry after 2"):
        list(jd.prefetch([np.ones(8)] * 2, steps=3))


def test_an_error_comes_after_the_batches_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(jd.prefetch(np.full(8, 1 // (40 - step)) for step in range(50)))
    assert len(seen) == 40


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([1, 2], "Batch the data first"),
        ([np.ones(3)], "3 rows cannot be split"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises(ValueError, match=message):
        list(jd.prefetch(batches))


def test_one_host_holds_everything():
    assert jd.host_shard() == jd.host_shard("host") == (0, 1)
    with pytest.raises(TypeError, match="no get_state"):
        jd.prefetch([]).get_state()


def test_an_iterator_that_broke_off_does_not_pass_for_finished():
    batches = jd.prefetch(np.full(8, 1 // step) for step in range(2))
    for error in (ZeroDivisionError, RuntimeError):
        with pytest.raises(error):
            next(batches)


def test_a_generator_stays_on_one_thread(monkeypatch):
    monkeypatch.setattr("jaxdata.loader.pipeline._IDLE_SECONDS", 0.001)
    threads = set()
    for _ in jd.prefetch(threads.add(threading.current_thread()) or np.ones(8) for _ in range(99)):
        time.sleep(0.002)
    assert len(threads) == 1
