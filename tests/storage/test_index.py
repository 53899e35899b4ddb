import os
import shutil

import numpy as np
import pytest
from sidecars import write_sidecars

from jaxdata.storage.file import LocalFile
from jaxdata.storage.index import Indexer
from jaxdata.storage.index_file import decode, encode


class Scans(list):
    def __call__(self, file):
        self.append(file.path)
        return {"bytes": np.frombuffer(file.read(), np.uint8), "size": file.size}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "x").write_bytes(b"first")
    return tmp_path / "data" / "x"


def scans_for(path, kind="test-1"):
    scans = Scans()
    [index] = Indexer(kind, scans).indexes([LocalFile.at(path)])
    assert (index["bytes"].tobytes(), index["size"]) == (path.read_bytes(), path.stat().st_size)
    return len(scans)


def test_an_index_is_cached_until_its_file_changes(path):
    assert [scans_for(path), scans_for(path), scans_for(path, "test-2")] == [1, 0, 1]
    path.write_bytes(b"other")
    os.utime(path, (1, 1))
    assert [scans_for(path), scans_for(path)] == [1, 0]


def test_a_damaged_or_unwritable_cache_costs_only_a_scan(path, tmp_path, monkeypatch):
    scans_for(path)
    [cached] = (tmp_path / "cache" / "indexes").iterdir()
    os.truncate(cached, cached.stat().st_size - 1)
    assert [scans_for(path), scans_for(path)] == [1, 0]
    monkeypatch.setenv("JAXDATA_CACHE", str(path))
    assert [scans_for(path), scans_for(path)] == [1, 1]


def test_a_sidecar_follows_a_copy_but_not_a_change(path, tmp_path, caplog):
    write_sidecars(Indexer("test-1", Scans()), [LocalFile.at(path)])
    copy = shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copyfile) / "x"
    os.utime(copy, (2, 2))
    assert [scans_for(path), scans_for(copy)] == [0, 0]
    for each in (path, copy):
        each.write_bytes(b"other")
        os.utime(each, (1, 1))
        assert scans_for(each) == 1
    assert "older than its file" in caplog.text


def test_the_checksum_covers_the_length_of_the_header():
    content = bytearray(encode({}, {"a": np.arange(6), "b": np.ones(3, "u1")}))
    content[12] -= 1
    with pytest.raises(ValueError, match="not an index"):
        decode(bytes(content))


def test_an_index_that_is_kept_is_found_without_a_scan(path):
    scans, file = Scans(), LocalFile.at(path)
    indexer = Indexer("test-1", scans, summarize=lambda index: {"count": index["size"]})
    assert indexer.stored(file) is None
    indexer.keep(file, {"size": 5})
    indexes = {}
    assert indexer.summaries([file], indexes) == [{"count": 5}]
    assert (indexer.stored(file), indexes, scans) == ({"size": 5}, {0: {"size": 5}}, [])
