import json
import pickle
import zlib

import numpy as np
import pytest
from contract import assert_same
from mutations import JUNK, fuzz, mutated, mutated_tree, rewrite

import jaxdata as jd

SOURCE = jd.from_arrays({"a": [[1], [2, 3], []], "b": np.arange(3), "c": ["x", "", "yz"]})
ADVICE = r"Delete .* to build it again"


@pytest.fixture
def folder(tmp_path):
    SOURCE.cache(tmp_path)
    [index] = tmp_path.glob("*/index")
    return index.parent


def sealed(body):
    return zlib.crc32(body).to_bytes(4, "little") + body


@pytest.mark.parametrize("name", ["0.values", "1.values", "2.values", "index", "record"])
def test_a_file_that_is_cut_or_too_long_or_gone(folder, name):
    whole = (folder / name).read_bytes()
    for content in (whole[:-1], whole + b"\0", None):
        (folder / name).unlink() if content is None else rewrite(folder / name, content)
        with pytest.raises(jd.DataError, match=f"{name}: .*{ADVICE}"):
            SOURCE.cache(folder.parent)


def test_a_record_of_a_later_release(folder):
    rewrite(folder / "record", sealed(b'{"version": 2}'))
    with pytest.raises(jd.DataError, match=r"version 2\. Upgrade jaxdata"):
        SOURCE.cache(folder.parent)


def test_text_that_is_damaged(folder):
    rewrite(folder / "2.values", b"x\xffz")
    with pytest.raises(jd.DataError, match=f"2.values: .*{ADVICE}"):
        SOURCE.cache(folder.parent).to_numpy()


@pytest.mark.parametrize("lengths", [[1, 2, 1 << 40], [4, -1, 0], [1, 2, 1 << 61]])
def test_lengths_that_would_lead_a_kernel_outside_the_values(folder, lengths):
    body = (folder / "index").read_bytes()[4:]
    body = body.replace(np.array([1, 2, 0]).tobytes(), np.array(lengths).tobytes())
    rewrite(folder / "index", sealed(body))
    with pytest.raises(jd.DataError, match=ADVICE):
        SOURCE.cache(folder.parent)


def test_fuzz_cache_folder(folder):
    # Unpickling opens the folder anew, as a worker process does, and spares the fingerprint.
    pickled, good = pickle.dumps(SOURCE.cache(folder.parent)), SOURCE.to_numpy()
    whole = (folder / "index").read_bytes()
    line, numbers = whole[4:].split(b"\n", 1)
    junk = [*JUNK, "bytes", "text", "array", "int8", "float64", "V0", "U1", "(2,)i4", [3], [0]]

    def attempt(rng):
        match kind := rng.randrange(4):
            case 0:
                content = mutated(whole, rng)
            case 1:
                content = sealed(line + b"\n" + mutated(numbers, rng))
            case _:
                header = json.dumps(mutated_tree(json.loads(line), rng, junk))
                content = sealed(header.encode() + b"\n" + numbers)
        rewrite(folder / "index", content)
        dataset = pickle.loads(pickled)
        rows = dataset.to_numpy()
        assert kind, "the checksum missed the damage"
        # A resealed index may give the values other types and borders, but no other bytes.
        for name, column in rows.items():
            assert as_bytes(column) == as_bytes(good[name])
        if kind == 1:
            assert_same(rows["b"], good["b"])
            packed = jd.pack(dataset.select("a"), 3).to_numpy()
            assert sorted(packed["a"][packed["segment_ids"] > 0]) == [1, 2, 3]

    assert fuzz(attempt, 40_000)


def as_bytes(column):
    return b"".join(row.encode() if isinstance(row, str) else raw(row) for row in column)


def raw(row):
    return row if isinstance(row, bytes) else np.asarray(row).tobytes()
