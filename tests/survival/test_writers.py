"""What writes large files, under a kill, a full disk and a second job."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sidecars import write_sidecars

import jaxdata as jd
from jaxdata.formats.tfrecord.framing import INDEXER
from jaxdata.storage.atomic import staging
from jaxdata.storage.files import expand

OLD, NEW = ([b"%s %d" % (age, number) for number in range(8)] for age in (b"old", b"new"))
RECORDS = [np.random.default_rng(number).bytes(20_000) for number in range(6)]


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def kill_before_naming(name, program, folder):
    """Runs a program in `folder`, up to where a file would get `name`."""
    start = f"""if True:
        import os, pathlib, numpy as np, jaxdata as jd
        def replace(path, target):
            if os.path.basename(target) == {name!r}:
                os.kill(os.getpid(), 9)
            os.replace(path, target)
        pathlib.Path.replace = replace\n"""
    job = subprocess.run([sys.executable, "-c", start + program], cwd=folder, check=False)
    assert job.returncode == -signal.SIGKILL
    assert list(folder.glob(".*.jdpartial"))


def test_a_kill_among_the_renames_leaves_no_mix_of_old_and_new_shards(tmp_path):
    paths = jd.write_tfrecord(jd.from_source(OLD), tmp_path / "x", 4)
    write_sidecars(INDEXER, expand(paths))
    kill_before_naming(
        "x-00002-of-00004", f"jd.write_tfrecord(jd.from_source({NEW}), 'x', 4)", tmp_path
    )
    for settings in ({}, {"counts": 2, "on_error": "substitute"}):
        with pytest.raises(jd.DataError, match="Killed mid-write"):
            jd.tfrecord(tmp_path / "x-*", **settings)
    jd.write_tfrecord(jd.from_source(NEW), tmp_path / "x", 4)
    assert list(jd.tfrecord(tmp_path / "x-*")) == NEW
    assert sorted(map(str, tmp_path.iterdir())) == paths


def test_a_kill_while_outputs_are_joined_leaves_no_second_copy(tmp_path):
    program = "writer = jd.ArrayWriter('.'); writer.write(np.arange(5)); writer.result()"
    kill_before_naming("result-0.bin", program, tmp_path)
    assert jd.ArrayWriter(tmp_path).result().tolist() == list(range(5))
    assert sorted(os.listdir(tmp_path)) == ["result-0.bin", "step-000000000.0-of-1"]


def test_a_job_does_not_clear_away_the_files_of_one_that_runs(tmp_path):
    with staging(tmp_path / "x") as folder:
        (folder / "0").write_text("under way")
        jd.write_tfrecord(jd.from_source(NEW), tmp_path / "x")
        assert (folder / "0").read_text() == "under way"
    assert os.listdir(tmp_path) == ["x"]


def test_a_full_disk_leaves_the_old_shards(tmp_path):
    paths = jd.write_tfrecord(jd.from_source(OLD), tmp_path / "x", 2)
    with files_of_at_most(1000), pytest.raises(OSError, match=r"too large: '.*/x'"):
        jd.write_tfrecord(jd.from_source([*NEW, *RECORDS]), tmp_path / "x", 2)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert list(jd.tfrecord(paths)) == OLD


def test_the_batch_after_a_failed_write_does_not_take_its_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, writer = np.arange(3000).reshape(3, -1), jd.ArrayWriter("out")
    monkeypatch.chdir("out")
    writer.write(rows[0])
    with files_of_at_most(1000), pytest.raises(OSError, match="step-000000001"):
        writer.write(rows[1])
    with pytest.raises(ValueError, match="failed write"):
        writer.write(rows[2])
    for batch in rows[writer.next_step :]:
        writer.write(batch)
    with files_of_at_most(1000), pytest.raises(OSError, match="too large"):
        writer.result()
    assert writer.result().tolist() == list(range(3000))
    assert len(os.listdir()) == 4


@pytest.mark.parametrize("trouble", ["kill", "full disk", "damage"])
def test_kept_lengths_are_whole_or_measured_again(tmp_path, monkeypatch, trouble):
    def counts():
        return jd.buckets(jd.parquet(tmp_path / "x.parquet"), [2, 8]).counts

    pq.write_table(
        pa.table({"tokens": [[1] * (n % 8) for n in range(800)]}), tmp_path / "x.parquet"
    )
    monkeypatch.setenv("JAXDATA_CACHE", str(tmp_path))
    assert counts() == [300, 500]
    [kept] = (tmp_path / "plans").iterdir()
    whole = kept.read_bytes()
    kept.unlink()
    if trouble == "kill":
        program = "jd.buckets(jd.parquet(pathlib.Path.cwd().parent / 'x.parquet'), 2)"
        kill_before_naming(kept.name, program, kept.parent)
    elif trouble == "full disk":
        with files_of_at_most(len(whole) // 2):
            assert counts() == [300, 500]
        assert list(kept.parent.iterdir()) == []
    else:
        kept.write_bytes(whole[:-100] + bytes(100))
    assert counts() == [300, 500]
    assert kept.read_bytes() == whole
