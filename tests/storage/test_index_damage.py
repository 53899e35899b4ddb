"""Stored indexes that are damaged, or that describe an earlier file of the same size and ends."""

import gzip
import json
import os
import struct
import zlib

import numpy as np
import pytest
from mutations import fuzz, mutated, mutated_tree, rewrite
from sidecars import write_sidecars
from tar_files import tar
from tfrecord_files import framed

import jaxdata as jd
from jaxdata.formats.tfrecord import framing
from jaxdata.formats.webdataset import scan
from jaxdata.storage.file import LocalFile
from jaxdata.storage.index_file import decode, encode

INDEXERS = {"tfrecord": framing.INDEXER, "tar": scan.INDEXER}
RECORDS = [bytes([number]) * 20 * number for number in range(1, 6)]
# Longer than what a sidecar keeps of each end of its file.
END = b"e" * 5000


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "x"


def packed(kind, records):
    """In a tar, a sample holds its record twice, so that it shows if two samples are mixed."""
    if kind == "tfrecord":
        return framed(records)
    return tar((f"{zlib.crc32(each)}.{field}", each) for each in records for field in "ab")


def opened(kind, path, **settings):
    if kind == "tfrecord":
        return jd.tfrecord(path, **settings)
    return jd.webdataset(path, **settings).map_batch(the_record)


def the_record(rows):
    first, *others = (column.tolist() for column in rows.values())
    assert all(other == first for other in others)
    return next(iter(rows.values()))


def with_a_sidecar_of(before, after, kind, path):
    """Leaves `after` at `path`, beside the sidecar that `before` had in another place."""
    write_sidecars(INDEXERS[kind], [LocalFile.at(rewrite(path.with_name("old"), before))])
    path.with_name("old.jdindex").replace(f"{path}.jdindex")
    return rewrite(path, after)


def test_a_stale_sidecar_never_joins_the_fields_of_two_samples(path):
    def archive(*names):
        return tar([("first.a", END), *((name, name[:1].encode()) for name in names), ("z.a", END)])

    before, after = archive("1.a", "1.b", "2.a", "2.b"), archive("1.a", "2.b", "2.a", "3.b")
    with_a_sidecar_of(before, after, "tar", path)
    with pytest.raises(jd.DataError, match="jaxdata index"):
        jd.webdataset(path, on_error="substitute")[1]


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_stale_sidecar_does_not_hide_a_sample_outside_its_rows(path, place):
    start, middle = [("README", END)], [("1.a", b"1")]
    before = [*start, ("NOTES", b"2"), *middle] if place == "first" else [*start, *middle, *start]
    after = [*start, ("2.a", b"2"), *middle] if place == "first" else [*before, ("2.a", b"2")]
    with_a_sidecar_of(tar(before), tar(after), "tar", path)
    assert sorted(jd.webdataset(path).to_numpy()["a"]) == [b"1", b"2"]


def test_a_row_that_a_stale_sidecar_puts_inside_a_record_is_not_substituted(path):
    before, after = (framed([END, *middle, END]) for middle in (RECORDS, RECORDS[::-1]))
    with_a_sidecar_of(before, after, "tfrecord", path)
    with pytest.raises(jd.DataError, match="jaxdata index"):
        jd.tfrecord(path, on_error="substitute")[2]


@pytest.mark.parametrize("kind", INDEXERS)
def test_fuzz_stale_sidecars(path, monkeypatch, kind):
    """Each row that is read is a record of the file, and a pass with no error is the whole file."""
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    unit, overhead = (16, 16) if kind == "tfrecord" else (512, 512)

    def records(rng):
        borders = [0, *sorted(rng.sample(range(2, 10, 2), rng.randint(0, 4))), 10]
        return [END, *(rng.randbytes(n * unit - overhead) for n in np.diff(borders)), END + b"e"]

    def attempt(rng):
        before, after = records(rng), records(rng)
        with_a_sidecar_of(packed(kind, before), packed(kind, after), kind, path)
        # Half of a tar's sample looks like one that lacks a field, for which a row stands in.
        dataset = opened(kind, path, on_error="raise" if kind == "tar" else "substitute")
        assert dataset[rng.randrange(len(dataset))] in after
        assert list(dataset.to_numpy()) == after

    monkeypatch.setattr(os, "fsync", int)
    assert fuzz(attempt, 4_000)


def resealed(content):
    return content[:8] + struct.pack("<I", zlib.crc32(content[12:])) + content[12:]


def with_damaged_header(content, rng):
    end = 16 + int.from_bytes(content[12:16], "little")
    header = json.loads(content[16:end])
    part = rng.choice(["label", "values", "values", "arrays"])
    text = json.dumps(header | {part: mutated_tree(header[part], rng)}).encode()
    text += b" " * (-len(text) % 8)
    return content[:12] + struct.pack("<I", len(text)) + text + content[end:]


def damaged_index(content, rng):
    """A damaged copy, and whether its checksum has been made right."""
    match rng.randrange(4):
        case 0:
            return mutated(content, rng), False
        case 1:
            return resealed(mutated(content, rng, range(len(content) - 48, len(content)))), True
    return resealed(with_damaged_header(content, rng)), True


@pytest.mark.parametrize("stored", ["sidecar", "cached"])
@pytest.mark.parametrize("kind", INDEXERS)
def test_fuzz_index_in_use(path, tmp_path, monkeypatch, kind, stored):
    files = []
    for wrap in (bytes, gzip.compress):
        file = rewrite(path.with_name(wrap.__name__), wrap(packed(kind, RECORDS)))
        if stored == "sidecar":
            monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
            write_sidecars(INDEXERS[kind], [LocalFile.at(file)])
            index = tmp_path / f"{file.name}.jdindex"
        else:
            opened(kind, file)
            index = INDEXERS[kind]._cache_path(LocalFile.at(file))
        files.append((file, index, index.read_bytes()))

    def attempt(rng):
        file, index, content = rng.choice(files)
        damaged, is_resealed = damaged_index(content, rng)
        rewrite(index, damaged)
        try:
            rows = list(opened(kind, file).to_numpy())
        except jd.DataError:
            assert is_resealed
            raise
        assert rows == RECORDS

    fuzz(attempt, 8_000, "No field is in even half")


def test_fuzz_index_format():
    arrays = {"a": np.arange(6).reshape(2, 3), "b": np.ones(3, "u1")}
    good = encode({"kind": "x"}, arrays | {"c": 1})

    def attempt(rng):
        damaged, is_resealed = damaged_index(good, rng)
        _, index = decode(damaged)
        assert is_resealed
        assert sum(getattr(value, "nbytes", 0) for value in index.values()) < len(damaged)

    assert fuzz(attempt, 100_000, "^not an index$")


@pytest.mark.parametrize("byte", [0, 9])
def test_a_header_that_rots_under_a_sidecar_is_substituted(path, byte):
    content = bytearray(framed([END, *RECORDS, END]))
    path.write_bytes(content)
    write_sidecars(framing.INDEXER, [LocalFile.at(path)])
    content[len(END) + 16 + byte] ^= 1
    (copy := path.with_name("copy")).write_bytes(content)
    path.with_suffix(".jdindex").rename(copy.with_suffix(".jdindex"))
    assert list(jd.tfrecord(copy, on_error="substitute")) == [END, END, *RECORDS[1:], END]
