import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from contract import assert_same
from mutations import JUNK, fuzz, mutated, mutated_tree, rewrite
from web_server import WebServer

import jaxdata as jd
from jaxdata.storage.index_file import decode, encode
from jaxdata.views.cache.format_1 import FolderStore
from jaxdata.views.cache.part import PAGE_BYTES

SOURCE = jd.from_arrays({"a": [[1], [2, 3], []], "b": np.arange(3), "c": ["x", "", "yz"]})
ADVICE = r"Delete .* to build it again"
LAYOUTS = [*JUNK, "bytes", "text", "array", "int8", "float64", "V0", "U1", "(2,)i4", [3], [0]]


@pytest.fixture
def folder(tmp_path):
    SOURCE.cache(tmp_path, key="v1")
    return tmp_path / "v1"


def only(folder, start):
    [path] = folder.glob(f"{start}-*")
    return path


@pytest.mark.parametrize("start", ["index", "part"])
def test_a_file_that_is_cut_or_too_long(folder, start):
    whole = (path := only(folder, start)).read_bytes()
    for content in (whole[:-1], whole + b"\0"):
        rewrite(path, content)
        with pytest.raises(jd.DataError, match=f"{path.name}: .*{ADVICE}"):
            SOURCE.cache(folder.parent, key="v1")


def test_a_part_that_is_gone(folder):
    (path := only(folder, "part")).unlink()
    with pytest.raises(jd.DataError, match=f"{path.name}: .*{ADVICE}"):
        jd.load(folder)


def test_an_index_of_a_later_release(folder):
    rewrite(only(folder, "index"), encode({"version": 3}, {}))
    with pytest.raises(jd.DataError, match=r"version 3\. Upgrade jaxdata"):
        jd.load(folder)


@pytest.mark.parametrize("is_remote", [False, True])
def test_one_wrong_bit_spoils_its_page_alone(tmp_path, is_remote):
    rows = jd.from_arrays(np.ones((4, PAGE_BYTES), np.uint8))
    rows.cache(tmp_path, key="v1")
    content = bytearray((path := only(tmp_path / "v1", "part")).read_bytes())
    content[2 * PAGE_BYTES + 9] ^= 2
    rewrite(path, content)
    with WebServer(tmp_path) as server:
        loaded = jd.load(f"{server.url if is_remote else tmp_path}/v1")
        assert loaded.get_batch([0, 1, 3]).all()
        with pytest.raises(jd.DataError, match=f"{path.name}: .*{ADVICE}"):
            loaded[2]


def test_fuzz_cache_part(folder):
    whole = (path := only(folder, "part")).read_bytes()

    def attempt(rng):
        rewrite(path, mutated(whole, rng))
        assert_same(jd.load(folder).to_numpy(), SOURCE.to_numpy())

    assert fuzz(attempt, 20_000)


def test_fuzz_cache_index(folder):
    """An index that is sealed again may give the values other types and borders, but no others."""
    label, found = decode((path := only(folder, "index")).read_bytes())
    arrays = {name: each for name, each in found.items() if isinstance(each, np.ndarray)}
    part = only(folder, "part").read_bytes()

    def attempt(rng):
        if name := rng.choice([*arrays, *[None] * 6]):
            content = mutated(arrays[name].tobytes() or bytes(8), rng, in_place=True)
            shape = arrays[name].shape if arrays[name].size else -1
            changed = found | {name: np.frombuffer(content, np.int64).reshape(shape)}
        else:
            changed = mutated_tree({n: found[n] for n in found.keys() - arrays}, rng, LAYOUTS)
            changed = arrays | changed if isinstance(changed, dict) else {}
        rewrite(path, encode(label, changed))
        for row in jd.load(folder)[:3]:
            assert all(raw(value) in part for value in jax.tree.leaves(row))

    assert fuzz(attempt, 20_000)


def raw(value):
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    return np.asarray(value).tobytes()


def test_fuzz_cache_folder_of_format_1(tmp_path):
    [stored] = (Path(__file__).parents[1] / "fixtures" / "caches" / "0.2.0").glob("*/index")
    folder = shutil.copytree(stored.parent, tmp_path / "old")
    whole, values = (
        stored.read_bytes(),
        [path.read_bytes() for path in sorted(folder.glob("*.values"))],
    )
    line, numbers = whole[4:].split(b"\n", 1)

    def sealed(body):
        return zlib.crc32(body).to_bytes(4, "little") + body

    def attempt(rng):
        match kind := rng.randrange(4):
            case 0:
                content = mutated(whole, rng)
            case 1:
                content = sealed(line + b"\n" + mutated(numbers, rng))
            case _:
                header = json.dumps(mutated_tree(json.loads(line), rng, LAYOUTS))
                content = sealed(header.encode() + b"\n" + numbers)
        rewrite(folder / "index", content)
        store = FolderStore(folder)
        columns = [column.read(jd.Request.direct(range(store.rows))) for column in store.columns]
        assert kind, "the checksum missed the damage"
        assert [b"".join(map(raw, column)) for column in columns] == values

    assert fuzz(attempt, 40_000)
