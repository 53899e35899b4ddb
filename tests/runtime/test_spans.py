import numpy as np
import pytest

from jaxdata.runtime.spans import large_bytes
from jaxdata.storage.range_reader import Records

DATA = np.random.default_rng(0).integers(256, size=2 << 20, dtype=np.uint8)


def test_large_records_become_ordinary_bytes():
    spans = np.array([[7, 7], [3, 4], [5, len(DATA)], [0, 70_000], [9, 10]])
    expected = [DATA[start:end].tobytes() for start, end in spans]
    for values in (large_bytes(DATA, *spans.T), Records(DATA, *spans.T).as_bytes()):
        assert values == expected
        assert list(map(hash, values)) == list(map(hash, expected))


@pytest.mark.parametrize("span", [(-1, 5), (5, 4), (0, len(DATA) + 1)])
def test_a_span_outside_the_buffer_is_refused(span):
    with pytest.raises(IndexError):
        large_bytes(DATA, *np.array([span]).T)
