import numpy as np
import pytest
from scipy import stats

import jaxdata as jd
from jaxdata.core.blocks import Blocks
from jaxdata.core.pieces import Pieces
from jaxdata.indices import starts_of
from jaxdata.order.stream_order import StreamOrder


class Files(jd.Source):
    """Files that take no room, and must be scanned. A row is its own index."""

    def __init__(self, counts, row_bytes=100_000, first=0):
        self.blocks = Blocks.of_files(counts, [int(count) * row_bytes for count in counts])
        self.pieces = Pieces.of(self.blocks, scanned=True)
        self.size, self.first = int(sum(counts)), first

    def read(self, request):
        return request.indices + self.first

    def key(self):
        return "files-1", self.first


def uneven(files, rows=400, seed=0):
    return np.random.default_rng(seed).integers(rows * 9 // 10, rows * 11 // 10, files)


def steps_of(dataset, batch_size, steps, shuffle=True):
    loader = jd.Loader(dataset, batch_size, shuffle=shuffle, sharding="host", threads=0)
    return np.array([loader.batch_at(step) for step in range(steps)])


def order_of(dataset, batch_size, shuffle=True):
    return jd.Loader(dataset, batch_size, shuffle=shuffle, sharding="host").get_state()["shuffle"]


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_is_a_permutation_however_it_is_asked(seed):
    rng = np.random.default_rng(seed)
    cuts = starts_of(rng.choice([1, 2, 50, 1000, 9000], rng.integers(1, 40)))
    size, lanes = int(cuts[-1]), int(rng.choice([1, 3, 16, 256]))
    settings = int(rng.choice([1, 100, 10**4, 10**18])), lanes, lanes * int(rng.choice([1, 5]))
    order = StreamOrder(cuts, None, seed, *settings)
    whole = order.in_epoch(2, np.arange(size))
    assert np.array_equal(np.sort(whole), np.arange(size))
    positions = rng.integers(size, size=9)
    assert np.array_equal(order.in_epoch(2, positions), whole[positions])


@pytest.mark.parametrize("window", [2, 5, 16, 300])
def test_a_window_is_shuffled_evenly(window):
    size = window * 4000
    found = StreamOrder(np.array([0, size]), None, 0, window, 1, 1).in_epoch(0, np.arange(size))
    places = found.reshape(-1, window) % window
    gaps = (places[:, 1] - places[:, 0]) % window - 1
    for counts in (np.bincount(places[:, 0]), np.bincount(places[:, -1]), np.bincount(gaps)):
        assert len(counts) == 1 or stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("files", "lanes"), [(1024, 256), (300, 256), (100, 64)])
def test_files_are_read_forwards_from_their_starts_and_few_at_once(files, lanes):
    source = Files(uneven(files))
    dataset, file_starts = jd.from_source(source), source.blocks.file_starts
    assert order_of(dataset, 1024)["parallelism"] == lanes
    batches = steps_of(dataset, 1024, source.size // 1024)
    reached = file_starts[:-1].copy()
    for batch in batches:
        numbers = file_starts.searchsorted(batch, "right") - 1
        assert len(set(numbers)) < 1.2 * lanes
        assert np.all(batch - reached[numbers] <= 3 * 1024 // lanes)
        np.maximum.at(reached, numbers, batch)


def test_sorted_files_mix_on_each_device_and_anew_each_epoch():
    dataset = jd.from_source(Files([400] * 64))
    batches = steps_of(dataset, 256, 200)
    assert min(len(set(rows)) for rows in (batches // 400).reshape(-1, 32)) >= 8
    assert len(set(batches[0] // 400) & set(batches[100] // 400)) == 64
    assert not np.array_equal(batches[0] // 400, batches[100] // 400)


def test_a_few_files_are_cut_into_runs_so_that_they_mix():
    dataset = jd.from_source(Files([40_000] * 2))
    assert not order_of(dataset, 64)["whole_files"]
    assert len(set(steps_of(dataset, 64, 4).ravel() // 400)) > 100


def test_a_subset_in_any_order_comes_as_the_sorted_one_does():
    dataset = jd.from_source(Files(uneven(100)))
    rows = np.random.default_rng(0).permutation(len(dataset))[:30_000]
    expected = steps_of(dataset.subset(np.sort(rows)), 64, 5)
    halves = rows[rows < 20_000], rows[rows >= 20_000]
    for same in (dataset.subset(rows), dataset.subset(rows[::-1]).map_batch(np.copy)[::-1]):
        assert np.array_equal(steps_of(same, 64, 5), expected)
    joined = jd.concat([dataset.subset(half) for half in halves])
    one_epoch = steps_of(joined, 1000, 30)
    assert np.array_equal(np.sort(one_epoch.ravel()), np.sort(rows))
    assert order_of(joined, 1000)["whole_files"]


@pytest.mark.parametrize("sources", [12, 100])
def test_in_a_mix_each_file_keeps_to_one_of_8_hosts(sources):
    parts = [jd.from_source(Files([2000] * 32, first=n * 10**6)) for n in range(sources)]
    weights = np.random.default_rng(0).uniform(1, 3, sources)
    mix = jd.mix([jd.mix(parts[:4], weights[:4]), *parts[4:]], [weights[:4].sum(), *weights[4:]])
    files = steps_of(mix, 1024, 40) // 2000
    assert len(np.unique(files)) < 330
    by_host = [len(np.unique(rows)) for rows in np.split(files, 8, axis=1)]
    assert sum(by_host) < 1.4 * len(np.unique(files))
    shares = np.bincount(files.ravel() // 500) / files.size
    assert np.allclose(shares, weights / weights.sum(), atol=1e-3)


@pytest.mark.parametrize("shuffle", [True, jd.StreamShuffle(999, 512)])
def test_a_mix_resumes_with_another_batch_size_on_the_same_rows(shuffle):
    mix = jd.mix([jd.from_source(Files(uneven(70), first=n * 10**6)) for n in range(3)], [1, 2, 3])
    first, second = (jd.Loader(mix, n, shuffle=shuffle, sharding="host") for n in (512, 1024))
    first.seek(6)
    second.set_state(first.get_state())
    assert sorted(second.batch_at(6)) == sorted([*first.batch_at(6), *first.batch_at(7)])


def test_packed_rows_are_as_large_as_their_documents():
    class Documents(Files):
        def read(self, request):
            return np.ones((len(request), 100), np.int32)

    packed = jd.pack(jd.from_source(Documents([20_000])), 200, lengths=np.full(20_000, 100))
    assert order_of(packed, 8)["kind"] == "stream"


def test_settings_are_checked_and_kept():
    with pytest.raises(ValueError, match="parallelism"):
        jd.StreamShuffle(parallelism=0)
    dataset = jd.from_arrays(np.arange(1000))
    order = order_of(dataset, 100, jd.StreamShuffle(buffer_size=50, parallelism=5))
    assert (order["buffer_size"], order["parallelism"]) == (50, 5)
    assert sorted(steps_of(dataset, 100, 10, jd.StreamShuffle()).ravel()) == list(range(1000))
