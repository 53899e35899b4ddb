"""Under `key=`, the functions are the user's word, and the data is still checked."""

import collections
import os
import shutil

import numpy as np
import pytest
from caches import NUMBERS, RARE, entries, replace
from token_files import write_llmc

import jaxdata as jd
from jaxdata.views.cache import keyed

TOKENS = np.arange(20_000) % 999


def corpus(path, tokens=TOKENS, time=1, **settings):
    write_llmc(path, tokens)
    os.utime(path, (time, time))
    return jd.tokens(path, 4, **settings)


def test_the_key_names_the_folder_and_vouches_for_the_functions(tmp_path):
    def run(value, key):
        return NUMBERS.map(lambda row: replace(row, value)).cache(tmp_path, key=key)[RARE]

    assert [run(5, "v1.0"), run(6, "v1.0"), run(6, "v1.1")] == [5, 5, 6]
    assert entries(tmp_path) == [tmp_path / "v1.0", tmp_path / "v1.1"]


@pytest.mark.parametrize(
    "key", ["", ".", "..", "a/b", "/a", "a\\b", ".a", "a\n", "a.lock", "a" * 300]
)
def test_a_key_is_a_plain_name(tmp_path, key):
    with pytest.raises(ValueError, match="plain name"):
        NUMBERS.cache(tmp_path, key=key)


def test_other_refusals(tmp_path):
    with pytest.raises(ValueError, match="Give both"):
        NUMBERS.cache(key="v1")
    with pytest.raises(TypeError, match="must be a name"):
        NUMBERS.cache(tmp_path, key=1)
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    with pytest.raises(ValueError, match="is no cache"):
        NUMBERS.cache(tmp_path, key="photos")


EDITED = np.where(np.arange(len(TOKENS)) == 10_001, 7, TOKENS)
OTHERS = {
    "it has 4999 rows, and the dataset has 9": lambda path: corpus(path)[:9],
    "it has the columns": lambda path: corpus(path).map(lambda row: {"a": 1, "b": 2}),
    "other sizes": lambda path: corpus(path, TOKENS[:-1]),
    "other settings": lambda path: corpus(path).subset(np.arange(4999)[::-1]),
    "other content": lambda path: corpus(path, EDITED, time=2),
}


@pytest.mark.parametrize("cause", OTHERS)
def test_other_data_is_refused(tmp_path, cause):
    corpus(tmp_path / "a.bin").cache(tmp_path, key="v1")
    with pytest.raises(ValueError, match=f"{cause}.* another key, or delete"):
        OTHERS[cause](tmp_path / "a.bin").cache(tmp_path, key="v1")


Columns = collections.namedtuple("Columns", "flag")


class Squares:
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return (self.start + index) ** 2


@pytest.mark.parametrize(
    "make",
    [
        lambda n: jd.from_arrays(np.arange(300) == n),
        lambda n: jd.from_source(Squares(n)),
        lambda n: jd.from_arrays(Columns(np.arange(300) == n)),
    ],
)
def test_other_data_in_memory_is_refused(tmp_path, make):
    assert [len(make(1).cache(tmp_path, key="v1")) for _ in range(2)] == [len(make(1))] * 2
    with pytest.raises(ValueError, match="of other data"):
        make(2).cache(tmp_path, key="v1")


@pytest.mark.parametrize("key", [None, "v1"])
def test_a_bad_record_that_is_left_out_stops_no_cache(tmp_path, key):
    class Inverses(Squares):
        def __getitem__(self, index):
            return 1 / int(index)

    for _ in range(2):
        assert jd.from_source(Inverses(0))[1:].cache(tmp_path, key=key)[1] == 0.5


def test_a_copy_of_the_files_and_of_the_cache_opens(tmp_path):
    first = corpus(tmp_path / "a.bin").cache(tmp_path / "here", key="v1")[7]
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    for name in ("a.bin", "b.bin"):
        again = corpus(tmp_path / name, time=2).cache(tmp_path / "there", key="v1")
        assert again[7]["inputs"].tolist() == first["inputs"].tolist()


def test_large_files_may_be_copied_but_not_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(keyed, "_MOST_BYTES_HASHED", 0)
    corpus(tmp_path / "a.bin").cache(tmp_path, key="v1")
    assert len(corpus(tmp_path / "b.bin", time=2).cache(tmp_path, key="v1")) == 4999
    with pytest.raises(ValueError, match="other content"):
        corpus(tmp_path / "b.bin", TOKENS[::-1]).cache(tmp_path, key="v1")
    with pytest.raises(ValueError, match="written again"):
        corpus(tmp_path / "a.bin", EDITED, time=2).cache(tmp_path, key="v1")
