"""A glob over numbered shards gives all of them, unless it plainly picks some."""

import re

import numpy as np
import pytest

import jaxdata as jd
from jaxdata.cli import main
from jaxdata.storage.files import expand

FORMS = [
    "train-{:05}-of-00012",
    "toy-train.tfrecord-{:05}-of-00012",
    "train-{:05}-of-00012.parquet",
    "train-{0:05}-of-00012-{0}f3a9c.parquet",
    "train.{:03}-of-012.json.gz",
    "train{}-of-12.tar",
]


def touch(folder, form, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / form.format(number)).touch()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("first", "gone"), [(0, 0), (0, 2), (0, 11), (1, 1), (1, 2)])
def test_a_missing_shard_is_named(tmp_path, form, first, gone):
    touch(tmp_path, form, range(first, first + 12))
    assert len(expand(tmp_path / "*")) == 12
    (tmp_path / form.format(gone)).unlink()
    name = re.escape(form.replace("-{0}f3a9c", "*").format(gone))
    for pattern in ("*", "*train*-of-*", "**/*"):
        with pytest.raises(FileNotFoundError, match=f"1 of the 12 .*: {name}. Finish the copy"):
            expand(tmp_path / pattern)
    assert len(expand(tmp_path.iterdir())) == 11


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("train-0000[0-3]-*", 3), ("train-00001-*", 1), ("*-0000?-of-00012", 9), ("*{0,1}-of-*", 4)],
)
def test_a_pattern_may_pick_some(tmp_path, pattern, count):
    touch(tmp_path, FORMS[0], set(range(12)) - {2})
    assert len(expand(tmp_path / pattern)) == count
    with pytest.raises(FileNotFoundError, match="train-00002-of-00012"):
        expand(tmp_path / "train-?????-of-00012")


def test_folders_may_share_a_set_but_hide_no_gap(tmp_path):
    touch(tmp_path / "a", FORMS[0], range(6))
    touch(tmp_path / "b", FORMS[0], range(6, 12))
    assert len(expand(tmp_path / "*/*")) == 12
    touch(tmp_path / "b", FORMS[0], range(6))
    with pytest.raises(FileNotFoundError, match=r"/a lacks 6 of the 12 .*00010-of-00012, \.\.\."):
        expand(tmp_path / "*/*")


def test_entries_may_share_a_set_but_hide_no_gap(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    touch(a, FORMS[0], range(6))
    touch(b, FORMS[0], range(6, 12))
    ways = [[a / "*", b / "*"], f"{a}/*,{b}/*", tmp_path / "{a,b}/*", [a / "*", *b.iterdir()]]
    assert [len(expand(files)) for files in ways] == [12] * 4
    (a / FORMS[0].format(2)).unlink()
    for files in ways:
        with pytest.raises(FileNotFoundError, match=r"1 of the 12 .*: train-00002-of-00012\."):
            expand(files)


def test_a_pattern_may_pick_by_hash(tmp_path):
    touch(tmp_path, FORMS[3], range(12))
    assert len(expand(tmp_path / "*-3f3a9c.parquet")) == 1
    assert len(expand(tmp_path / "*-of-00012-[0-4]f*")) == 5


def test_a_word_after_the_total_names_another_set(tmp_path):
    touch(tmp_path, "train-{}-of-2-en.parquet", range(2))
    touch(tmp_path, "train-{}-of-3-fr.parquet", range(3))
    assert len(expand(tmp_path / "*")) == 5
    (tmp_path / "train-1-of-3-fr.parquet").unlink()
    with pytest.raises(FileNotFoundError, match="1 of the 3"):
        expand(tmp_path / "*-fr.parquet")


def test_each_shard_may_bear_its_writers_name(tmp_path):
    touch(tmp_path, "rank{0}-{0:05}-of-00004", range(4))
    assert len(expand(tmp_path / "*")) == 4
    (tmp_path / "rank2-00002-of-00004").unlink()
    with pytest.raises(FileNotFoundError, match="Finish the copy"):
        expand(tmp_path / "*")


def test_pictures_are_no_shards(tmp_path):
    touch(tmp_path / "cat", "page-{}-of-3.png", [1])
    assert len(jd.image_folder(tmp_path / "*/*.png")) == 1


def test_readers_and_commands(bucket, tmp_path, capsys):
    url, options, upload = bucket
    paths = jd.write_tfrecord(jd.from_arrays({"n": np.arange(8)}), tmp_path / "train", shards=4)
    (tmp_path / "train-00002-of-00004").unlink()
    upload()
    for read in (jd.tfrecord, jd.tokens):
        with pytest.raises(FileNotFoundError, match="train-00002-of-00004"):
            read(f"{url}/train-*", storage_options=options)
    for path in (tmp_path, tmp_path / "train-*"):
        assert main(["verify", str(path)]) == 2
        assert "train-00002-of-00004" in capsys.readouterr().err
    assert main(["verify", *paths[:2]]) == 0
