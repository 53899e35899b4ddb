"""However a host's rows are divided among workers, the batches are those of threads."""

import gzip
import itertools
import pickle
import threading
import time

import cloudpickle
import numpy as np
import pytest
from contract import assert_same
from crews import InProcess
from tfrecord_files import framed
from web_server import WebServer

import jaxdata as jd
from jaxdata.loader import division
from jaxdata.order import decision
from jaxdata.workers import team
from jaxdata.workers.base import Died

ROWS = jd.from_arrays({"x": np.arange(1003)})
SHUFFLES = [False, True, jd.ShardShuffle(64, 6), jd.StreamShuffle()]


def load(dataset, batch_size, **settings):
    return jd.Loader(dataset, batch_size, sharding="host", **settings)


@pytest.mark.parametrize("seed", range(40))
def test_random_settings(seed):
    rng = np.random.default_rng(seed)
    noisy = ROWS.random_map(lambda row, rng: row | {"draw": rng.random(), "text": str(row["x"])})
    dataset = [noisy, jd.mix([noisy, noisy[:77]], [2, 1], length=900)][seed % 2]
    settings = {
        "shuffle": SHUFFLES[rng.integers(4)],
        "remainder": rng.choice(["wrap", "pad", "drop", "short"]).item(),
        "epochs": 2,
    }
    batch_size = rng.choice([6, 48, 300, 600]).item()
    ours, theirs = (
        load(dataset, batch_size, workers=workers, **settings)
        for workers in (InProcess(rng.integers(1, 8).item()), None)
    )
    for loader in (ours, theirs):
        loader.seek(seed % 3)
    assert_same(list(ours), list(theirs))
    assert ours.stats.stage_seconds["map"] > 0


@pytest.mark.parametrize("batch_size", [4, 512])
def test_batches_are_the_callers_to_change(batch_size):
    ragged = np.fromiter((np.zeros(5000 + n % 2) for n in range(512)), object)
    rows = jd.from_arrays({"even": np.zeros((512, 999)), "ragged": ragged})
    batch = next(iter(load(rows, batch_size, workers=InProcess(2))))
    assert batch["even"].flags.writeable and batch["ragged"][-1].flags.writeable


def division_of(loader):
    iter(loader)
    found = loader._feed._ahead.division
    loader.close()
    return found


@pytest.mark.parametrize(
    ("rows", "batch_size", "workers", "task_rows"),
    [
        (ROWS.map(lambda row: np.zeros(4 << 20, np.uint8)), 2, 2, 2),
        (ROWS.map(lambda row: bytes(3 << 20)), 2, 2, 2),
        (ROWS[:40], 2, 4, 10),
        (jd.from_arrays(np.arange(99_999)), 2048, 17, 241),
    ],
)
def test_a_task_stays_small(rows, batch_size, workers, task_rows):
    found = division_of(load(rows, batch_size, workers=InProcess(workers)))
    assert -(-found.count * batch_size // found.shares) == task_rows


def test_turns_fit_the_memory(shards, monkeypatch):
    monkeypatch.setattr(division, "usable_memory", lambda: 64 << 20)
    with WebServer(shards) as server:
        records = jd.tfrecord([f"{server.url}/plain-{number}" for number in range(16)])
        found = division_of(load(records, 128, workers=InProcess(4)))
    assert 2 << 20 < found.groups * found.turn * 128 * 4096 <= 8 << 20


def test_a_short_scan_is_shared_by_the_workers():
    readers = ROWS.map(lambda row: threading.get_native_id())
    _, found = jd.Loader(readers, 8, remainder="drop", workers=InProcess(4)).scan(lambda *a: a, 0)
    assert len(np.unique(found)) == 4


MEETING = threading.Barrier(6, timeout=20)


def meet():
    """It is pickled by name, so all copies of a job share the barrier."""
    MEETING.wait()


def test_every_worker_collates_at_once():
    def collate(rows):
        batch = np.reshape(rows, (768, 1))
        if 20 <= rows[0] // 768 < 26:
            meet()
        return batch

    assert (
        len(list(load(jd.from_source(range(768 * 30), collate), 768, workers=InProcess(6)))) == 30
    )
    assert not MEETING.broken


@pytest.mark.parametrize(("batch_size", "shuffle"), [(300, False), (12, jd.ShardShuffle(8, 6))])
def test_dtypes_and_columns_may_differ_between_shares(batch_size, shuffle):
    numbers = ROWS.map(lambda row: {"x": int(row["x"]) if row["x"] % 400 else 0.5})
    lists = ROWS.map(lambda row: {"words": ["a"] * int(row["x"] % 400 == 0)})
    for rows in (numbers, lists):
        ours, theirs = (
            load(rows, batch_size, shuffle=shuffle, epochs=2, workers=workers)
            for workers in (InProcess(3), None)
        )
        assert_same(list(ours), list(theirs))


def test_dtypes_that_clash_between_shares_give_the_error_of_threads():
    rows = ROWS.map(lambda row: np.datetime64("2020") if row["x"] < 256 else 0.5)
    with pytest.raises(ValueError, match="cannot be stacked"):
        list(load(rows, 512, workers=InProcess(2)))


def test_an_object_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"Workers need a copy.*_thread.lock"):
        list(load(ROWS.map(lambda row: lock and row), 8, workers=InProcess(1)))


def test_a_collation_sees_whole_batches():
    longest = jd.from_source(range(2000), lambda rows: np.full(len(rows), max(rows)))
    assert_same(list(load(longest, 512, workers=InProcess(4))), list(load(longest, 512)))


def test_shapes_may_differ_between_batches_but_not_inside_one():
    rows = ROWS.map(lambda row: np.zeros(1 + row["x"] // 256 + (row["x"] == 900)))
    loader = load(rows, 256, workers=InProcess(2))
    with pytest.raises(ValueError, match=r"cannot be stacked.*example 900"):
        for batch in loader:
            assert batch.shape == (256, loader.step)
    assert loader.step == 3


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_an_error_comes_at_its_own_step_with_its_record(shuffle):
    failing = ROWS.map(lambda row: 1 // (int(row["x"]) - 700))
    found = []
    for workers in (None, InProcess(3)):
        loader = load(failing, 12, shuffle=shuffle, workers=workers)
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
        found.append((loader.step, caught.value.__notes__))
    assert found[0] == found[1]
    assert "in <lambda>" in str(caught.value.__cause__)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """16 files of 2 MiB."""
    folder, rng = tmp_path_factory.mktemp("shards"), np.random.default_rng(0)
    for number in range(16):
        content = framed([rng.bytes(4080) for _ in range(512)])
        (folder / f"plain-{number}").write_bytes(content)
        (folder / f"gzip-{number}").write_bytes(gzip.compress(content, 1))
    return folder


@pytest.mark.parametrize(
    ("kind", "shuffle"),
    [("plain", False), ("plain", "global"), ("plain", "stream"), ("gzip", "stream")],
)
def test_no_two_workers_fetch_the_same_bytes(shards, kind, shuffle, monkeypatch):
    monkeypatch.setattr(decision, "_STREAMS", 16)
    shuffle = {"global": jd.GlobalShuffle(), "stream": jd.StreamShuffle(256)}.get(shuffle, False)
    with WebServer(shards) as server:
        urls = [f"{server.url}/{kind}-{number}" for number in range(16)]
        loader = load(jd.tfrecord(urls), 64, shuffle=shuffle, workers=InProcess(4))
        server.bytes_sent = 0
        # At its very end, an epoch reads ahead into the next.
        assert len({row for batch in itertools.islice(loader, 64) for row in batch}) == 4096
        loader.close()
        assert 0.5 <= server.bytes_sent / (32 << 20) < 1.25
        assert loader.stats.bytes_used >= 4096 * 4096


def test_workers_read_ahead(shards, monkeypatch):
    heard = []
    with WebServer(shards) as server:
        dataset = jd.tfrecord([f"{server.url}/plain-{number}" for number in range(16)])
        monkeypatch.setattr(type(dataset.source), "prefetch", lambda _, r: heard.extend(r.indices))
        next(iter(loader := load(dataset, 64, shuffle=True, workers=InProcess(2))))
        assert {*loader.indices_at(6)} <= {*heard}


def test_workers_get_no_index(shards):
    dataset = jd.tfrecord(shards / "plain-*")
    assert len(pickled := cloudpickle.dumps(dataset)) < 16 * 512
    assert pickle.loads(pickled)[5000] == dataset[5000]


def test_filter_cache_and_pack_give_what_threads_do():
    def make(**settings):
        documents = ROWS.map(lambda row: np.arange(row["x"] % 9))
        kept = documents.filter(lambda tokens: len(tokens) != 3, **settings)
        return jd.pack(kept, 8, **settings).to_numpy(), kept.cache(**settings).to_numpy()

    assert_same(make(workers=InProcess(3)), make())


def test_the_share_of_a_worker_that_never_comes_goes_to_the_others(monkeypatch):
    class OneIsMissing(InProcess):
        def starter(self, job):
            workers = [InProcess.starter(self, job)() for _ in range(self.count)]
            workers[1].receive = lambda: time.sleep(2) or self.refuse()
            return workers.pop

        def refuse(self):
            raise Died("It never came.")

    monkeypatch.setattr(team, "_PATIENCE_SECONDS", 0.05)
    loader = load(ROWS, 10, workers=OneIsMissing(3))
    assert_same(list(loader), list(load(ROWS, 10)))
    loader.close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"workers": 4}, "pass processes=n"), ({"workers": InProcess(1), "processes": 1}, "not both")],
)
def test_refusals(settings, message):
    for call in (lambda **s: load(ROWS, 1, **s), ROWS.cache, lambda **s: ROWS.filter(bool, **s)):
        with pytest.raises((TypeError, ValueError), match=message):
            call(**settings)
