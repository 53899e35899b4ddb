"""Stored caches open whole, and names stay as they are. Releases wrote the fixtures."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from caches import entries
from contract import assert_same
from test_stored_by_releases import DATASETS, FEATURES, RELEASE, copied_to, table

import jaxdata as jd
from jaxdata import features as F
from jaxdata.views.cache import origins, tree
from jaxdata.views.cache.reach import Walk
from jaxdata.views.dataset import source_of

FIXTURES = Path(__file__).parents[1] / "fixtures" / "caches"


def spelled(size=40):
    def spell(row):
        x = int(row["x"])
        return {"x": x, "ids": np.arange(x % 3), "text": "é" * (x % 4), "rare": 5 * (x == 1)}

    return jd.from_arrays({"x": np.arange(size, dtype=np.int32)}).map(spell)


@pytest.fixture
def folder(tmp_path):
    return copied_to(tmp_path / "copy")


@pytest.mark.parametrize(
    ("fixture", "make"),
    [
        (RELEASE / "table-cache", table),
        (FIXTURES / "0.2.0", spelled),
        (FIXTURES / "format-2", spelled),
    ],
)
def test_a_stored_cache_opens_under_its_key(tmp_path, fixture, make):
    [stored] = entries(path := shutil.copytree(fixture, tmp_path / "caches"))
    before = sorted(path.rglob("*"))
    assert_same(make().cache(path, key=stored.name).to_numpy(), make().to_numpy())
    assert sorted(path.rglob("*")) == before


def test_an_old_cache_is_built_again_once_and_the_warning_gives_its_key(tmp_path, caplog):
    [old] = entries(path := shutil.copytree(FIXTURES / "0.2.0", tmp_path / "caches"))
    [other] = entries(RELEASE / "table-cache")
    shutil.copytree(other, path / other.name)
    for _ in range(2):
        spelled().cache(path)
    [warning] = caplog.messages
    assert re.findall(r'(\S+) with key="(\w+)"', warning) == [(str(old), old.name)]
    assert len(entries(path)) == 3


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (spelled(41), "40 rows"),
        (spelled().select("x"), "4 columns"),
        (spelled()[::-1], "other rows"),
    ],
)
def test_an_old_cache_is_refused_for_other_data(other, cause):
    [old] = entries(FIXTURES / "0.2.0")
    with pytest.raises(ValueError, match=cause):
        other.cache(old.parent, key=old.name)


def cache_name(name, folder, monkeypatch):
    """The name that a dataset's cache would have, were `folder` the root."""
    for module in (tree, origins):
        monkeypatch.setattr(module, "identity_of", partial(without_root, str(folder)))
    DATASETS[name](folder).cache(folder / name)
    [cache] = entries(folder / name)
    return [cache.name, *sorted(path.name for path in cache.glob("[ip][na][dr]*"))]


def without_root(root, file):
    return file.path.replace(root, ""), file.size, file.version


@pytest.mark.parametrize("name", DATASETS)
def test_a_cache_keeps_its_name(name, folder, monkeypatch):
    names = json.loads((FIXTURES / "names.json").read_text())
    assert cache_name(name, folder, monkeypatch) == names[name]


@pytest.mark.parametrize("name", DATASETS)
def test_a_name_depends_on_none_of_our_classes(name, folder):
    (walk := tree.DataWalk()).source(source_of(DATASETS[name](folder)))
    assert walk.objects == ([dict] if name == "map" else [])


def records(at, **features):
    return jd.tfrecord(at / "x.tfrecord", FEATURES | features)


def ids(at, *args, **settings):
    return records(at, ids=F.VarLen(*args, **settings))


def images(at, *args, **settings):
    return jd.decode_images(records(at), *args, **settings)


def packed(at, length, **settings):
    return jd.pack(jd.tokens(at / "corpus.bin"), length, **settings)


VARIANTS = {
    "views": lambda at: [
        *(table(), table()[1:], table()[:5], table()[::-1], table().subset([1, 0, 2, 3, 4, 5])),
        *(table().select("x"), table().select("ids"), table().map(dict), table().map_batch(dict)),
        *(table().split([3, 3], seed)[0] for seed in (1, 2)),
        *(table().filter(lambda row, n=n: row["x"] != n) for n in (1, 2)),
        *(jd.concat(parts) for parts in ([table(), table()[1:]], [table()[1:], table()])),
        *(table().cache().select(name) for name in ("x", "ids")),
    ],
    "mix": lambda at: [
        jd.mix([table(), table()[2:]], weights, length=length, source_column=column)
        for weights in ([1, 1], [1, 3], {0: [1, 1], 5: [1, 3]}, {0: [1, 1], 6: [1, 3]})
        for length in (9, 10)
        for column in (None, "a", "b")
    ],
    "from_source": lambda at: [
        *(jd.from_source([1, 2]), jd.from_source([1, 3]), jd.from_source([1, 2], np.array)),
        *(jd.from_arrays({name: np.zeros(2, kind)}) for name in "ab" for kind in ("i4", "f4")),
    ],
    "memmap": lambda at: [
        jd.from_arrays(np.memmap(at / "corpus.bin", dtype, "r")[part])
        for dtype in ("u2", "i2")
        for part in (slice(4), slice(1, 5), slice(0, 8, 2))
    ],
    "tfrecord": lambda at: [
        *(jd.tfrecord(at / "x.tfrecord", **each) for each in ({}, {"check_crc": False})),
        *(jd.tfrecord(at / "x.tfrecord", on_error="substitute"), records(at)),
        *(ids(at, "int64", 4), ids(at, "int32", 5), ids(at, "int32", 4, pad=1)),
        *(ids(at, "int32", 4, overlong="truncate"), records(at, label=F.Fixed((), "int32", 7))),
    ],
    "array_record": lambda at: [
        jd.array_record(at / "x.array_record", features=features, on_error=on_error)
        for features in (None, FEATURES, "infer")
        for on_error in ("raise", "substitute")
    ],
    "webdataset": lambda at: [
        jd.webdataset(at / "x.tar", **settings)
        for settings in (
            *({}, {"shapes": {"npy": None}}, {"on_error": "substitute"}, {"fields": ["npy"]}),
            *({"fields": {"a": "npy"}}, {"fields": {"a": "cls"}}),
        )
    ],
    "parquet": lambda at: [
        jd.parquet(at / "x.parquet", **settings)
        for settings in (
            *({}, {"columns": ["a"]}, {"columns": ["t"]}, {"fill": 0}, {"fill": 1}),
            *({"fill": {"t": "?"}}, {"shapes": {"l": [2]}}, {"on_error": "substitute"}),
        )
    ],
    "image_folder": lambda at: [
        jd.image_folder(at / "pictures", classes=classes) for classes in (None, ["ant", "cat"])
    ],
    "images": lambda at: [
        *(images(at, 2), images(at, 3), images(at), images(at, 2, crop=None)),
        *(images(at, 2, antialias=False), images(at, 2, fraction=0.5)),
        images(at, 2, on_error="substitute"),
    ],
    "tokens": lambda at: [jd.tokens(at / "corpus.bin", length, eod=eod) for length, eod in WINDOWS],
    "pack": lambda at: [
        *(packed(at, 8), packed(at, 9), packed(at, 8, pad=1), packed(at, 8, pad={"tokens": 2})),
        *(packed(at, 6, overlong=overlong) for overlong in ("split", "truncate")),
    ],
}
WINDOWS = [(None, None), (4, None), (4, 3), (4, 8), (3, 3)]


@pytest.mark.parametrize("kind", VARIANTS)
def test_each_setting_that_shapes_the_rows_changes_the_name(kind, folder):
    # Without the sample of rows, which would hide a setting that a key leaves out.
    digests = [tree.digest_of(Walk().source(source_of(each))) for each in VARIANTS[kind](folder)]
    assert [digests.index(digest) for digest in digests] == list(range(len(digests)))


def test_no_memory_setting_changes_a_name(folder):
    settings = (False, True, 1 << 20, folder / "pixels")
    for cache in (*settings, settings[-1]):
        images(folder, 2, cache=cache).cache(folder / "caches")
    assert len(entries(folder / "caches")) == 1
