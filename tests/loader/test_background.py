import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
from contract import assert_same
from crews import is_running

import jaxdata as jd
from jaxdata.loader import pipeline
from jaxdata.loader.autotuner import Autotuner
from jaxdata.loader.chunk import Chunk
from jaxdata.runtime import buffers


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("jaxdata-worker")}


def fail_at_777(value):
    if value == 777:
        raise KeyError("no such thing")
    return value


@pytest.mark.parametrize("speed", [{}, {"threads": 0}, {"threads": 4}, {"processes": 2}])
def test_an_error_comes_at_its_own_step_with_its_example(speed):
    dataset = jd.from_arrays(np.arange(2000)).map(lambda value: fail_at_777(value))
    loader = jd.Loader(dataset, 8, shuffle=True, **speed)
    bad_step = next(step for step in range(250) if 777 in loader.indices_at(step))
    seen = []
    with pytest.raises(KeyError) as caught:
        seen.extend(loader)
    assert len(seen) == loader.step == bad_step
    text = "".join(traceback.format_exception(caught.value))
    assert "in fail_at_777" in text
    assert f"example 777 for step {bad_step}" in text
    if not speed:
        loader.seek(bad_step + 1)
        assert len(list(loader)) == 249 - bad_step


def test_stop_iteration_in_a_dataset_does_not_end_the_loop():
    dataset = jd.from_arrays(np.arange(8)).map_batch(lambda batch: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(jd.Loader(dataset, 8))


def test_prefetch_is_bounded_and_runs_on_into_the_next_loop():
    asked = []
    dataset = jd.from_arrays(np.arange(80)).map(lambda value: asked.append(value) or value)
    loader = jd.Loader(dataset, 8, shuffle=True, prefetch=3)
    assert len(list(loader)) == 10
    wait_until(lambda: len(asked) == 13 * 8)
    time.sleep(0.1)
    assert len(asked) == 13 * 8


def test_threads_share_one_slow_batch_when_few_may_be_ahead():
    threads = set()

    def slow(batch):
        threads.add(threading.current_thread().name)
        time.sleep(0.002 * len(batch))
        return batch

    dataset = jd.from_arrays(np.arange(256)).map_batch(slow)
    batches = list(jd.Loader(dataset, 32, threads=4, prefetch=1))
    assert np.concatenate(batches).tolist() == list(range(256))
    assert any(name.startswith("jaxdata-map") for name in threads)


def test_threads_that_slow_each_other_down_keep_their_chunks():
    def steps_a_chunk(threads):
        tuner = Autotuner(threads, None)
        tuner.learn(Chunk(0, 100, nbytes=100, read_seconds=0.01 * threads))
        return tuner.count

    assert steps_a_chunk(2) == steps_a_chunk(16) == 50


def test_abandoned_loops_leave_nothing_behind():
    before, descriptors = workers(), len(os.listdir("/dev/fd"))
    rows = np.zeros((1000, 1 << 14), np.uint8)
    for _ in range(1000):
        next(iter(jd.Loader(rows, 8, shuffle=True)))
    gc.collect()
    wait_until(lambda: workers() <= before)
    assert len(os.listdir("/dev/fd")) <= descriptors
    wait_until(lambda: not buffers._spare)


def test_an_idle_loader_has_no_threads_and_wakes_up(monkeypatch):
    monkeypatch.setattr(pipeline, "_IDLE_SECONDS", 0.01)
    before = workers()
    loader = jd.Loader(np.arange(80_000), 8)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: workers() <= before)
    assert next(itertools.islice(batches, 2000, None))[0] == 2001 * 8
    loader.close()
    assert next(batches)[0] == 2002 * 8


def test_a_long_wait_is_logged_with_its_file(monkeypatch, caplog):
    class Stuck(jd.Dataset):
        def __len__(self):
            return 8

        def get_batch(self, indices):
            wait_until(lambda: caplog.text)
            return indices

        def locate(self, index):
            return jd.Location("slow.bin", index)

    monkeypatch.setattr(pipeline, "_SECONDS_BEFORE_COMPLAINING", 0.05)
    list(jd.Loader(Stuck(), 8))
    assert "for step 0, which reads slow.bin" in caplog.text


@pytest.mark.parametrize("culprit", ["read", "map", "step"])
def test_stats_blame_the_stage_that_sleeps(culprit):
    def pause(stage, rows=8):
        time.sleep(0.003 * rows * (stage == culprit))

    class Source(jd.Dataset):
        def __len__(self):
            return 160

        def get_batch(self, indices):
            pause("read", len(indices))
            return indices

    loader = jd.Loader(Source().map(lambda x: pause("map", 1) or x), 8, threads=1)
    for _ in loader:
        pause("step")
    stats = loader.stats
    assert (stats.bottleneck, stats.batches, stats.examples) == (culprit, 20, 160)
    assert stats.advice in repr(stats)


def test_substituted_rows_are_counted_and_masked(caplog):
    class Damaged(jd.Dataset):
        def __len__(self):
            return 20

        def get_batch(self, indices):
            for index in {0, 11} & set(indices.tolist()):
                raise jd.DataError("bad", file="f", record=index)
            return indices

    from jaxdata.views.dataset import SourceDataset, source_of
    from jaxdata.views.substitute import with_error_policy

    dataset = SourceDataset(with_error_policy(source_of(Damaged()), "substitute"))
    for resident in (False, True):
        loader = jd.Loader(dataset, 8, remainder="pad", resident=resident)
        values, mask = map(np.concatenate, zip(*loader, strict=True))
        assert values[[0, 11]].tolist() == [1, 1]
        assert values[mask].tolist() == [i for i in range(20) if i not in (0, 11)]
        assert (loader.stats.substituted, loader.stats.examples) == (2, 20)
    assert caplog.text.count("f, record 11: bad") == 1


def test_progress_shows_a_bar(capsys):
    assert len(list(jd.Loader(np.arange(80), 8, progress=True))) == 10
    assert "10/10" in capsys.readouterr().err


def test_processes_give_the_same_batches_and_a_death_costs_only_time():
    dataset = jd.from_arrays(np.arange(500)).random_map(
        lambda x, rng: (x + rng.random(), os.getpid())
    )
    settings = {"shuffle": True, "epochs": 2, "remainder": "pad"}
    loader = jd.Loader(dataset, 8, processes=2, **settings)
    batches = list(loader)
    assert_same(
        [(x, mask) for (x, _), mask in batches],
        [(x, mask) for (x, _), mask in jd.Loader(dataset, 8, **settings)],
    )
    children = {int(pid[0]) for (_, pid), _ in batches}
    assert len(children - {os.getpid()}) == 2

    os.kill(min(children), signal.SIGKILL)
    again = [list(loader) for _ in range(3)][-1]
    assert_same(again[-1][0][0], loader.batch_at(loader.step - 1)[0][0])
    children |= {int(pid[0]) for (_, pid), _ in again}
    assert len(children - {os.getpid()}) == 3
    loader.close()
    wait_until(lambda: not any(map(is_running, children - {os.getpid()})))


def start(program, tmp_path):
    script = tmp_path / "program.py"
    script.write_text("import os, time, numpy as np, jaxdata as jd\n" + textwrap.dedent(program))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, script], text=True, start_new_session=True, **pipes)


def test_exit_is_quiet_with_busy_and_stuck_threads(tmp_path):
    program = """
        stuck = jd.from_arrays(np.arange(99)).map(lambda x: time.sleep(3600 * (x > 7)) or x)
        loops = [iter(jd.Loader(data, 8, epochs=None)) for data in (stuck, np.ones((9999, 99)))]
        print([len(next(loop)) for loop in loops])
    """
    with start(program, tmp_path) as process:
        assert process.communicate(timeout=100) == ("[8, 8]\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize("processes", [0, 1])
def test_ctrl_c_is_quiet_and_children_stay_off_the_script_and_the_accelerator(tmp_path, processes):
    program = f"""
        def look(x):
            time.sleep(3600 * (x >= 128))
            return os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not {processes}
        try:
            dataset = jd.from_arrays(np.arange(999)).map(look)
            for batch in jd.Loader(dataset, 128, processes={processes}):
                print(batch.all(), flush=True)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    """
    with start(program, tmp_path) as process:
        assert process.stdout.readline() == "True\n"
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=20) == ("interrupted\n", "")


def test_import_is_light_and_arrays_need_no_numba(tmp_path):
    program = """
        import sys
        from jax._src import xla_bridge
        print(xla_bridge.backends_are_initialized())
        list(jd.Loader(np.arange(64), 8, shuffle=jd.ShardShuffle()))
        heavy = "numba grain fsspec pooch tqdm pyarrow cv2 PIL matplotlib tensorflow torch".split()
        print([name for name in heavy if name in sys.modules])
    """
    with start(program, tmp_path) as process:
        assert process.communicate(timeout=100) == ("False\n[]\n", "")


def test_a_loader_that_its_own_map_refers_to_is_freed():
    class Trainer:
        def __init__(self):
            self.loader = jd.Loader(jd.from_arrays(np.ones(99)).map(self.same), 8, shuffle=True)
            next(iter(self.loader))

        def same(self, example):
            return example

    trainer = weakref.ref(Trainer())
    wait_until(lambda: gc.collect() is None or trainer() is None)


def test_the_error_of_a_collate_that_needs_a_whole_batch_is_kept():
    dataset = jd.from_source(range(8), lambda rows: np.reshape(rows, (2, 4)) + 1 // (5 not in rows))
    with pytest.raises(ZeroDivisionError):
        list(jd.Loader(dataset, 8))
