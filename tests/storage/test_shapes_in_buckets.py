"""What buckets, repeats and groups fetch, of data that is many times the memory budget."""

import numpy as np
import pytest
from contract import assert_same
from token_files import write_megatron
from web_server import WebServer

import jaxdata as jd
from jaxdata.loader.lookahead import Lookahead
from jaxdata.loader.reader import Reader
from jaxdata.order import decision

FILES, LENGTHS, SIZES = 12, [1024, 2048, 4096, 8192], [64, 32, 16, 16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files of about 8 MiB."""
    folder, rng = tmp_path_factory.mktemp("documents"), np.random.default_rng(0)
    for number in range(FILES):
        lengths = np.minimum(rng.lognormal(7.4, 0.7, 1000), 8192).astype(int)
        documents = [np.full(length, 1000 * number + n) for n, length in enumerate(lengths)]
        write_megatron(folder / str(number), documents, "int32")
    return folder


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "24")
    monkeypatch.setattr(decision, "RANDOM_ACCESS_BYTES", 1 << 20)
    monkeypatch.setattr(decision, "_STREAMS", 8)
    monkeypatch.setattr(decision, "_BUFFER_BYTES", 1 << 20)
    with WebServer(folder) as server:
        yield server


def documents(place):
    return jd.tokens([f"{place}/{number}.bin" for number in range(FILES)])


def noisy(example, rng):
    return example | {"noise": rng.random()}


def first_tokens(examples):
    return {"tokens": np.stack([example["tokens"][:1] for example in examples])}


LOADERS = {
    "buckets": lambda ds, **more: jd.Loader(jd.buckets(ds, LENGTHS), SIZES, **more),
    "repeats": lambda ds, **more: jd.Loader(ds.random_map(noisy), 64, repeats=2, **more),
    "groups": lambda ds, **more: jd.Loader(ds, 64, collate=first_tokens, groups=4, **more),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_fetches_the_data_once(server, folder, name, shuffle):
    def epoch(place):
        settings = {"shuffle": shuffle, "remainder": "pad", "sharding": "host"}
        batches = LOADERS[name](documents(place), **settings)
        return [np.array([row[0] for row in batch["tokens"]]) for batch in batches]

    assert_same(epoch(server.url), epoch(folder))
    assert server.bytes_sent < 1.5 * sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("epoch", [0, 1])
def test_each_host_keeps_to_its_own_files_in_all_buckets(server, epoch):
    plan = LOADERS["buckets"](documents(server.url), shuffle=True, sharding="host")._feed.plan
    own = {size: np.arange(size // 2) for size in SIZES}
    reader, steps = Reader(plan, own, same_shapes=True), map(plan.schedule.epoch_start, (0, 1, 2))
    start, stop = list(steps)[epoch:][:2]
    lookahead, used = Lookahead(reader, start, stop), 0
    for step in range(start, stop):
        lookahead.before_reading(step, 1)
        [rows] = reader.read(step, 1)
        used += 4 * rows.batch["tokens_length"].sum()
    assert server.bytes_sent < 1.5 * used
