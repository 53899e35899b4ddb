"""Long text and bytes of large tables, which are read page by page."""

import pickle
import threading
import weakref
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from web_server import WebServer

import jaxdata as jd
from jaxdata.formats.arrow.spans import as_arrow
from jaxdata.formats.parquet import page_cache, reader, snappy, source
from jaxdata.formats.parquet.cursors import Cursor
from jaxdata.formats.parquet.pages import PageDecoder
from jaxdata.runtime import budget

SMALL_PAGES = {
    "data_page_size": 20_000,
    "dictionary_pagesize_limit": 20_000,
    "write_batch_size": 50,
}


@pytest.fixture(autouse=True)
def all_tables_are_large(monkeypatch):
    monkeypatch.setattr(source, "RANDOM_ACCESS_BYTES", 0)
    monkeypatch.setattr(source, "_LEAST_PAGED_BYTES", 0)
    monkeypatch.setattr(page_cache, "_LEAST_TRIMMED_BYTES", 2000)


@pytest.fixture
def write(tmp_path):
    def write(columns, name="rows.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, **SMALL_PAGES | options)
        return tmp_path / name

    return write


@pytest.fixture
def decoded(monkeypatch):
    """The rows of each page that this thread decodes. An earlier test's may still be at work."""
    rows, decode, thread = [], PageDecoder.decode, threading.current_thread()

    def counting(decoder, header, *rest):
        if threading.current_thread() is thread:
            rows.append(header.rows)
        return decode(decoder, header, *rest)

    monkeypatch.setattr(PageDecoder, "decode", counting)
    return rows


def texts(count, length=200):
    rng = np.random.default_rng(0)
    return [f"{row} é " + rng.bytes(rng.integers(length)).hex() for row in range(count)]


def without_cursors(dataset, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Cursor, "advance")
        return dataset.to_numpy()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
def test_the_usual_pages_need_no_cursor(write, monkeypatch, version, codec):
    plain = texts(600)
    gaps = [None if row % 7 == 0 or 200 < row < 330 else plain[row // 2] * 2 for row in range(600)]
    columns = {"plain": plain, "gaps": gaps, "bytes": [b"", b"\0" * 300] * 150 + plain[:300]}
    files = [text and {"bytes": text.encode(), "path": "a"} for text in gaps]
    table = pa.table(columns | {"file": files})
    table = table.cast(table.schema.set(0, pa.field("plain", pa.string(), nullable=False)))
    options = {"compression": codec, "data_page_version": version, "write_page_checksum": True}
    monkeypatch.setattr(source, "_LONG_VALUE_BYTES", 1)
    rows = without_cursors(jd.parquet(write(table, row_group_size=450, **options)), monkeypatch)
    wanted = table.to_pydict() | {"file": [text and text.encode() for text in gaps]}
    assert {name: column.tolist() for name, column in rows.items()} == wanted


def test_other_pages_and_columns_are_left_to_pyarrow(write):
    columns = {"n": range(300), "text": texts(300), "short": ["a"] * 300}
    delta = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
    files = [write(columns, "a"), write(columns, "b", **delta), write({"n": [7]}, "c")]
    dataset = jd.parquet(files, fill={"text": "none"})
    rows = check_dataset(dataset)
    assert rows["text"].tolist() == [*columns["text"] * 2, "none"]
    assert_same(pickle.loads(pickle.dumps(dataset)).to_numpy(), rows)


def test_the_pages_of_other_writers(real_files, monkeypatch):
    monkeypatch.setattr(source, "_LONG_VALUE_BYTES", 0)
    for path in sorted((real_files / "parquet").glob("*/*.parquet")):
        try:
            table = pq.ParquetFile(path).read()
        except (OSError, pa.ArrowException):  # in older releases
            continue
        names = [field.name for field in table.schema if field.type in (pa.string(), pa.binary())]
        if names and len(table):
            rows = jd.parquet(path, names).to_numpy()
            assert {name: rows[name].tolist() for name in names} == table.select(names).to_pydict()


@pytest.mark.parametrize(("mib", "most_decodes"), [(1000, 1), (2, 1.05), (1, 3), (0, None)])
def test_a_shuffle_needs_a_page_of_each_group_and_slows_gently_with_less(
    write, monkeypatch, decoded, mib, most_decodes
):
    # Datasets that earlier tests have left alive would take a share of the budget.
    monkeypatch.setattr(budget, "_holders", weakref.WeakSet())
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(mib))
    wanted = texts(12_800, 400)
    pages = {"data_page_size": 80_000, "use_dictionary": False, "row_group_size": 800}
    dataset = jd.parquet(write({"text": wanted}, **pages))
    # Sixteen groups of 320 kB, side by side.
    order = np.arange(12_800).reshape(16, -1).T.reshape(-1, 128)
    for indices in order if mib else order[:3]:
        assert dataset.get_batch(indices)["text"].tolist() == [wanted[row] for row in indices]
        assert budget.held_bytes() <= mib << 20
    if mib:
        assert 12_800 <= sum(decoded) <= 12_800 * most_decodes


def test_threads_under_a_small_budget(write, monkeypatch):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "1")
    wanted = texts(12_000)
    dataset = jd.parquet(write({"n": range(12_000), "text": wanted}, row_group_size=500))
    for shuffle in (jd.ShardShuffle(), jd.GlobalShuffle()):
        loader = jd.Loader(dataset, 200, shuffle=shuffle, sharding="host", threads=4)
        for batch in islice(loader, 4):
            assert batch["text"].tolist() == [wanted[row] for row in batch["n"]]
        loader.close()


def test_tables_that_are_large_only_together_go_by_pages(write, monkeypatch, decoded):
    monkeypatch.setattr(source, "RANDOM_ACCESS_BYTES", 1 << 30)
    wanted = texts(1000)
    file = write({"text": wanted}, row_group_size=100)
    nbytes = jd.parquet(file).blocks.nbytes
    monkeypatch.setattr("jaxdata.order.decision.RANDOM_ACCESS_BYTES", nbytes * 3 // 2)
    next(iter(jd.Loader(jd.parquet(file), 100, shuffle=True, sharding="host", threads=0)))
    assert not decoded
    mixed = jd.mix([jd.parquet(file), jd.parquet(file)], [1, 1], length=2000)
    batches = jd.Loader(mixed, 100, shuffle=True, sharding="host", threads=0)
    assert sorted(text for batch in batches for text in batch["text"]) == sorted(wanted * 2)
    assert sum(decoded) == 2000


def test_damage_spoils_its_own_page_or_row(write):
    wanted = [text.encode() for text in texts(900)]
    wanted[10] += b"\xff"
    options = {"write_page_checksum": True, "use_dictionary": False}
    file = write({"text": pa.array(wanted).view(pa.string())}, **options)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(jd.DataError, match="record 10, column 'text'"):
        jd.parquet(file)[10]
    loader = jd.Loader(
        jd.parquet(file, on_error="substitute"), 900, remainder="pad", sharding="host"
    )
    bad = np.flatnonzero(~next(iter(loader))["row_mask"]).tolist()
    assert bad == [10, *range(bad[1], bad[-1] + 1)]
    assert 300 < bad[1] < bad[-1] < 600
    with pytest.raises(jd.DataError, match="Row group 0 is damaged"):
        jd.parquet(file)[bad[1]]


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_codes_outside_their_dictionary_are_damage(write, kind):
    file = write({"text": pa.array(texts(3) * 20).cast(kind)}, compression="none")
    content = file.read_bytes()
    # The dictionary's header then counts one value, and not three.
    rewrite(file, content.replace(b"\x4c\x15\x06", b"\x4c\x15\x02", 1))
    with pytest.raises(jd.DataError, match="Row group 0 is damaged"):
        jd.parquet(file).to_numpy()


def test_fuzz_parquet_pages(write, monkeypatch):
    wanted = [None if row % 5 == 0 else text for row, text in enumerate(texts(20) * 2 + texts(60))]
    options = {"data_page_size": 1000, "dictionary_pagesize_limit": 4500, "write_batch_size": 10}
    files = [
        write({"text": wanted}, version, compression="none", data_page_version=version, **options)
        for version in ("1.0", "2.0")
    ]
    contents = [file.read_bytes() for file in files]
    # pyarrow, which would get the damaged pages, allocates whatever their headers claim.
    monkeypatch.setattr(source, "sizes_of", lambda *_: [source.Size(1, 1)])

    def as_bytes(spans):
        return [as_arrow(spans, is_text=False).to_numpy(zero_copy_only=False)]

    def attempt(rng):
        content = rng.choice(contents)
        end = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
        at = rng.choice([4, *(n for n in range(end) if content[n : n + 3] == b"\x15\0\x15")])
        damaged = mutated(content[at : at + 48], rng)[:48].ljust(48)
        file = rewrite(files[0], content[:at] + damaged + content[at + 48 :])
        pages = jd.parquet(file).source.parts[0]._page_cache
        [values], _ = pages.take(jd.Request.direct(range(100)), as_bytes)
        assert len(values) == 100

    assert not fuzz(attempt, 20_000)


def test_fuzz_snappy():
    words = [text.encode() for text in texts(40, 50)] + [b"a" * 100, b"ab" * 9, b"the ", b"\0"]
    far_copy = b"\x08\x0cabcd\x0f\x04\0\0\0"  # which no encoder at hand writes

    def attempt(rng):
        content = b"".join(word[: rng.randrange(99)] for word in rng.choices(words, k=200))
        content = rng.choice([content, content + rng.randbytes(70_000), b"abcdabcd"])
        sound = far_copy if len(content) == 8 else pa.compress(content, "snappy", asbytes=True)
        out = np.empty(len(content), np.uint8)
        assert snappy.inflate(np.frombuffer(sound, np.uint8), out)
        assert out.tobytes() == content
        start = next(n for n, byte in enumerate(sound) if byte < 128) + 1
        damaged = sound[:start] + bytes(mutated(sound[start:], rng))
        try:
            wanted = pa.decompress(damaged, len(content), "snappy", asbytes=True)
        except OSError:
            wanted = None
        is_sound = snappy.inflate(np.frombuffer(damaged, np.uint8), out)
        assert (out.tobytes() if is_sound else None) == wanted

    assert not fuzz(attempt, 50_000)


@pytest.mark.parametrize("column", ["text", "numbers"])
def test_a_bucket_sends_each_byte_once_and_at_first_only_the_first_pages(
    write, tmp_path, monkeypatch, column
):
    monkeypatch.setattr(reader, "_LEAD_BYTES", 45_000)
    monkeypatch.setattr(reader, "_FETCH_BYTES", 150_000)
    monkeypatch.setattr(reader, "_LOOKAHEAD_BYTES", 300_000)
    monkeypatch.setattr(source, "piece_rows", lambda *_: 100)
    monkeypatch.setattr("jaxdata.formats.parquet.cursors._BUFFER_BYTES", 4000)
    numbers = np.random.default_rng(0).random(32_000 * 25)
    columns = {"text": texts(32_000), "numbers": pa.FixedSizeListArray.from_arrays(numbers, 25)}
    file = write(columns | {"other": columns["text"]}, row_group_size=4000)
    local = jd.parquet(file, [column])
    stored = local.source.stored_per_row * len(local)
    order = np.arange(32_000).reshape(8, -1).T.reshape(-1, 400)
    with WebServer(tmp_path) as server:
        remote = jd.parquet(f"{server.url}/{file.name}", [column])
        sent, requests = server.bytes_sent, len(server.requests)
        for step, indices in enumerate(order):
            assert_same(remote.get_batch(indices), local.get_batch(indices))
            assert step or server.bytes_sent - sent < 0.3 * stored
            remote.source.prefetch(jd.Request.direct(order[step : step + 4].ravel()))
        assert stored <= server.bytes_sent - sent < 1.05 * stored
        assert len(server.requests) - requests < stored / 100_000
