import os

import fsspec
import jax
import numpy as np
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from token_files import numbered_documents, write_llmc, write_megatron

import jaxdata as jd

# Rows cross these shards' borders, and one row takes in all of the short ones.
SHARDS = numbered_documents([40, 0, 2, 1, 37, 21])


def write(kind, folder, dtype="uint16"):
    folder.mkdir(exist_ok=True)
    for number, tokens in enumerate(SHARDS):
        if kind == "bare":
            tokens.astype(dtype).tofile(folder / f"{number}.bin")
        elif kind == "llmc":
            write_llmc(folder / f"{number}.bin", tokens, dtype)
        elif kind == "npy":
            np.save(folder / f"{number}.npy", tokens.astype(dtype))
        else:
            write_megatron(
                folder / str(number), np.array_split(tokens, 3) * bool(len(tokens)), dtype
            )
    return folder / "*"


def assert_windows(rows, tokens, length):
    count = (len(tokens) - 1) // length * length
    assert_same(rows["inputs"], tokens[:count].reshape(-1, length).astype(np.int32))
    assert_same(rows["targets"], tokens[1 : count + 1].reshape(-1, length).astype(np.int32))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("bare", "uint16"),
        ("bare", "int64"),
        ("llmc", "uint16"),
        ("llmc", "uint32"),
        ("npy", ">i4"),
        ("megatron", "uint16"),
        ("megatron", "int32"),
    ],
)
def test_every_token_but_the_first_is_a_target_once(tmp_path, kind, dtype):
    files = write(kind, tmp_path / "a [b], é", dtype)
    settings = {"dtype": dtype} if kind == "bare" else {}
    dataset = jd.tokens(files, 7, **settings)
    assert_windows(check_dataset(dataset), np.concatenate(SHARDS), 7)
    file, record = dataset.locate(8)
    assert (os.path.basename(file)[0], record) == ("4", 1)
    for length in (1, 10, 100):
        assert_windows(jd.tokens(files, length, **settings).to_numpy(), np.arange(1, 102), length)


def test_an_end_of_document_token_marks_segments(tmp_path):
    path = write_llmc(tmp_path / "a.bin", [5, 0, 6, 7, 0, 0, 8, 9, 5, 0, 6])
    rows = check_dataset(jd.tokens(path, 5, eod=0))
    assert rows["segment_ids"].tolist() == [[1, 1, 2, 2, 2], [1, 2, 2, 2, 2]]
    assert rows["positions"].tolist() == [[0, 1, 0, 1, 2], [0, 0, 1, 2, 3]]


def test_rows_shard_along_the_sequence(tmp_path):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("data", "sequence"))
    sharding = jax.sharding.NamedSharding(mesh, jax.P("data", "sequence"))
    batch = jd.Loader(jd.tokens(write("llmc", tmp_path), 8), 4, sharding=sharding).batch_at(0)
    assert batch["targets"].addressable_shards[0].data.shape == (2, 2)
    assert_windows(batch, np.arange(1, 34), 8)


@pytest.mark.parametrize("name", ["corpus", "corpus.bin", "corpus.idx", "corpus.*"])
def test_documents(tmp_path, name):
    write_megatron(tmp_path / "corpus", [[1, 2], [3], [], [4, 5, 6]], borders=[0, 2, 2, 3, 4])
    rows = check_dataset(jd.tokens(tmp_path / name))["tokens"]
    assert [row.tolist() for row in rows] == [[1, 2, 3], [], [], [4, 5, 6]]
    assert rows[0].dtype == np.int32


def test_a_bucket_reads_as_a_disk_does(tmp_path):
    local = write("megatron", tmp_path)
    bucket = fsspec.filesystem("memory")
    for path in tmp_path.iterdir():
        bucket.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    for length in (None, 7):
        remote = jd.tokens(f"memory://{tmp_path.name}/*.bin", length, storage_options={})
        assert_same(check_dataset(remote), jd.tokens(local, length).to_numpy())
    bucket.rm(f"/{tmp_path.name}", recursive=True)


def test_real_files(real_files):
    path = real_files / "tokens/nanogpt_bpe/tiny_shakespeare_train.bin"
    assert_windows(jd.tokens(path, 1024, dtype="uint16").to_numpy(), np.fromfile(path, "<u2"), 1024)
    for name, dtype, count, first in [
        ("ag_news*", "<i4", 100, 2),
        ("meg-gpt2*", "<u2", 1000, 1411),
    ]:
        [path] = (real_files / "tokens/megatron").glob(f"{name}.bin")
        tokens, documents = np.fromfile(path, dtype), jd.tokens(path).to_numpy()["tokens"]
        assert (len(documents), len(documents[0])) == (count, first)
        assert np.array_equal(np.concatenate(documents), tokens)
        assert_windows(jd.tokens(path, 16).to_numpy(), tokens, 16)


def test_refusals(tmp_path):
    def refused(message, name, *length, **settings):
        with pytest.raises(ValueError, match=message):
            jd.tokens(f"{tmp_path}/{name}", *length, **settings)

    (tmp_path / "bare.bin").write_bytes(bytes(22))
    (tmp_path / "bare.bin.gz").write_bytes(bytes(22))
    write_llmc(tmp_path / "llmc16.bin", range(9))
    write_llmc(tmp_path / "llmc32.bin", range(9), "uint32")
    np.save(tmp_path / "rows.npy", np.zeros((3, 4), int))
    refused("bare.bin has no header .* Pass dtype", "bare.bin", 4)
    refused("cut short, or of another dtype", "bare.bin", 4, dtype="uint32")
    refused("integer type", "bare.bin", 4, dtype="float16")
    refused("compressed", "bare.bin.gz", 4, dtype="uint16")
    refused("no Megatron .idx", "bare.bin", dtype="uint16")
    refused("says that it holds uint16", "llmc16.bin", 4, dtype="uint32")
    refused("needs 10 tokens, and the data holds 9", "llmc16.bin", 9)
    refused("eod=70000 cannot occur", "llmc16.bin", 4, eod=70_000)
    refused("needs a length", "llmc16.bin", eod=0)
    refused("holds uint16 tokens, and .*llmc32.bin uint32", "llmc*", 4)
    refused("not one run of integers", "rows.npy", 4)
    with pytest.raises(FileNotFoundError, match="nowhere'"):
        jd.tokens(tmp_path / "nowhere", 4)


def test_a_token_beyond_int32_is_an_error_in_its_row(tmp_path):
    dataset = jd.tokens(write_llmc(tmp_path / "a.bin", [1, 2, 3, 4, 5, 2**31, 7], "uint32"), 2)
    assert dataset[1]["targets"].tolist() == [4, 5]
    with pytest.raises(jd.DataError, match=r"a\.bin, record 2, byte offset 1044: The token 2147"):
        dataset.to_numpy()


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<u2', 'fortran_order': False, 'shape': (%s4,)}" % ("-" * 9000),
        "{'descr': ('<u2',), 'fortran_order': False, 'shape': (4,)}",
        "{'descr': '|S0', 'fortran_order': False, 'shape': (1000000000000,)}",
        "{'descr': '<u2', 'fortran_order': False, 'shape': (True,)}",
    ],
    ids=["deep", "short descr", "values of no size", "bool size"],
)
def test_an_absurd_npy_header(tmp_path, header):
    start = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little")
    (tmp_path / "a.npy").write_bytes(start + header.encode() + bytes(2))
    with pytest.raises(jd.DataError, match=r"no valid \.npy file"):
        jd.tokens(tmp_path / "a.npy", 2)


@pytest.mark.parametrize("kind", ["llmc", "npy", "megatron"])
def test_fuzz_tokens(tmp_path, kind):
    tokens = np.arange(1, 31, dtype=np.uint16)
    if kind == "megatron":
        path = write_megatron(tmp_path / "a", np.split(tokens, [4, 4, 20])).with_suffix(".idx")
    elif kind == "npy":
        np.save(path := tmp_path / "a.npy", tokens)
    else:
        path = write_llmc(tmp_path / "a.bin", tokens)
    whole = path.read_bytes()
    reach = {"llmc": 16, "npy": 128, "megatron": len(whole)}[kind]

    def attempt(rng):
        damaged = mutated(whole, rng, range(reach))
        rewrite(path, damaged)
        length = None if kind == "megatron" and rng.random() < 0.7 else 29
        rows = jd.tokens(path, length).to_numpy()
        found = np.concatenate(rows["tokens"] if length is None else rows["inputs"])
        # Another type in a .npy header makes a valid file of other tokens.
        stored = np.load(path) if kind == "npy" else np.frombuffer(damaged, np.uint16)[512:]
        expected = tokens if kind == "megatron" else stored
        assert found.tolist() == expected[: len(found) if length else None].tolist()

    assert fuzz(
        attempt, 30_000 if kind == "megatron" else 10_000, f"{path} has no header|needs 30 tokens"
    )
