"""What a host fetches from a bucket, of data that is many times its memory budget."""

import numpy as np
import pytest
from web_server import WebServer

import jaxdata as jd
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.reader import Reader
from jaxdata.order import decision

LENGTH, ROW_BYTES, BATCH, FILES = 4096, 4 * 4096, 64, 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files of 8 MiB, in which no two tokens are equal."""
    folder = tmp_path_factory.mktemp("tokens")
    for number in range(FILES):
        (np.arange(2 << 20, dtype=np.int32) + (number << 21)).tofile(folder / f"{number}.bin")
    return folder


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "24")
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
    monkeypatch.setattr(decision, "_STREAMS", 4)
    monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
    with WebServer(folder) as server:
        yield server


def tokens(place, numbers=range(FILES)):
    return jd.tokens([f"{place}/{number}.bin" for number in numbers], LENGTH, dtype="int32")


def rows_of(share):
    return np.random.default_rng(0).permutation(FILES * 512 - 1)[: int(share * FILES * 512)]


VIEWS = {
    "plain": tokens,
    "mix": lambda at: jd.mix([tokens(at, range(n, FILES, 3)) for n in range(3)], [1] * 3),
    "unsorted subset": lambda at: tokens(at).subset(rows_of(0.9)),
    "sparse subset": lambda at: tokens(at).subset(rows_of(0.05)),
    "split of a concat": lambda at: jd.concat([tokens(at, [n]) for n in range(FILES)]).split(
        [0.9, 0.1]
    )[0],
}


def one_hosts_rows(dataset, hosts, shuffle):
    plan = jd.Loader(dataset, BATCH, shuffle=shuffle, sharding="host")._feed.plan
    own = np.arange(BATCH // hosts) + BATCH // hosts * (hosts // 2)
    reader, steps = (
        Reader(plan, {BATCH: own}, same_shapes=False),
        min(plan.source.size // BATCH, 90),
    )
    lookahead = Lookahead(reader, 0, steps)
    for step in range(steps):
        lookahead.before_reading(step, 1)
        [rows] = reader.read(step, 1)
        yield from rows.batch["inputs"][:, [0, -1]].tolist()


@pytest.mark.parametrize(
    ("view", "hosts", "shuffle"),
    [
        *((view, 1, True) for view in VIEWS),
        ("plain", 4, True),
        ("plain", 32, True),
        ("mix", 16, True),
        ("plain", 32, jd.GlobalShuffle()),
    ],
)
def test_a_host_fetches_little_more_than_its_rows(server, folder, view, hosts, shuffle):
    rows = list(one_hosts_rows(VIEWS[view](server.url), hosts, shuffle))
    assert rows == list(one_hosts_rows(VIEWS[view](folder), hosts, shuffle))
    assert server.bytes_sent < 1.5 * len(rows) * ROW_BYTES
    if view == "plain" and hosts == 1:
        assert server.bytes_sent / len(server.requests) > 400_000


def test_a_short_run_fetches_little_ahead(server):
    loader = jd.Loader(tokens(server.url), 8, shuffle=True, sharding="host", threads=1)
    assert len(next(iter(loader))["inputs"]) == 8
    assert server.bytes_sent < 6 << 20
    loader.close()
