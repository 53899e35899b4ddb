import io
import time
from concurrent.futures import ThreadPoolExecutor

import jaxdata as jd


class SeeksAndReads:
    """As many PyTorch datasets do, it opens one file on first use, and counts on one thread."""

    def __init__(self):
        self.stream = None

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if self.stream is None:
            self.stream = io.BytesIO(bytes(range(200)))
        self.stream.seek(index)
        time.sleep(0.0002)
        return self.stream.read(1)[0]


def test_threads_take_turns_on_a_source_that_holds_an_open_file():
    loader = jd.Loader(jd.from_source(SeeksAndReads()), 4, threads=4, sharding="host")
    assert [row for batch in loader for row in batch.tolist()] == list(range(200))


def test_two_sources_take_turns_on_one_file():
    shared = SeeksAndReads()
    shared[0]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda _: jd.from_source(shared).to_numpy().tolist(), range(2))
        assert list(results) == [list(range(200))] * 2
