import threading
from concurrent.futures import ThreadPoolExecutor

from jaxdata.runtime.lazy import cached_property


def test_threads_that_race_get_the_same_value():
    both_inside = threading.Barrier(2)

    class Reader:
        @cached_property
        def cache(self):
            both_inside.wait(10)
            return {}

    reader = Reader()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: reader.cache, range(2))
    assert first is second is reader.cache
