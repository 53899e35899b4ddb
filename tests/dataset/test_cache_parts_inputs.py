"""Parts are used again only with the files and variables that they were made with."""

import os
import posix
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from crews import InProcess

import jaxdata as jd
from jaxdata.views.cache import assembly, making
from jaxdata.views.cache.inputs import Inputs

# Of 1,000 rows, those that `cache` samples are 0, 32, 64 and so on.
ROWS = jd.from_arrays(np.arange(1000))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbered(files):
    for number in range(files):
        if not (path := Path(f"{number}.jsonl")).exists():
            path.write_text("".join(f'{{"n": {number * 100 + n}}}\n' for n in range(100)))
    return jd.jsonl([f"{number}.jsonl" for number in range(files)])


def test_a_worker_that_sees_another_value_than_the_caller_is_refused(monkeypatch):
    class Elsewhere(InProcess):
        def starter(self, job):
            os.environ["SCALE"] = "3"
            return super().starter(job)

    def scaled(n):
        scale = int(os.environ["SCALE"])
        return n * scale

    def check_same(self, record, original=Inputs.check_same):
        os.environ["SCALE"] = "2"
        original(self, record)

    monkeypatch.setenv("SCALE", "2")
    monkeypatch.setattr(Inputs, "check_same", check_same)
    with pytest.raises(RuntimeError, match="not the same: variable SCALE"):
        ROWS[:9].map(scaled).cache("caches", workers=Elsewhere(1))


def test_the_variables_that_workers_are_given_do_not_count():
    cached = ROWS[:9].map(lambda n: n if os.environ.copy() else 0).cache("caches", processes=1)
    assert cached[8] == 8


def test_another_number_of_threads_costs_no_second_cache(monkeypatch):
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        ROWS[:9].map(lambda n: n if os.getenv("OMP_NUM_THREADS") else 0).cache("caches")
    assert len(list(Path().glob("caches/*/index-*"))) == 1


def test_a_log_that_only_workers_write_costs_no_second_cache():
    def logged(n):
        if n == 1:
            with open("rare.log", "a") as log:
                log.write("1")
        return n

    for _ in range(2):
        ROWS.map(logged).cache("caches", workers=InProcess(1))
    assert Path("rare.log").read_text() == "1"


def test_workers_may_add_to_a_memo_on_disk():
    def remembered(n):
        with closing(sqlite3.connect("memo.db", isolation_level=None)) as memo:
            memo.execute("pragma synchronous = off")
            memo.execute("create table if not exists seen (n primary key)")
            memo.execute("insert or ignore into seen values (?)", [int(n)])
        return n

    for _ in range(2):
        ROWS[:64].map(remembered).cache("caches", workers=InProcess(1))
    assert len(list(Path().glob("caches/*/index-*"))) == 1


def test_an_edit_that_is_undone_after_a_kill_spoils_the_parts(monkeypatch):
    def scaled(n):
        return int(Path("scale").read_text()) if n in (1, 501) else 0

    def write_part(*args, original=making.write_part):
        footer = original(*args)
        Path("scale").write_text("33")
        return footer

    Path("scale").write_text("2")
    with monkeypatch.context() as patch:
        patch.setattr(making, "write_part", write_part)
        patch.setattr(assembly, "NEVER_AGAIN", {})  # A killed job has no time to note it.
        patch.setattr(making, "usable_cores", lambda: 1)
        with pytest.raises(RuntimeError, match="changed while"):
            ROWS.map(scaled).cache("caches")
    Path("scale").write_text("2")
    assert ROWS.map(scaled).cache("caches")[501] == 2


def test_parts_follow_a_file_that_the_function_made_itself():
    def scaled(row):
        if not (path := Path("SCALE".lower())).exists():
            path.write_text("2")
        scale = int(path.read_text())
        return scale if row["n"] == 1 else 0

    assert numbered(1).map(scaled).cache("caches")[1] == 2
    Path("scale").write_text("3")
    assert numbered(2).map(scaled).cache("caches")[1] == 3


def test_parts_follow_a_named_file_that_appears():
    def marked(row):
        # As compiled code would, it looks unseen.
        return row["n"] == 1 and posix.access("mark.png", os.F_OK)

    assert not numbered(1).map(marked).cache("caches")[1]
    Path("mark.png").touch()
    assert numbered(2).map(marked).cache("caches")[1]
