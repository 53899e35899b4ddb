import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from media_files import sound, video
from pictures import encode, photo, tiff_file
from protos import example
from small_datasets import idx, write_canned, write_cifar10, write_mnist
from tfrecord_files import framed
from token_files import numbered_documents, write_llmc, write_megatron
from web_server import WebServer
from zip_files import write_zip

import jaxdata as jd
from jaxdata.cli import main
from jaxdata.formats.tfrecord.source import TFRecordFiles

PNG = encode(photo(12, 16), "PNG")
EXAMPLES = [example({"label": number, "image": PNG}) for number in range(10)]
FRAME = len(framed(EXAMPLES[:1]))


def tar(members):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def flipped(content, *offsets):
    changed = bytearray(content)
    for offset in offsets:
        changed[offset] ^= 0xFF
    return bytes(changed)


def write_array_record(path):
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in EXAMPLES:
        writer.write(record)
    writer.close()


def write_tfds(path):
    (folder := path / "1.0.0").mkdir(parents=True)
    info = {"name": "set", "splits": [{"name": "train", "shardLengths": ["10"]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "set-train.tfrecord-00000-of-00001").write_bytes(framed(EXAMPLES))


def write_images(path):
    for number in range(10):
        (folder := path / ["cat", "dog"][number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(PNG)


def write_shard_folder(path):
    jd.write_tfrecord(jd.from_source(EXAMPLES), path / "train", shards=3)
    (path / "labels.txt").write_text("cat")


def write_texts(path, name, content):
    path.mkdir()
    (path / "README.txt").write_text("Not data. " * 9)
    (path / name).write_text(content)


def write_cifar_archive(path):
    write_cifar10(folder := path.with_name("cifar-10-batches-bin"), "binary")
    members = {f"{folder.name}/{file.name}": file.read_bytes() for file in folder.iterdir()}
    path.write_bytes(gzip.compress(tar(members)))


SPLITS = ("train", "val")
SAMPLES = tar({f"{n}.{k}": v for n in range(10) for k, v in [("png", PNG), ("cls", b"1")]})
# For each kind of data: its format, its records in each split, and what writes it. No name tells.
KINDS = {
    "plain": ("tfrecord", [10], lambda path: path.write_bytes(framed(EXAMPLES))),
    "gzip": ("tfrecord", [10], lambda path: path.write_bytes(gzip.compress(framed(EXAMPLES)))),
    "no examples": ("tfrecord", [2], lambda path: path.write_bytes(framed([b"one", b"two"]))),
    "shards": ("tfrecord", [10], write_shard_folder),
    "array_record": ("array_record", [10], write_array_record),
    "tar": ("webdataset", [10], lambda path: path.write_bytes(SAMPLES)),
    "tgz": ("webdataset", [10], lambda path: path.write_bytes(gzip.compress(SAMPLES))),
    "parquet": ("parquet", [2], lambda path: pq.write_table(pa.table({"x": [1, np.nan]}), path)),
    "jsonl": ("jsonl", [9], lambda path: path.write_bytes(pa.compress(b'{"x": 1}\n' * 9, "zstd"))),
    "csv": ("csv", [2], lambda path: write_texts(path, "a.tsv", "x\ty\n1\t2\n3\t4\n")),
    "text": ("text", [3], lambda path: write_texts(path, "a.txt", "one\ntwo\nthree")),
    "llm.c": ("tokens", [2], lambda path: write_llmc(path, range(3000))),
    "idx": ("idx", [10], lambda path: path.write_bytes(gzip.compress(idx(np.ones((10, 3), "u1"))))),
    "tfds": ("tfds", [10], write_tfds),
    "images": ("image_folder", [10], write_images),
    "splits": ("image_folder", [10, 10], lambda path: [write_images(path / n) for n in SPLITS]),
    "zip": (
        "image_folder",
        [10],
        lambda p: write_zip(p, {f"{n % 2}/{n}.png": PNG for n in range(10)}),
    ),
    "flat zip": ("files", [10], lambda p: write_zip(p, {f"train/{n}.txt": "x" for n in range(10)})),
    "mnist": ("mnist", [20, 7], write_mnist),
    "fashion": ("fashion_mnist", [20, 7], lambda path: write_mnist(path / "FashionMNIST/raw")),
    "cifar": ("cifar10", [10, 3], lambda path: write_cifar10(path, "python2")),
    "cifar archive": ("cifar10", [10, 3], write_cifar_archive),
    "canned": ("canned_images", [9], lambda path: (path.mkdir(), write_canned(path, "train", 9))),
}


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "dönnées [1], 2").mkdir()
    return folder / "data"


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        found = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert found == status, out + err
        assert (out + err).replace("\n", "").isprintable()
        if status == 2:
            assert not out and err.startswith("jaxdata: error: ") and err.count("\n") == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in words else out

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_on_every_format(run, path, kind):
    format, counts, write = KINDS[kind]
    write(path)
    found = run("inspect", path, "--json")
    assert (found["format"], [split["records"] for split in found["splits"]]) == (format, counts)
    assert len(found["splits"][0]["samples"]) == 2

    text = run("inspect", path)
    exec(text[text.index("import jaxdata") :], pasted := {})
    data = pasted["data"]
    assert len(data.train if isinstance(data, jd.Splits) else data) == counts[0]

    written = run("index", path, "--json")
    sidecars, is_sharded = written["sidecars"], format in ("array_record", "parquet", "tokens")
    assert all(os.path.isfile(sidecar["path"]) for sidecar in sidecars)
    indexed = format in ("jsonl", "csv", "text", "tfrecord", "webdataset", "tfds")
    assert sum(sidecar["records"] for sidecar in sidecars) == (counts[0] if indexed else 0)
    assert list(map(os.path.isfile, written["manifests"])) == [True] * (indexed or is_sharded)

    report = run("verify", path, "--json")
    assert report == {"format": format, "checked": sum(counts), "complete": True, "bad": []}
    speed = run("bench", path, "--seconds", 0, "--batch-size", 8, "--image-size", 8, "--json")
    assert speed["examples_per_second"] > 0 and speed["batches"] == 2


def test_options_reach_the_reader_and_its_index(run, path, monkeypatch):
    (path := path.with_suffix(".csv")).write_text("Title\nx,y\n1,2\n3\n5,\n")
    assert "skip_rows= goes in --options" in run("inspect", path, status=2)
    assert "csv does not take" in run("inspect", path, "--options", '{"sep": 1}', status=2)
    options = "--options", '{"skip_rows": 1}'
    run("index", path, *options)
    monkeypatch.setattr("jaxdata.formats.text.scan._Cutter", None)
    bad = run("verify", path, *options, "--json", status=1)["bad"]
    assert [each["problem"][:7] for each in bad] == ["Line 4:", "Line 5:"]


def test_inspect_gives_sizes_samples_and_features(run, path):
    path.write_bytes(framed(EXAMPLES))
    found = run("inspect", path, "--rows", 3, "--json")
    [split] = found["splits"]
    assert (split["files"], split["bytes"]) == (1, 10 * FRAME)
    assert split["columns"] == {"image": "object", "label": "int64"}
    assert [sample["label"] for sample in split["samples"]] == [0, 1, 2]
    assert '"label": F.Fixed((), "int64")' in found["features"]
    assert "record 0" not in run("inspect", path, "--rows", 0)


def test_a_folder_is_pasted_as_a_glob(run, path):
    write_shard_folder(path)
    assert "/data/train-0000*'" in run("inspect", path, "--json")["python"]


def test_a_partitioned_table(run, path):
    pq.write_to_dataset(pa.table({"x": [1, 2, 3], "year": [7, 8, 8]}), path, ["year"])
    (path / "_SUCCESS").touch()
    assert "year" in run("inspect", path)
    assert "Checked 3 records" in run("verify", path, "--options", '{"columns": ["year"]}')
    assert run("index", path, "--json")["manifests"]


def test_inspect_shows_a_damaged_record_as_such(run, path):
    path.write_bytes(flipped(framed(EXAMPLES), 20))
    assert "checksum" in run("inspect", path, status=2)


def test_a_split_that_is_missing(run, path):
    write_mnist(path)
    (path / "t10k-labels-idx1-ubyte.gz").unlink()
    assert "cannot be read" in run("inspect", path)
    assert "t10k-labels" in run("verify", path, status=1)
    assert "Checked 20 records" in run("verify", path, "--split", "train")
    assert "only train, test" in run("verify", path, "--split", "other", status=2)


def test_token_files(run, path):
    def records(*words):
        return run("inspect", *words, "--json")["splits"][0]["records"]

    corpus = write_megatron(path, numbered_documents([3, 4, 6]))
    assert records(corpus) == records(path.parent) == records(f"{path}.idx") == 3
    other = write_megatron(path.parents[1] / "other", numbered_documents([2]))
    assert (records(path), records(path, other.with_suffix(""))) == (3, 4)
    assert records(corpus, "--length", 2) == 6
    np.arange(13, dtype="u2").tofile(bare := path.with_name("bare.bin"))
    assert "--dtype" in run("inspect", bare, status=2)
    assert records(bare, "--dtype", "uint16") == 1


def test_verify_lists_every_bad_record_and_file(run, path):
    path.mkdir()
    content = framed(EXAMPLES)
    (path / "0").write_bytes(b"<html>Not found</html>")
    (path / "1").write_bytes(flipped(content, 2 * FRAME + 20, 7 * FRAME + 20))
    (path / "2").write_bytes(content[:-5])
    (path / "3").write_bytes(framed([EXAMPLES[0], example({"label": 1, "image": PNG[:60]})]))
    report = run("verify", path, "--json", status=1)
    places = [(os.path.basename(bad["file"]), bad["record"]) for bad in report["bad"]]
    assert places == [("0", None), ("1", 2), ("1", 7), ("2", 9), ("3", 1)]
    assert (report["bad"][1]["offset"], report["bad"][4]["column"]) == (2 * FRAME, "image")
    assert report["checked"] == 22
    assert "found 4 problems" in run("verify", path, "--raw", status=1)
    stopped = run("verify", path, "--limit", 2, "--json", status=1)
    assert len(stopped["bad"]) == 2 and not stopped["complete"]
    assert "web page" in run("verify", path / "0", "--format", "tfrecord", status=1)


def test_verify_accepts_examples_that_differ_late(run, path):
    path.write_bytes(framed([example({"a": 1})] * 1100 + [example({"b": b"new"})]))
    assert "Checked 1,101 records" in run("verify", path)


def test_verify_decodes_images(run, path):
    write_images(path)
    (path / "dog/3.png").write_bytes(b"")
    (path / "dog/depth.tif").write_bytes(floats := encode(photo(12, 16).convert("F"), "TIFF"))
    (path / "dog/short.tif").write_bytes(floats[:-9])
    (path / "dog/colour.tif").write_bytes(colour := tiff_file(np.ones((4, 4, 3))))
    (path / "dog/torn.tif").write_bytes(colour[:-9])
    found = [bad["file"] for bad in run("verify", path, "--json", status=1)["bad"]]
    assert found == [str(path / "dog" / name) for name in ("3.png", "short.tif", "torn.tif")]


def test_verify_decodes_lists_of_images(run, path):
    lists = [[PNG, PNG], [], [PNG, PNG[:60], PNG], [PNG]]
    pq.write_table(pa.table({"pages": [*lists, [None, PNG]]}), path)
    (records := path.with_name("records")).write_bytes(
        framed([example({"pages": v}) for v in lists if v])
    )
    for data, record in ((path, 2), (records, 1)):
        [bad] = run("verify", data, "--json", status=1)["bad"]
        assert (bad["record"], bad["column"], bad["problem"][:7]) == (record, "pages", "Item 1:")


def test_verify_decodes_all_of_each_sound_and_video(run, path):
    flac, clip = sound(1), video(20)
    middle = len(flac) // 2
    torn = clip[:2000] + bytes(len(clip) // 3) + clip[2000 + len(clip) // 3 :]
    sounds = [flac, sound(format="WAV"), flipped(flac, middle, middle + 1), b"<html>"]
    pixels = [b"\xff\xfb\xf0" * 99] * 4
    pq.write_table(pa.table({"a": sounds, "v": [clip, torn, clip, clip], "raw": pixels}), path)
    bad = run("verify", path, "--json", status=1)["bad"]
    assert [(each["record"], each["column"]) for each in bad] == [(1, "v"), (2, "a"), (3, "a")]
    members = {f"{n}.txt": "x" for n in range(20)} | {"y.flac": flac, "z.mp4": "<html>"}
    archive = write_zip(path.with_name("x.zip"), members)
    [bad] = run("verify", archive, "--json", status=1)["bad"]
    assert bad["file"] == f"{archive}/z.mp4"


def test_verify_takes_no_table_for_a_bad_picture(run, tmp_path):
    members = {"labels.csv": "id\n1\n", "train/1.png": encode(photo(4, 4), "PNG"), "test/2.png": ""}
    path = write_zip(tmp_path / "x.zip", members)
    found = [bad["file"] for bad in run("verify", path, "--json", status=1)["bad"]]
    assert found == [f"{path}/test/2.png"]


def test_verify_checks_a_gzip_checksum_despite_an_index(run, path):
    path.write_bytes(content := gzip.compress(SAMPLES + bytes(1 << 20)))
    run("inspect", path)
    before = path.stat()
    path.write_bytes(flipped(content, -6))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "gzip stream is damaged" in run("verify", path, status=1)


def test_verify_finds_nulls_and_cut_files_in_parquet(run, path):
    path.mkdir()
    pq.write_table(pa.table({"x": [1, None, 3]}), path / "a")
    (path / "b").write_bytes((path / "a").read_bytes()[:-9])
    assert [bad["record"] for bad in run("verify", path, "--json", status=1)["bad"]] == [1, None]


def test_index_reports_a_file_that_breaks_off(run, path):
    path.write_bytes(framed(EXAMPLES)[:-5])
    assert "record 9" in run("index", path, status=1)


def test_a_sidecar_spares_a_copy_its_scan(run, path, monkeypatch):
    write_shard_folder(path)
    assert "Wrote 3 .jdindex files for 10 records" in run("index", path)
    copy = shutil.copytree(path, path.with_name("copy"))
    monkeypatch.setattr("jaxdata.formats.scanner.Scanner", None)
    assert len(jd.tfrecord(copy / "train*")) == 10


@pytest.mark.parametrize("kind", ["shards", "tfds", "images"])
def test_a_folder_at_a_url(run, tmp_path, kind):
    format, [count], write = KINDS[kind]
    write(tmp_path / "data")
    (memory := fsspec.filesystem("memory")).put(str(tmp_path / "data"), "/cli", recursive=True)
    try:
        report = run("verify", "memory://cli", "--storage-options", "{}", "--json")
    finally:
        memory.rm("/cli", recursive=True)
    assert (report["format"], report["checked"]) == (format, count)


def test_bench_names_the_limit(run, path, monkeypatch):
    path.write_bytes(framed(EXAMPLES))
    words = "bench", path, "--batch-size", 8, "--no-shuffle", "--columns", "label"
    assert run(*words, "--step-ms", 400, "--seconds", 0.7, "--json")["bottleneck"] == "step"
    records = TFRecordFiles.records
    monkeypatch.setattr(TFRecordFiles, "records", lambda *a: time.sleep(0.03) or records(*a))
    text = run("bench", path, "--batch-size", 8, "--raw", "--threads", 0, "--seconds", 0.2)
    assert "Reading is the limit" in text and "parse" not in text


def test_bench_decodes_sound_and_video(run, path):
    path.write_bytes(framed([example({"said": sound(0.1), "seen": video()})] * 2))
    options = "--image-size", 8, "--frames", 2, "--sound-seconds", 0.05
    report = run("bench", path, "--seconds", 0, *options, "--json")
    decoded = ["decode said to 0.05 s at 16,000 Hz", "decode seen to 2 frames of 8 pixels square"]
    assert (report["work"], report["batch_size"]) == (["read", "parse", *decoded], 32)


def test_control_characters_are_spelt_out(run, path):
    """`run` checks all output for them."""
    nasty = path.with_name("a\x1b]0;b\x07\r\x9b\u202e")
    nasty.write_bytes(content := framed([example({"\x1b[2J": b"\x1b[31m"})] * 2))
    assert "\\x1b[2J" in run("inspect", nasty)
    nasty.write_bytes(content[:-1])
    assert "\\x1b]0;b\\x07" in run("verify", nasty, status=1)
    assert run("verify", nasty, "--json", status=1)["bad"][0]["file"] == str(nasty)
    run("inspect", nasty, status=2)
    run("inspect", nasty, "--\x1b[2J", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["inspect", "missing"], "No file matches"),
        (["inspect", "."], "Found no data"),
        (["inspect", "text"], "no format that jaxdata knows"),
        (["inspect", "text", "--format", "parquet"], "Parquet"),
        (["inspect", "a", "b", "--format", "tfds"], "takes one folder"),
        (["inspect", "text", "--storage-options", "[]"], "must be a JSON object"),
        (["bench", "text", "--seconds", "nan"], "must be at least 0"),
        (["bench", "text", "--dtype", "uint8", "--columns", "x"], "error: There is no column 'x'"),
        (["bench", "text", "--dtype", "uint8", "--batch-size", "3"], "--batch-size 3 cannot"),
        (["inspect", "text", "--dtype", "uint8", "--length", "99"], "--length 99 needs"),
        (["inspect", "text", "--dtype", "float32"], "--dtype must be"),
    ],
)
def test_errors_are_one_message(run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("Hello there")
    assert message in run(*words, status=2)


def test_advice_names_flags_or_says_that_there_is_none(run, path):
    write_llmc(path, range(30))
    assert "Leave --dtype out" in run("inspect", path, "--dtype", "uint8", status=2)
    path.write_bytes(framed(EXAMPLES)[:-1])
    assert "on_error= goes in --options" in run("inspect", path, status=2)
    run("inspect", path, "--options", '{"on_error": "substitute"}')
    with WebServer(path.parent) as server:
        server.status = 403
        assert "credentials in --storage-options" in run("inspect", f"{server.url}/data", status=2)


@pytest.mark.parametrize("command", ["inspect", "index", "verify", "bench"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_python_m_with_an_ascii_terminal_or_a_closed_pipe(path):
    write_mnist(path)
    command = [sys.executable, "-m", "jaxdata", "inspect", str(path)]
    result = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stderr) == (0, b"") and rb"d\xf6nn" in result.stdout
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
