import pickle

import pytest
from forking import assert_in_child, stopped_inside

from jaxdata.runtime.locks import Lock, RLock


@pytest.mark.parametrize("kind", [Lock, RLock])
def test_a_held_lock_is_free_in_a_child_and_in_a_copy(kind):
    def hold(stop):
        with lock:
            stop()

    lock = kind()
    with stopped_inside(hold):
        assert_in_child(lambda: lock.acquire(blocking=False))
        assert pickle.loads(pickle.dumps(lock)).acquire(blocking=False)
        assert not lock.acquire(blocking=False)
    assert lock.acquire(blocking=False)


def test_only_an_rlock_can_be_taken_twice():
    with (plain := Lock()), (reentrant := RLock()):
        assert plain.locked()
        assert not plain.acquire(blocking=False)
        assert reentrant.acquire(blocking=False)
    assert not plain.locked()
