"""What a loader holds on the devices and on the host, by count."""

import importlib.util
import itertools
import threading
import time

import jax
import numpy as np
import pytest

import jaxdata as jd
from jaxdata.device import resident
from jaxdata.device.placement import Placer, Target

MIB = 1 << 20


class Devices:
    """Watches the arrays that are placed."""

    def __init__(self):
        self.threads = set()
        self.most_bytes = 0
        self._before = jax.live_arrays()

    def held_bytes(self):
        known = set(map(id, self._before))
        # Reading an array makes one more for each shard, in the same memory.
        whole = [array for array in jax.live_arrays() if len(array.sharding.device_set) > 1]
        return sum(array.nbytes for array in whole if id(array) not in known)


@pytest.fixture(params=["cpu", "accelerator"])
def devices(request, monkeypatch):
    """For an accelerator, placing copies, and is never left to the caller."""
    watch, put, copies = Devices(), Target.put_unguarded, request.param == "accelerator"

    def watched_put(target, local):
        placed = put(target, local.copy() if copies else local)
        if local.size > 1:  # not scan's count
            watch.threads.add(threading.current_thread())
        watch.most_bytes = max(watch.most_bytes, watch.held_bytes())
        return placed

    monkeypatch.setattr(Target, "put_unguarded", watched_put)
    monkeypatch.setattr(Placer, "moves_no_data", not copies)
    yield watch
    assert not copies or threading.current_thread() not in watch.threads


class Rows(jd.Dataset):
    """Each row is filled with its index."""

    def __init__(self, size, row_bytes):
        self.size, self.width, self.furthest = size, row_bytes // 4, 0

    def __len__(self):
        return self.size

    def get_batch(self, indices):
        self.furthest = max(self.furthest, indices.max())
        return np.broadcast_to(indices.astype(np.int32)[:, None], (len(indices), self.width))


def first_value(batch):
    return np.asarray(batch)[0, 0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("transform", [None, lambda batch, key: batch])
def test_the_deep_queue_stays_on_the_host(devices, transform):
    rows = Rows(8 * 24, MIB // 4)
    loader = jd.Loader(rows, 8, threads=4, prefetch=12, transform=transform)
    batches = iter(loader)
    for step in range(24):
        assert first_value(next(batches)) == 8 * step
        if step == 8:
            wait_until(lambda: rows.furthest >= 8 * 18)
    # The caller's step, in and out of a transform, and two more.
    assert devices.most_bytes // (2 * MIB) <= (4 if transform else 3)


def test_the_next_steps_are_placed_while_the_caller_works_and_freed_by_close(devices, monkeypatch):
    monkeypatch.setattr("jaxdata.loader.autotuner._HURRIED", 0)
    rows = Rows(8 * 9, MIB // 4)
    for prefetched in (False, True):
        batches = jd.Loader(rows, 8, sharding="host" if prefetched else None)
        batches = jd.prefetch(batches) if prefetched else batches
        for _ in itertools.islice(batches, 3):
            del _
            wait_until(lambda: devices.held_bytes() == 4 * MIB)
        batches.close()
        wait_until(lambda: devices.held_bytes() == 0)


@pytest.mark.parametrize("way", ["loop", "scan", "prefetch"])
@pytest.mark.parametrize(("step_bytes", "steps"), [(MIB // 4, 80), (4 * MIB, 8)])
def test_the_devices_hold_three_steps_or_a_few_mib(devices, way, step_bytes, steps):
    rows = Rows(8 * steps, step_bytes // 8)
    loader = jd.Loader(rows, 8, threads=8, sharding="host" if way == "prefetch" else None)
    if way == "scan":
        firsts = loader.scan(lambda carry, batch: (carry, batch[0, 0]), None)[1].tolist()
    else:
        batches = jd.prefetch(loader) if way == "prefetch" else loader
        firsts = list(map(first_value, batches))
    assert firsts == list(range(0, 8 * steps, 8))
    running = max(step_bytes, 3 * MIB) if way == "scan" else 0
    assert devices.most_bytes < max(3 * step_bytes, 8 * MIB) + running + 999


@pytest.fixture
def buffers():
    """A copy of the module, which the threads of other tests' loaders do not use."""
    spec = importlib.util.find_spec("jaxdata.runtime.buffers")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_large_batches_are_made_in_the_same_memory_again(buffers, monkeypatch):
    monkeypatch.setattr(buffers, "_USUAL_SPARE_BYTES", MIB)
    mapped, sizes = buffers._mapped, []
    monkeypatch.setattr(buffers, "_mapped", lambda nbytes: sizes.append(nbytes) or mapped(nbytes))
    with buffers.reusing():
        for _ in range(10):
            batch = [buffers.empty([size], np.uint8) for size in (2 * MIB, 2 * MIB, MIB // 4)]
            del batch
        assert len(sizes) == 3
        other = threading.Thread(target=buffers.empty, args=([9 * MIB], np.uint8))
        other.start()
        other.join()
        assert sorted(map(len, buffers._spare.values())) == sorted(sizes)
    assert not buffers._spare


def test_memory_is_not_reused_while_a_view_or_a_device_has_it(buffers):
    with buffers.reusing():
        for keep in (lambda rows: rows.reshape(-1)[8:][::2], lambda rows: jax.device_put(rows[1])):
            (rows := buffers.empty((2, MIB // 4), np.int32)).fill(1)
            kept = jax.block_until_ready(keep(rows))
            del rows
            buffers.empty((2, MIB // 4), np.int32).fill(2)
            assert np.asarray(kept).max() == 1


@pytest.mark.parametrize("full", ["the host", "the device", "a device that does not tell"])
def test_resident_checks_the_memory_that_is_free_when_it_loads(monkeypatch, full):
    def exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    memory = {"bytes_limit": 9 * MIB, "bytes_in_use": 9 * MIB}
    monkeypatch.setattr(resident, "memory_stats", lambda device: memory)
    loader = jd.Loader(Rows(8, MIB // 8), 8, resident=True)
    memory["bytes_in_use"] = 0
    with monkeypatch.context() as patch:
        if full == "the host":
            patch.setattr(resident, "held_memory", lambda: resident.usable_memory() - MIB)
        elif full == "the device":
            patch.setitem(memory, "bytes_in_use", 8 * MIB)
        else:
            patch.setattr(Target, "put", exhausted)
        with pytest.raises(ValueError, match=r"do not fit.*Leave resident out"):
            iter(loader)
    assert len(list(loader)) == 1


def test_a_device_may_refuse_to_tell_its_memory(monkeypatch):
    def refuse(device):
        raise jax.errors.JaxRuntimeError("MemoryStats is only supported for PjRt devices")

    monkeypatch.setattr(jax.Device, "memory_stats", refuse)
    assert len(list(jd.Loader(np.arange(16), 8, resident=True))) == 2
