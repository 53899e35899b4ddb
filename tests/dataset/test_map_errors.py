import errno
import io
import urllib.request
from collections import Counter

import numpy as np
import pytest
from contract import assert_same, check_dataset
from pictures import encode, photo
from PIL import Image
from web_server import WebServer

import jaxdata as jd

ROWS = jd.from_arrays({"x": np.arange(40)})
BAD = np.arange(40) % 5 == 0
EXPECTED = np.where(BAD, 1, np.arange(40))


def fussy(example, rng=None):
    if example["x"] % 5 == 0 or (rng and rng.random() < 0.3):
        raise ValueError("No good.")
    return example


LENIENT = ROWS.map(fussy, on_error="substitute")


def failing_with(error, on=3):
    def function(example):
        if example["x"] == on:
            raise error
        return example

    return ROWS[:6].map(function, on_error="substitute")


def caused(error, cause):
    error.__cause__ = cause
    return error


def test_the_first_good_row_stands_in_and_is_marked_counted_and_logged(caplog):
    dataset = ROWS.map(fussy, on_error="substitute")
    assert_same(check_dataset(dataset)["x"], EXPECTED)
    loader = jd.Loader(dataset, 16, remainder="pad", sharding="host")
    assert_same(np.concatenate([batch["row_mask"] for batch in loader])[:40], ~BAD)
    assert loader.stats.substituted == 8
    assert "record 35: ValueError: No good." in caplog.text
    assert repr(dataset) == repr(ROWS.map(fussy))


def test_the_function_runs_once_on_a_good_row_and_a_lone_failure_changes_nothing():
    calls = Counter()

    def flaky(example):
        calls[number := int(example["x"])] += 1
        example["x"] += 100
        if number == 7 or (number == 9 and calls[9] == 1):
            raise RuntimeError("Oops.")
        return example

    found = ROWS.map(flaky, on_error="substitute").to_numpy()["x"] - 100
    assert found.tolist() == [0 if number == 7 else number for number in range(40)]
    assert {number for number, count in calls.items() if count > 1} == {0, 7, 9}


@pytest.mark.parametrize(
    "dataset",
    [
        ROWS.random_map(fussy, on_error="substitute"),
        jd.sample(ROWS, np.arange(40) % 3).map(fussy, on_error="substitute"),
        jd.mix([ROWS, ROWS[::-1]], [1, 2], length=40).map(fussy, on_error="substitute"),
        jd.zip(
            {"x": ROWS.random_map(fussy, on_error="substitute").map(lambda e: e["x"]), "y": BAD}
        ),
    ],
)
def test_under_draws_batches_still_follow_the_step_alone(dataset):
    settings = {"shuffle": True, "seed": 3, "epochs": 6, "sharding": "host"}
    whole = np.concatenate([batch["x"] for batch in jd.Loader(dataset, 40, **settings)])
    single = jd.Loader(dataset, 4, **settings)
    assert_same(np.concatenate([single.batch_at(step)["x"] for step in range(60)]), whole)
    assert (whole % 5).all() and len(set(whole)) > 15


def test_workers_and_caches_keep_the_marks(tmp_path):
    for dataset, processes in ((LENIENT, 2), (LENIENT.cache(tmp_path), 0)):
        loader = jd.Loader(dataset, 8, sharding="host", processes=processes)
        assert_same(np.concatenate([batch["x"] for batch in loader]), EXPECTED)
        assert loader.stats.substituted == 8
        loader.close()
    other = ROWS.map(lambda example: fussy(example) and {"x": -1}, on_error="substitute")
    assert (other.cache(tmp_path).to_numpy()["x"] == -1).all()


def test_a_stand_in_gets_no_other_rows_label():
    pairs = jd.zip({"row": LENIENT, "label": np.arange(40)}).to_numpy()
    assert_same(pairs, {"row": {"x": EXPECTED}, "label": EXPECTED})


def test_damaged_files_and_bad_records_beneath(tmp_path):
    good = encode(photo(8, 8), "PNG")
    for name, content in {"cut": good[:60], "empty": b"", "good": good}.items():
        (tmp_path / name).write_bytes(content)
    names = np.array(["cut", "missing", "good", "empty", ".", "a bad record", "good"])

    class Names(jd.Source):
        size = 7

        def key(self):
            return ("names-1",)

        def read(self, request):
            for row in np.flatnonzero(request.indices == 5):
                raise jd.BadRow(row, "Damaged.")
            return {"name": names[request.indices]}

    def opened(example):
        return Image.open(io.BytesIO((tmp_path / example["name"]).read_bytes())).convert("RGB")

    pictures = jd.from_source(Names()).map(opened, on_error="substitute")
    loader = jd.Loader(pictures.map(lambda image: np.array(image.size)), 7, sharding="host")
    assert [batch.tolist() for batch in loader] == [[[8, 8]] * 7]
    assert loader.stats.substituted == 5 and pictures.locate(3).record == 3


def test_a_ragged_column_stays_ragged():
    rows = jd.from_arrays({"x": np.arange(6), "t": jd.core.batches.cut(np.ones(21), range(1, 7))})
    loader = jd.Loader(rows.map(fussy, on_error="substitute"), 2, sharding="host")
    assert [[*map(len, batch["t"])] for batch in loader] == [[2, 2], [3, 4], [5, 2]]


@pytest.mark.parametrize(
    "error",
    [
        KeyError("connection reset"),
        StopIteration(),
        OSError("image file is truncated"),
        jd.DataError("Unreadable.", file="a.wav"),
    ],
)
def test_errors_of_an_example(error):
    assert failing_with(error).to_numpy()["x"].tolist() == [0, 1, 2, 0, 4, 5]


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        ConnectionResetError(),
        TimeoutError(),
        MemoryError(),
        ModuleNotFoundError(),
        PermissionError(),
        OSError(errno.EIO, "Input/output error"),
        OSError(errno.EMFILE, "Too many open files"),
        OSError("AWS Error NETWORK_CONNECTION during GetObject"),
        urllib.error.URLError("no route"),
        caused(FileNotFoundError("a.jpg"), ConnectionError()),
        ExceptionGroup("Both.", [ValueError(), TimeoutError()]),
    ],
)
def test_trouble_is_raised(error):
    with pytest.raises(type(error)):
        failing_with(error).to_numpy()


def test_a_missing_page_is_bad_but_a_busy_server_is_trouble(tmp_path):
    for name in "12":
        (tmp_path / name).write_text(name)

    def fetch(example):
        try:
            with urllib.request.urlopen(f"{server.url}/{example['x']}") as reply:
                return int(reply.read())
        except urllib.error.HTTPError as error:
            error.close()
            raise ValueError("No page.") from error

    with WebServer(tmp_path) as server:
        pages = ROWS[:4].map(fetch, on_error="substitute")
        assert pages.to_numpy().tolist() == [1, 1, 2, 1]
        server.status = 503
        with pytest.raises(ValueError, match="No page") as caught:
            pages.to_numpy()
        assert caught.value.__cause__.code == 503


def test_an_unknown_outage_is_raised_since_it_fails_the_stand_in_too():
    down = []
    dataset = ROWS.map(lambda row: fussy(row) if not down else down[5], on_error="substitute")
    assert_same(dataset.to_numpy()["x"], EXPECTED)
    down.append(True)
    with pytest.raises(IndexError):
        dataset.get_batch([7])


def test_trouble_in_a_dataset_that_the_function_reads_is_raised(tmp_path):
    for name in "ab":
        np.arange(5, dtype=np.int32).tofile(tmp_path / f"{name}.bin")
    tables = [jd.tokens(tmp_path / f"{name}.bin", 2, dtype="int32") for name in "ab"]
    (tmp_path / "b.bin").write_bytes(b"")
    with pytest.raises(jd.DataError, match=r"b\.bin"):
        ROWS[:2].map(lambda row: tables[row["x"]][0], on_error="substitute").to_numpy()


def test_mistakes():
    with pytest.raises(ValueError, match="'raise', 'substitute', not 'skip'"):
        ROWS.random_map(fussy, on_error="skip")
    with pytest.raises(jd.DataError, match=r"None of 40 rows.*KeyError: 'y'") as caught:
        ROWS.map(lambda example: example["y"], on_error="substitute")[3]
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(ValueError, match="holds no value"):
        ROWS.map(lambda example: None, on_error="substitute").to_numpy()
    drawn = ROWS.random_map(lambda example, rng: rng.random())
    with pytest.raises(ValueError, match="would freeze"):
        ROWS.map(lambda example: drawn[example["x"]], on_error="substitute").cache()
