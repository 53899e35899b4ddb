import collections
import itertools
import math

import numpy as np
import pytest
from scipy import stats

from jaxdata.core.blocks import Blocks
from jaxdata.order.orders import GlobalOrder
from jaxdata.order.schedule import Schedule
from jaxdata.order.shard_order import ShardOrder, file_order


def epoch_of(order, size, epoch=0):
    return order.in_epoch(epoch, np.arange(size))


def files(counts, row_bytes=800):
    return Blocks.of_files(counts, [count * row_bytes for count in counts])


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 2**17, 2**17 + 1, 363**2, 363**2 + 1, 500_009])
def test_global_order_is_a_permutation(size):
    assert np.array_equal(np.sort(epoch_of(GlobalOrder(size, 3), size)), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_small_dataset_is_equally_likely(size):
    orders = (epoch_of(GlobalOrder(size, s), size, e) for s in range(60) for e in range(60))
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == math.factorial(size)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [7, 33, 257, 2**17 + 1, 10**6 + 3, 10**11])
def test_positions_and_neighbours_are_uniform(size):
    order = GlobalOrder(size, 0)
    positions = np.array([0, 1, size - 1])
    drawn = np.array([order.in_epoch(epoch, positions) for epoch in range(3000)])
    gaps = (drawn[:, 1] - drawn[:, 0]) % size - 1
    for values, span in [*((column, size) for column in drawn.T), (gaps, size - 1)]:
        bins = span if span < 300 else 50
        for cells in (values * bins // span, values % bins):
            assert stats.chisquare(np.bincount(cells, minlength=bins)).pvalue > 1e-4


def test_a_large_epoch_has_no_trend():
    size = 300_007
    first, second = (epoch_of(GlobalOrder(size, 0), size, epoch) for epoch in (0, 1))
    for a, b in [(np.arange(size), first), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / math.sqrt(size)


@pytest.mark.parametrize(
    "make", [lambda n, s: GlobalOrder(n, s), lambda n, s: ShardOrder(files([n]), s, 64, 2, 0)]
)
@pytest.mark.parametrize("size", [50, 200_000])
def test_no_two_seeds_and_epochs_share_an_order(make, size):
    pairs = list(itertools.product([0, 1, 2, 2**32, 2**64], range(4)))
    assert len({make(size, s).in_epoch(e, np.arange(30)).tobytes() for s, e in pairs}) == len(pairs)


@pytest.mark.parametrize("seed", range(60))
def test_shard_order_is_a_permutation_however_it_is_asked(seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 2, 50, 1000, 40_000], rng.integers(1, 9)).tolist()
    counts[0] += 1
    size = sum(counts)
    blocks = files(counts, int(rng.choice([10, 800, 300_000])))
    if seed % 4 == 0:
        blocks = Blocks(np.unique(blocks.file_starts), blocks.file_starts, 2**31, sequential=True)
    settings = (seed, int(rng.choice([1, 100, 10_000])), int(rng.choice([1, 3, 16, 64])), 0.33)
    settings += (blocks.nbytes > 2**30,)
    whole = epoch_of(ShardOrder(blocks, *settings), size, 2)
    assert np.array_equal(np.sort(whole), np.arange(size))
    fresh = ShardOrder(blocks, *settings)
    for positions in rng.integers(size, size=(4, 3)):
        assert np.array_equal(fresh.in_epoch(2, positions), whole[positions])


def test_lanes_follow_the_shifted_file_order():
    unshifted = file_order(8, 5, 1, 0)
    assert file_order(8, 5, 1, 0.33).tolist() == np.roll(unshifted, -2).tolist()
    order = epoch_of(ShardOrder(files([100] * 8), 5, 64, 4, 0), 800, 1)
    for lane in range(4):
        assert set(order[lane::4] // 100) == set(unshifted[2 * lane : 2 * lane + 2])


@pytest.mark.parametrize(("size", "lanes"), [(20_000, 1), (20_000, 16), (2_000_000, 64)])
def test_epochs_of_a_single_file_are_unrelated(size, lanes):
    order = ShardOrder(files([size]), 0, 1000, lanes, 0)
    first, second = epoch_of(order, size, 0), epoch_of(order, size, 1)
    # Runs of records move together, so chance alone gives about 1 / sqrt(number of runs).
    noise = 3 / math.sqrt(64 * lanes)
    assert abs(np.corrcoef(first, second)[0, 1]) < noise
    assert abs(np.corrcoef(np.argsort(first), np.argsort(second))[0, 1]) < noise
    assert np.mean(first == second) < 0.01


def test_compressed_files_are_read_forwards():
    starts = np.arange(0, 64_001, 1000)
    order = epoch_of(ShardOrder(Blocks(starts, starts, 2**31, True), 0, 256, 4, 0, True), 64_000)
    for file in range(64):
        records = order[order // 1000 == file]
        assert (np.maximum.accumulate(records) - records).max() <= 64


@pytest.mark.parametrize("hosts", [16, 256, 1024])
def test_hosts_that_divide_the_lanes_read_few_bytes_that_they_do_not_use(hosts):
    blocks = files([1500] * 1024, row_bytes=20_000)
    size, batch_size = int(blocks.starts[-1]), 2048
    lanes = max(hosts, 64)
    schedule = Schedule(size, batch_size, "drop", lanes)
    for host in (0, hosts // 2):
        rows = np.arange(batch_size).reshape(hosts, -1)[host]
        epochs, positions, _ = schedule.positions(0, size // batch_size, rows)
        used = ShardOrder(blocks, 0, 16 * lanes, lanes, 0).indices(epochs, positions)
        touched = np.unique(blocks.starts.searchsorted(used, "right") - 1)
        assert np.diff(blocks.starts)[touched].sum() / len(used) < 1.05
