import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import os
import pickle
import random
import re
import shutil
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import fsspec
import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated

import jaxdata as jd
from jaxdata.formats.text import scan
from jaxdata.storage import inflate, zstd_reader

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {"plain": bytes, "gzip": gzip.compress, "zstd": zstd.compress}
WORDS = ["a", "é", "猫", "😀", " ", ",", ";", '"', "\n", "\\", "{", "]", "1", "NA", "\t"]
TABLE = 'id,name,price\n1,Ada,1.5\n2,"B, ""o""\nb",20\n3,Zoë,-3e2\n'
ROWS = {"id": [1, 2, 3], "name": ["Ada", 'B, "o"\nb', "Zoë"], "price": [1.5, 20.0, -300.0]}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scan, "PIECE_BYTES", 1024)
    monkeypatch.setattr(scan, "_PIECE_BYTES_A_COLUMN", 1)


def written(content, name="data"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows).encode()


def plain(value):
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [*map(plain, value)] if isinstance(value, list) else value


def columns(dataset):
    return plain(dataset.to_numpy())


def words(rng):
    return "x" + "".join(rng.choices(WORDS, k=rng.randrange(12)))


def flat_rows(seed, count=300):
    rng = random.Random(seed)
    return [
        {
            "n": rng.randrange(-(2**63), 2**63),
            "x": rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 30),
            "flag": rng.random() < 0.5,
            "text": words(rng),
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("packer", PACKERS)
def test_json_values_equal_those_of_json_and_pyarrow(packer):
    rng, rows = random.Random(packer), flat_rows(packer)
    for row in rows:
        row["pair"] = [rng.random(), rng.random()]
        row["tokens"] = rng.sample(range(99), rng.randrange(4))
        row["meta"] = {"url": words(rng), "day": "2024-01-02", "note": None}
    content = json_lines(rows, ensure_ascii=packer == "gzip")
    data = jd.jsonl(written(PACKERS[packer](content)))
    assert [plain(row) for row in data] == rows
    assert (data.spec["pair"].shape, data.spec["tokens"].dtype) == ((2,), object)
    theirs = pa.json.read_json(io.BytesIO(content)).drop_columns("meta").to_pydict()
    assert columns(data.select(*theirs)) == theirs


@pytest.mark.parametrize(("separator", "packer"), [*zip(",;\t", PACKERS, strict=True)])
def test_csv_values_equal_those_of_pyarrow_and_pandas(separator, packer):
    rows = flat_rows(packer)
    writer = csv.DictWriter(stream := io.StringIO(), rows[0], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    data = jd.csv(written(PACKERS[packer](stream.getvalue().encode())))
    assert [plain(row) for row in data] == rows
    options = pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True)
    theirs = pa.csv.read_csv(written(stream.getvalue(), "plain"), parse_options=options)
    assert columns(data) == theirs.to_pydict()
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_csv("plain", sep=separator)
    ours = columns(data)
    # Some releases of pandas round the last digits of floats in another way.
    assert ours.pop("x") == pytest.approx(frame.pop("x").tolist(), rel=1e-10, abs=0)
    assert ours == frame.to_dict("list")


@pytest.mark.parametrize("separator", ["\n", "\n\n", "a", "<é>"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_cut_as_python_splits_it(separator, newline):
    rng = random.Random(separator)
    content = "".join(rng.choices([*WORDS, "\n", "<é", ">", separator], k=3000)) + "end"
    for last in ("", separator):
        name = written("\ufeff" + (content + last).replace("\n", newline))
        assert columns(jd.text(name, separator=separator))["text"] == content.split(separator)


def test_each_file_may_be_a_row_of_text():
    names = [written(pack("é\r\n".encode() * 900), name) for name, pack in PACKERS.items()]
    data = jd.text([*names, written(""), written(b"\xff", "bad")], separator=None)
    assert plain(check_dataset(data[:4]))["text"] == ["é\n" * 900] * 3 + [""]
    with pytest.raises(jd.DataError, match=r"bad, record 0.*encoding="):
        data[4]
    assert jd.text("bad", separator=None, encoding="latin-1")[0] == {"text": "ÿ"}
    assert len(jd.text("data")) == 0


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("\ufeff" + TABLE.rstrip(), {}),
        (TABLE.replace("\n", "\r\n").replace("\r\nb", "\nb"), {}),
        (TABLE.replace("\n", "\r").replace("\rb", "\nb"), {}),
        ("\n,,\n" + TABLE.replace("\n3", "\n\n  \n,,\n3") + ",,\n\n", {}),
        (TABLE.replace(",", "|").replace("B|", "B,"), {}),
        (TABLE.replace(",name,", ", name , ").replace(",20", ", 20 "), {}),
        (TABLE.replace(",", ", ").replace(', "B, ', ',"B,'), {}),
        (TABLE.replace("\n", ",,\n").replace(",,\nb", "\nb"), {}),
        (TABLE.replace(",", ":").replace("B:", "B,"), {"separator": ":"}),
        ("Prices\n\n" + TABLE, {"skip_rows": 1}),
        (TABLE.partition("\n")[2], {"names": list(ROWS)}),
        (TABLE.encode("cp1252"), {"encoding": "cp1252"}),
        (TABLE.replace(",", ";").replace("B;", "B,").replace(".", ","), {"decimal": ","}),
    ],
)
def test_odd_tables_read_as_the_clean_one(content, settings):
    assert columns(jd.csv(written(content), **settings)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Prices\n" + TABLE, "Line 2: .* 3 fields, but the header has 1.*skip_rows="),
        ("Prices,,\n" + TABLE, "no name for column 1.*skip_rows="),
        (TABLE + "4,x\n", "record 3: Line 6: .* 2 fields.*on_error="),
        (TABLE + '4,"x,1\n5,y,2\n', "Line 6: A quote is never closed.*quote=None"),
        ('a\tb\n"Hi" he said\t1\n', "Line 2: A quote closes before.*quote=None"),
        ("a;b\n1;2\n3;4,5\n", "Column 'b'.*decimal=\",\""),
        ('a,b\n1,"1,234"\n', 'thousands=","'),
        ("1,2.5\n3,4\n", "without a header, pass names="),
        ("5.1, rose\n4.9, iris\n4.7, rose\n", "'rose' comes again.*pass names="),
        ("a,b,a\n1,2,3\n", "'a' more than once.*names="),
        (TABLE.encode("cp1252"), "Line 5: .*encoding="),
        (TABLE.encode("utf-16"), "UTF-16"),
        (bz2.compress(TABLE.encode()), "bzip2.*gzip or zstd"),
        (lzma.compress(TABLE.encode()), "xz.*gzip or zstd"),
        ("", "empty"),
    ],
)
def test_an_ambiguous_table_names_the_cause_and_the_setting(content, message):
    with pytest.raises(ValueError, match=message):
        jd.csv(written(content))


def test_a_column_of_csv_gets_the_type_that_pyarrow_gives_it():
    rng = random.Random(0)
    marks = [*"--..0011e+x ", "e-", "NA", "9" * 8]
    fields = [["".join(rng.choices(marks, k=rng.randrange(5))) for _ in range(600)] for _ in "ab"]
    lines = [[f"c{n}" for n in range(600)], *fields]
    name = written("".join(",".join(line) + "\n" for line in lines))
    options = pa.csv.ConvertOptions(null_values=["", " ", "NA", " NA"], true_values=[])
    theirs = pa.csv.read_csv(name, convert_options=options).schema
    stays_text = re.compile(r".*x| *[-+]?0\d").match
    decimal = [
        field
        for field, *texts in zip(theirs, *fields, strict=True)
        if not any(map(stays_text, texts))
    ]
    numeric = [field for field in decimal if field.type in (pa.int64(), pa.float64())]
    ours = jd.core.source.source_of(jd.csv(name, thousands=" ")).indexes[0]["kinds"]
    assert len(numeric) > 50
    assert {n: kind for n, kind in ours.items() if kind in ("int64", "float64")} == {
        field.name: np.dtype(field.type.to_pandas_dtype()).name for field in numeric
    }


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (f'a,b\n0x{"F" * 16},"1"\n2,3\n', {}, {"a": ["0x" + "F" * 16, "2"], "b": [1, 3]}),
        ("Hi, you\t1\n", {"names": ["a", "b"]}, {"a": ["Hi, you"], "b": [1]}),
        ("a (m, s);b\n1,5;2\n", {"decimal": ","}, {"a (m, s)": [1.5], "b": [2]}),
        ("a\n1\n0\nTRUE\n", {"types": {"a": bool}}, {"a": [True, False, True]}),
        ("a\n7\n", {"types": {"a": object}}, {"a": ["7"]}),
        ("a,b\n07,01.5\n", {"types": {"a": int, "b": float}}, {"a": [7], "b": [1.5]}),
        ("a,b,c\n0,-0.05,1e-05\n", {}, {"a": [0], "b": [-0.05], "c": [1e-5]}),
        ("a\n00\n5\n", {"gaps": ["00"], "fill": -1}, {"a": [-1, 5]}),
        ("a\n-99.\n5.\n", {"gaps": ["-99."], "fill": 0}, {"a": [0.0, 5.0]}),
        ("\ufeff\ufeffx\n", {"names": ["a"]}, {"a": ["x"]}),
        ("a-b\n-07\n", {"separator": "-", "fill": 0}, {"a": [0], "b": ["07"]}),
        ("land,2020\nPeru,2020\n", {}, {"land": ["Peru"], "2020": [2020]}),
        ('a,b\n"1,000",1\n', {"types": {"a": int}, "thousands": ","}, {"a": [1000], "b": [1]}),
    ],
)
def test_fields_are_not_taken_for_what_they_only_resemble(content, settings, expected):
    assert columns(jd.csv(written(content), **settings)) == expected


@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize("early", ["12", "1.5", "NA", '"12"'])
def test_a_leading_zero_anywhere_makes_its_column_text(early, separator):
    ids = ["007", '"007"', "-01", "+0044", "003.1", "\t00"]
    header = separator.join(["n", *"abcdef"]) + "\n"
    usual, last = (separator.join(["0", *row]) + "\n" for row in ([early] * 6, ids))
    for parts in ([usual + last], [usual * 99 + last], [usual, last]):
        names = [written(header + part, str(n)) for n, part in enumerate(parts)]
        data = jd.csv(names, separator=separator)
        assert [*plain(data[0]).values()] == [*[early.strip('"')] * 6, 0]
        assert [*plain(data[-1]).values()] == [*(each.strip('"') for each in ids), 0]


def test_a_zero_byte_is_no_quote():
    with pytest.raises(ValueError, match="quote must be None or one ASCII character"):
        jd.csv(written("1,\n"), names=["a", "b"], quote="\0")


def test_gaps_and_chosen_types():
    name = written('n,x,word,zip,none\n1,1.5,NA,007,\n,NA,,"1,234",\n')
    data = jd.csv(
        name, types={"zip": str, "word": str, "x": "float32"}, fill={"n": -1, "x": 0, "none": 9}
    )
    expected = {"n": [1, -1], "x": [1.5, 0], "word": ["NA", None], "zip": ["007", "1,234"]}
    assert (columns(data), data.spec["x"].dtype) == (expected | {"none": [9, 9]}, np.float32)
    assert columns(jd.csv(name, ["zip"], thousands=",")) == {"zip": expected["zip"]}
    with pytest.raises(jd.DataError, match=r"column 'n': Line 3: .*fill="):
        jd.csv(name, ["n"])[1]
    with pytest.raises(jd.DataError, match=r"Line 2: .*1.5"):
        jd.csv(name, ["x"], types={"x": int})[0]
    with pytest.raises(jd.DataError, match=r'Line 2: .*thousands="."'):
        jd.csv(name, ["x"], decimal=",")[0]
    marked = jd.csv(written("a,b\n1.5,?\n ?,x\n ,y\n", "marked"), gaps=["?"], fill=0)
    assert columns(marked) == {"a": [1.5, 0, 0], "b": [None, "x", "y"]}
    with pytest.raises(TypeError, match="cannot be float16"):
        jd.csv(name, ["x"], types={"x": "float16"})
    with pytest.raises(KeyError, match="types names 'y'"):
        jd.csv(name, ["x"], types={"y": int})


def test_shards_of_a_table_are_matched_by_name():
    names = [written("a,b\n1,2\n", "0"), written("b;a;c\n3;4;5\n", "1"), written("", "2")]
    assert columns(jd.csv(names, ["a", "b"])) == {"a": [1, 4], "b": [2, 3]}
    with pytest.raises(jd.DataError, match=r"/0: .*without 'c'.*columns="):
        jd.csv(names)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        (1, 2.5, [1.0, 2.5]),
        (1, float("inf"), [1.0, float("inf")]),
        (1, "x", ["1", "x"]),
        (True, 2, ["true", "2"]),
        (1, 2**64 + 1, ["1", str(2**64 + 1)]),
        (None, "x", [None, "x"]),
        ("2024-01-02", "soon", ["2024-01-02", "soon"]),
        ([], [1.5], [[], [1.5]]),
        ([1, 2], [1, 2, 3], [[1, 2], [1, 2, 3]]),
        ([1], {"b": "é"}, ["[1]", '{"b": "é"}']),
        ({"b": 1}, {"b": 0.5, "c": "x"}, [{"b": 1.0, "c": None}, {"b": 0.5, "c": "x"}]),
    ],
)
def test_a_type_that_changes_late_is_widened(early, late, expected, shards):
    def check(read, start, rows):
        parts = [rows] if shards == 1 else [rows[:-1], rows[-1:]]
        data = read([written(start + "".join(part), str(n)) for n, part in enumerate(parts)])
        assert repr([plain(data[n])["a"] for n in (0, -1)]) == repr(expected)

    values = [early] * 300 + [late]
    check(jd.jsonl, "", [json.dumps({"a": value}) + "\n" for value in values])
    if not isinstance(early, list | dict):
        check(jd.csv, "a,b\n", [f"{'' if v is None else v},0\n".lower() for v in values])


def test_an_object_with_ever_new_keys_is_text(monkeypatch):
    monkeypatch.setattr(scan.kinds, "MOST_MEMBERS", 50)
    data = jd.jsonl(written(json_lines({"by_id": {f"k{n}": n}} for n in range(200))))
    assert data[7] == {"by_id": '{"k7": 7}'}


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_objects_reads_as_its_lines_do(indent):
    rows = flat_rows(0, 100)
    rows[50]["x"] = float("-inf")
    content = "\n " + json.dumps(rows, indent=indent)
    assert [plain(row) for row in jd.jsonl(written(content))] == rows
    with pytest.raises(jd.DataError, match="never closed"):
        jd.jsonl(written(content[:-1]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"n": 1', "not JSON"),
        (b'{"n": "open}', "not JSON"),
        (b'{"n": 1} {"n": 2}', "2 rows"),
        (b"null", "not a JSON object"),
        (b'{"n": 1, "t": "\xe9"}', "not UTF-8"),
        (b'{"n": 1, "t": "\\ud83d"}', "surrogate"),
        pytest.param(b'{"n": 1, "t":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "64 levels", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_spoils_no_other(line, message, caplog):
    lines = [b'{"n": %d, "t": "%s"}\r\n' % (n, b"[{" * 40) for n in range(30)]
    name = written(b"\n".join([*lines[:20], line, *lines[20:]]))
    with pytest.raises(jd.DataError, match=f"/data, record 20: Line 41: .*{message}"):
        jd.jsonl(name)
    assert columns(jd.jsonl(name, on_error="substitute"))["n"] == [*range(20), 0, *range(20, 30)]
    assert "record 20: Line 41" in caplog.text


@pytest.mark.parametrize("packer", ["gzip", "zstd"])
def test_streams_may_have_several_members_or_be_cut_or_damaged(packer):
    content = json_lines({"n": n} for n in range(400))
    first, second = PACKERS[packer](content[:2500]), PACKERS[packer](content[2500:])
    skipped = b"\x50\x2a\x4d\x18\x02\0\0\0ab" * (packer == "zstd")
    assert columns(jd.jsonl(written(skipped + first + second)))["n"] == list(range(400))
    with pytest.raises(jd.DataError, match="truncated"):
        jd.jsonl(name := written(first + second[:20]))
    *good, last = columns(jd.jsonl(name, on_error="substitute"))["n"]
    assert (good, last) == (list(range(len(good))), 0) and len(good) > 150
    with pytest.raises(jd.DataError, match="damaged"):
        jd.jsonl(written(first + b"junk" * 9), on_error="substitute")


def test_many_zstd_frames_take_in_no_more_than_they_need(monkeypatch):
    monkeypatch.setattr(inflate, "_PIECE_BYTES", 256)
    frame = zstd.compress(bytes(4096))
    inflater = inflate.Inflater(jd.ShardedFiles.find_files(written(frame * 500), None)[0], "zstd")
    assert b"".join(inflater.read(1024) for _ in range(400)) == bytes(100 * 4096)
    assert inflater.consumed <= 100 * len(frame) + 256


@pytest.mark.parametrize("read", [jd.jsonl, jd.csv, jd.text])
def test_an_endless_line_or_stream_is_refused_in_little_memory(read, monkeypatch):
    monkeypatch.setattr(scan, "MOST_ROW_BYTES", 1 << 20)
    read(written('{"a": 1}\n'))
    with open("data", "r+b") as stream:
        stream.truncate(1 << 30)
    tracemalloc.start()
    with pytest.raises(jd.DataError, match="Line 2: It is longer than 1 MiB"):
        read("data")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20

    monkeypatch.setattr(scan, "FREE_INFLATED_BYTES", 1 << 14)
    monkeypatch.setattr(inflate, "_PIECE_BYTES", 64)
    for pack in (gzip.compress, zstd.compress):
        with pytest.raises(jd.DataError, match="inflates to over 200 times"):
            read(written(pack(b'{"a": 1}\n' * 100_000) * 1000), on_error="substitute")


def numbered(packer, files, rows):
    pad = random.Random(0).randbytes(20).hex()
    parts = np.arange(files * rows).reshape(files, rows).tolist()
    contents = (json_lines({"n": n, "pad": pad} for n in part) for part in parts)
    return [written(PACKERS[packer](each), f"part-{n}") for n, each in enumerate(contents)]


@pytest.mark.parametrize("packer", PACKERS)
def test_a_shuffled_epoch_in_a_bucket_resumes(packer, tmp_path):
    bucket, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name in numbered(packer, 3, 160):
        bucket.pipe(f"{url}/{name}", Path(name).read_bytes())
    settings = {"shuffle": jd.ShardShuffle(64, 4), "sharding": "host"}
    loader = jd.Loader(data := jd.jsonl(f"{url}/part-*"), 16, **settings)
    batches = iter(loader)
    seen = [next(batches) for _ in range(11)]
    resumed = jd.Loader(pickle.loads(pickle.dumps(data)), 16, **settings)
    resumed.set_state(loader.get_state())
    rest = list(resumed)
    assert_same(rest, list(batches))
    assert sorted(np.concatenate([batch["n"] for batch in seen + rest])) == list(range(480))
    bucket.rm(url, recursive=True)


@pytest.mark.parametrize(
    ("files", "lanes", "mib", "copies"), [(2, 16, 64, {2}), (8, 1, 64, {0}), (8, 4, 1, range(9))]
)
def test_a_shuffle_inflates_zstd_files_few_times(files, lanes, mib, copies, monkeypatch):
    monkeypatch.setattr("jaxdata.order.decision.RANDOM_ACCESS_BYTES", 0)
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", str(mib))
    names = numbered("zstd", files, 4096 // files)
    monkeypatch.setattr("jaxdata.formats.text.source.RANDOM_ACCESS_BYTES", 0)
    data, inflated, exactly = jd.jsonl(names), [], zstd_reader._exactly
    monkeypatch.setattr(zstd_reader, "_exactly", lambda *a: inflated.append(a[2]) or exactly(*a))
    loader = jd.Loader(data, 64, shuffle=jd.ShardShuffle(256, lanes), sharding="host", threads=0)
    assert sorted(np.concatenate([batch["n"] for batch in loader])) == list(range(4096))
    size = sum(len(zstd.decompress(Path(name).read_bytes())) for name in names)
    assert sum(inflated) < 3 * size
    assert len(jd.core.source.source_of(data)._pieces._zstd._copies) in copies


def test_copies_of_zstd_files_give_way_or_are_done_without(monkeypatch, caplog):
    monkeypatch.setattr("jaxdata.formats.text.source.RANDOM_ACCESS_BYTES", 0)
    monkeypatch.setattr(zstd_reader, "_MOST_COPIES", 1)
    data = jd.jsonl(numbered("zstd", 2, 800))
    copies = jd.core.source.source_of(data)._pieces._zstd._copies
    with caplog.at_level(logging.WARNING):
        assert [data[n]["n"] for n in (700, 500, 1500, 1300)] == [700, 500, 1500, 1300]
    assert list(copies) == [0] and "part-1 is inflated many times" in caplog.text
    monkeypatch.setattr(zstd_reader, "_IDLE_READS", 0)
    assert (data[1100]["n"], list(copies)) == (1100, [1])


def test_stored_indexes_open(monkeypatch, caplog):
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "text-index-1", ".", dirs_exist_ok=True)
    # The first indexes of CSV do not tell of leading zeros.
    assert columns(jd.csv("table.csv")) == ROWS and "from another release" in caplog.text
    shutil.copytree(fixtures / "text-index-2", ".", dirs_exist_ok=True)
    monkeypatch.setattr(scan, "_Cutter", None)
    for data in (jd.csv("table.csv"), jd.jsonl("table.jsonl")):
        assert columns(data) == ROWS


@pytest.mark.parametrize("kind", ["lines", "array", "csv", "text"])
def test_fuzz_text(kind, monkeypatch):
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    rows = [row | {"inner": {"list": [1, 2]}} for row in flat_rows(kind, 3)]
    read, content = {
        "lines": (jd.jsonl, json_lines(rows)),
        "array": (jd.jsonl, json.dumps(rows, indent=1).encode()),
        "csv": (jd.csv, TABLE.encode()),
        "text": (partial(jd.text, separator="\n2"), TABLE.encode()),
    }[kind]
    marks = [bytes([byte]) for byte in b'\n\r",;\\[]{}'] + [b"null", b"\\ud800"]

    def attempt(rng):
        data = read(written(mutated(content, rng, words=marks)), on_error="substitute")
        try:
            assert all(len(column) == len(data) for column in jax.tree.leaves(data.to_numpy()))
        except jd.DataError as error:
            assert "does not match its index" not in str(error)
            raise

    fuzz(attempt, 20_000, "Pass decimal=|no name for column|is good", some_are_read=True)


@pytest.mark.parametrize("read", [jd.jsonl, jd.csv])
def test_text_that_the_cache_cannot_keep_comes_as_that_which_it_can(read, monkeypatch):
    rng = random.Random(0)
    rows = [{"n": n, "a": words(rng) * 20, "b": words(rng) if n % 3 else None} for n in range(150)]
    csv.writer(table := io.StringIO()).writerows([rows[0], *map(dict.values, rows)])
    content = json_lines(rows) + b"{\n" if read is jd.jsonl else table.getvalue() + "1,2\n"
    name, settings = written(content), {"fill": {"b": "none"}, "on_error": "substitute"}
    kept = read(name, **settings)
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "0")
    streamed = read(name, **settings)
    assert columns(streamed)["b"] == [row["b"] or "none" for row in [*rows, rows[0]]]
    assert_same(*([*jd.Loader(each, 48, shuffle=True)] for each in (streamed, kept)))
