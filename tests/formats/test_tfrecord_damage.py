import itertools
import os

import numpy as np
import pytest
from mutations import fuzz, mutated, rewrite
from tfrecord_files import COMPRESS, framed, header, random_records, write_shards

import jaxdata as jd
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.storage.file import LocalFile

RECORDS = [bytes([number]) * 20 for number in range(10)]
FRAME = 36


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x"


@pytest.mark.parametrize("row", range(10))
def test_a_flipped_payload_byte_fails_its_own_row(path, row):
    path.write_bytes(flipped(framed(RECORDS), row * FRAME + 12 + 2 * row))
    with pytest.raises(jd.DataError, match="does not match its checksum") as caught:
        jd.tfrecord(path).to_numpy()
    error = caught.value
    assert (error.file, error.record, error.offset) == (str(path), row, row * FRAME)
    substituted = jd.tfrecord(path, on_error="substitute").to_numpy()
    assert list(substituted) == [*RECORDS[:row], RECORDS[row == 0], *RECORDS[row + 1 :]]
    assert jd.tfrecord(path, check_crc=False)[row] == flipped(RECORDS[row], 2 * row)


BREAKS = {
    "truncated": framed(RECORDS)[: 4 * FRAME + 20],
    "ends inside": framed(RECORDS)[: 4 * FRAME + 5],
    "length does not match": flipped(framed(RECORDS), 4 * FRAME + 1),
    "limit of 2 GiB": framed(RECORDS[:4]) + header(1 << 63),
    "file ends": framed(RECORDS[:4]) + header((1 << 31) - 1),
}


@pytest.mark.parametrize("compression", list(COMPRESS))
@pytest.mark.parametrize("problem", list(BREAKS))
def test_framing_that_breaks(path, problem, compression, caplog):
    path.write_bytes(COMPRESS[compression](BREAKS[problem]))
    with pytest.raises(jd.DataError, match=problem) as caught:
        jd.tfrecord(path)
    assert (caught.value.record, caught.value.offset) == (4, 4 * FRAME)

    assert list(jd.tfrecord(path, on_error="substitute")) == RECORDS[:4] + RECORDS[:1]
    assert "past a break" in caplog.text
    assert (
        list(jd.tfrecord(path, counts=10, on_error="substitute")) == RECORDS[:4] + RECORDS[:1] * 6
    )
    counted = jd.tfrecord(path, counts=10)
    assert counted[3] == RECORDS[3]
    with pytest.raises(jd.DataError, match=r"record 7.*breaks at record 4"):
        counted[7]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_truncated_stream_keeps_the_records_before(path, compression):
    records = random_records(2000, 1000)
    content = COMPRESS[compression](framed(records))
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(jd.DataError, match=f"{compression} stream ends early"):
        jd.tfrecord(path)
    *rows, stand_in = jd.tfrecord(path, on_error="substitute")
    assert len(rows) > 900
    assert (rows, stand_in) == (records[: len(rows)], records[0])


def test_a_bad_gzip_checksum_is_noticed(path):
    content = COMPRESS["gzip"](framed(RECORDS))
    path.write_bytes(flipped(content, len(content) - 6))
    with pytest.raises(jd.DataError, match="gzip stream is damaged"):
        jd.tfrecord(path, check_crc=False)


@pytest.mark.parametrize("options", [{}, {"counts": 1}, {"on_error": "substitute"}])
@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (COMPRESS["gzip"](b"<html><body>Forbidden</body>"), "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"abc", "not a TFRecord"),
    ],
)
def test_other_kinds_of_file_are_named(path, content, hint, options):
    path.write_bytes(content)
    with pytest.raises(jd.DataError, match=hint):
        jd.tfrecord(path, **options)


CHANGES = {
    "shrinks": lambda path: os.truncate(path, 100),
    "is rewritten": lambda path: (path.write_bytes(path.read_bytes()), os.utime(path, (1, 1))),
    "is removed": os.remove,
}


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("change", list(CHANGES))
@pytest.mark.parametrize("budget", ["0", "100"])
def test_a_file_that_changes_under_a_loader(tmp_path, monkeypatch, change, compression, budget):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", budget)
    write_shards(tmp_path, [500, 500], 1000, compression)
    dataset = jd.tfrecord(tmp_path / "x-*", on_error="substitute")
    batches = iter(jd.Loader(dataset, 100, shuffle=True, epochs=None, sharding="host"))
    next(batches)
    CHANGES[change](tmp_path / "x-1")
    with pytest.raises(jd.DataError, match="x-1: The file has changed"):
        list(itertools.islice(batches, 5000))


def write_sidecar(path, offsets):
    path.write_bytes(framed(RECORDS))
    index = {"compression": None, "offsets": np.array(offsets), "problem": None}
    INDEXER.write_sidecar(LocalFile.at(path), index)


@pytest.mark.parametrize(
    "offsets", [[0, 8, 360], [36, 360], [0, 36, 1 << 40], [], [[0, 360]], [0.0, 360.0], [0, 36]]
)
def test_a_sidecar_that_makes_no_sense_is_ignored(path, offsets, caplog):
    write_sidecar(path, offsets)
    assert list(jd.tfrecord(path)) == RECORDS
    assert "jaxdata index" in caplog.text


@pytest.mark.parametrize("offsets", [[0, 360], [0, 20, 360]])
def test_a_sidecar_that_lies_gives_no_rows(path, offsets):
    write_sidecar(path, offsets)
    with pytest.raises(jd.DataError, match="jaxdata index"):
        jd.tfrecord(path).to_numpy()


@pytest.mark.parametrize(
    ("inner", "outer", "count"),
    [(None, None, 60_000), (None, "gzip", 15_000), ("gzip", None, 20_000), ("zlib", None, 10_000)],
    ids=["plain", "inside gzip", "gzip", "zlib"],
)
def test_fuzz_tfrecord(path, monkeypatch, inner, outer, count):
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    records = [b"record" + record for record in random_records(12, 40)]
    content = COMPRESS[inner](framed(records))
    starts = [len(framed(records[:number])) for number in range(len(records))]
    headers = [header(length) for length in (0, 1, 20, 99, (1 << 31) - 1, 1 << 31, 1 << 63)]

    def attempt(rng):
        focus = starts if inner is None and rng.random() < 0.3 else None
        damaged = mutated(content, rng, focus, headers)
        rewrite(path, COMPRESS[outer](damaged))
        if rng.random() < 0.7:
            rows = list(jd.tfrecord(path).to_numpy())
            # A plain file that is cut between two records is valid, as is an empty one.
            assert rows == records if inner and damaged else framed(rows) == damaged
        else:
            rows = jd.tfrecord(path, counts=12, on_error="substitute").to_numpy()
            stand_ins = {row for row, record in zip(rows, records, strict=True) if row != record}
            # A planted header with a right checksum can renumber records, as the test below shows.
            forged = any(damaged.count(each) > content.count(each) for each in headers)
            assert stand_ins <= set(records) and (len(stand_ins) <= 1 or forged)

    assert fuzz(attempt, count, f"none can stand in.*{path}", some_are_read=True)


def test_a_sound_header_that_spans_two_records_makes_one_bad_row(path):
    records = [bytes([number]) * 10 for number in range(4)]
    content = framed(records)
    path.write_bytes(content[:26] + header(36) + content[38:])
    assert list(jd.tfrecord(path, on_error="substitute")) == [records[0], records[0], records[3]]
    with pytest.raises(jd.DataError, match="record 1"):
        jd.tfrecord(path).to_numpy()
