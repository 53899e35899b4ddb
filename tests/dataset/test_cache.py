import argparse
import errno
import functools
import os
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import cloudpickle
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same, check_dataset
from token_files import write_llmc

import jaxdata as jd
from jaxdata.views.dataset import SourceDataset, source_of
from jaxdata.views.substitute import with_error_policy

NUMBERS = jd.from_arrays({"x": np.arange(300)})
# No sample of rows holds this one, so only the fingerprint can tell that it has changed.
RARE = 1


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "a [cache], é"


def entries(folder):
    return sorted(index.parent for index in folder.glob("*/index"))


def every_kind(row):
    x = int(row["x"])
    return {
        "number": x,
        "image": np.full((2, 3), x, jnp.bfloat16),
        "nested": {"flag": x % 2 == 0, "nothing": np.zeros(0, np.int8)},
        "tokens": list(range(x % 5)),
        "frames": np.ones((x % 3, 2), np.float32),
        "bytes": b"\0" * (x % 4),
        "text": "é\ud800" * (x % 3),
    }


def test_gives_the_rows_of_its_parent(path):
    mapped = NUMBERS.map(every_kind)
    rows, expected = check_dataset(mapped.cache(path)), mapped.to_numpy()
    # On its own, an empty list would be one of floats.
    expected["tokens"][:] = [row.astype(np.int64) for row in expected["tokens"]]
    assert_same(rows, expected)


def test_memory_keeps_any_object():
    words = NUMBERS.map(lambda row: {"words": ["a", "b"][: row["x"] % 2 + 1]})
    assert_same(check_dataset(words.cache()), words.to_numpy())
    pairs = jd.from_arrays(np.array([["a", "b"], ["c", "d"]]))
    assert_same(pairs.cache().to_numpy(), pairs.to_numpy())


@pytest.mark.parametrize("rare", [RARE, 290])
def test_memory_keeps_a_rare_none_among_arrays(rare):
    rows = np.fromiter((None if n == rare else np.arange(n % 3) for n in range(300)), object)
    data = jd.from_arrays({"x": rows})
    assert_same(check_dataset(data.cache()), data.to_numpy())


def test_big_endian_sequences_keep_their_values(path):
    data = jd.from_arrays(np.array([np.array([1, 2], ">u2"), np.array([3], ">u2")], object))
    for documents in (data, data.cache(path)):
        assert_same(jd.pack(documents, 3)[0]["tokens"], np.array([1, 2, 3], np.uint16))


def test_computes_each_row_once_and_changes_no_batch_or_state(path):
    calls = []
    mapped = NUMBERS.map(lambda row: calls.append(1) or row)
    cached = mapped.cache(path)
    built = len(calls)
    loader = jd.Loader(cached, 16, shuffle=True, epochs=2, sharding="host")
    last = list(loader)[-1]
    assert len(calls) == built < 400
    plain = jd.Loader(mapped, 16, shuffle=True, sharding="host")
    plain.set_state(loader.get_state())
    assert_same(plain.batch_at(loader.step - 1), last)


def test_a_folder_is_used_again_and_pickles_without_its_rows(tmp_path):
    calls = []

    def widen(row):
        calls.append(1)
        return np.full(1000, row["x"])

    NUMBERS.map(widen).cache(tmp_path)
    del calls[1:]
    again = NUMBERS.map(widen).cache(tmp_path)
    assert len(calls) < 40
    assert again[RARE][0] == RARE
    assert len(cloudpickle.dumps(again)) < 20_000


class Replace:
    def __init__(self, value):
        self.value = value

    def __call__(self, row):
        return self.apply(row)

    def apply(self, row):
        return replace(row, self.value)


def replace(row, value):
    return value if row["x"] == RARE else 0


def from_text(value):
    scope = {}
    exec(f"def helper(row): return {value} * int(row['x'] == {RARE})", scope)
    return eval("lambda row: helper(row)", scope)


@pytest.mark.parametrize(
    "make",
    [
        from_text,
        lambda value: functools.partial(
            lambda key, row: replace(row, int(jax.random.key_data(key)[1])), jax.random.key(value)
        ),
        lambda value: functools.partial(
            lambda pattern, row: replace(row, len(pattern.pattern)), re.compile("a" * value)
        ),
        Replace,
        lambda value: Replace(value).apply,
        lambda value: functools.partial(replace, value=value),
        lambda value: lambda row: replace(row, value),
        lambda value: lambda row, table={RARE: value}: table.get(row["x"], 0),
        lambda value: (lambda args: lambda row: replace(row, args.n))(argparse.Namespace(n=value)),
        lambda value: (lambda steps: lambda row: steps[0](row))([Replace(value)]),
    ],
)
def test_is_not_served_for_a_changed_function(tmp_path, make):
    assert [NUMBERS.map(make(value)).cache(tmp_path)[RARE] for value in (5, 6, 5)] == [5, 6, 5]
    assert len(entries(tmp_path)) == 2


CELLS = {
    "argument": """
def helper(row, settings): return replace(row, settings.limit)
settings = argparse.Namespace(limit=VALUE, unread=os.urandom(8))
function = lambda row: helper(row, settings)""",
    "reflection": """
settings = argparse.Namespace(limit=VALUE)
function = lambda row: replace(row, vars(settings)["limit"])""",
    "property and slots": """
class Step:
    __slots__ = ("_limit",)
    limit = property(lambda self: self._limit)
    def __call__(self, row): return replace(row, self.limit)
function = Step()
function._limit = VALUE""",
    "super": """
class Base:
    def __call__(self, row): return replace(row, VALUE)
class Step(Base):
    def __call__(self, row): return super().__call__(row)
function = Step()""",
    "static method": """
class Steps:
    @staticmethod
    def first(row): return replace(row, VALUE)
function = lambda row: Steps.first(row)""",
    "constructor": """
class Settings:
    def __init__(self): self.limit = VALUE
function = lambda row: replace(row, Settings().limit)""",
    "method of a named tuple": """
class Step(typing.NamedTuple):
    def __call__(self, row): return replace(row, VALUE)
function = Step()""",
    "method that a library calls": """
class Encoder(json.JSONEncoder):
    def default(self, row): return replace({"x": int(row)}, VALUE)
encoder = Encoder()
function = lambda row: int(encoder.encode(row["x"]))""",
    "default of a table": """
table = collections.defaultdict(lambda: VALUE)
function = lambda row: replace(row, table.copy()[0])""",
    "container of a library": """
table = collections.UserList([VALUE])
function = lambda row: replace(row, table[0])""",
    "flags": """
FLAGS = flags.FlagValues()
flags.DEFINE_integer("limit", VALUE, "", flag_values=FLAGS)
FLAGS.mark_as_parsed()
function = lambda row: replace(row, FLAGS.limit)""",
    "local import": """
MODULE.limit = VALUE
def function(row):
    from my_settings import limit
    return replace(row, limit)""",
}


@pytest.mark.parametrize("name", CELLS)
def test_follows_a_setting_however_the_code_reaches_it(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "my_settings", module := types.ModuleType("my_settings"))
    monkeypatch.setitem(sys.modules, "notebook", types.ModuleType("notebook"))

    def run_cell(value):
        scope = {"__name__": "notebook", "replace": replace, "MODULE": module}
        exec("import argparse, collections, json, os, typing; from absl import flags", scope)
        exec(CELLS[name].replace("VALUE", str(value)), scope)
        return NUMBERS.map(scope["function"]).cache(tmp_path)[RARE]

    assert [run_cell(value) for value in (5, 6, 5)] == [5, 6, 5]
    assert len(entries(tmp_path)) == 2


@pytest.mark.parametrize("kind", ["array", "list", "grain", "memmap", "file", "subset"])
def test_is_not_served_for_other_data(tmp_path, kind):
    def dataset(value):
        values, file = np.zeros(300, np.int32), tmp_path / "values.bin"
        values[RARE] = value
        if kind in ("array", "list"):
            return jd.from_arrays(values) if kind == "array" else jd.from_source(values.tolist())
        if kind == "grain":
            return jd.from_source(grain.MapDataset.source(values.tolist()).map(int))
        if kind == "subset":
            return jd.from_arrays(np.arange(300)).subset(values)
        write_llmc(file, values)
        os.utime(file, (value, value))
        if kind == "memmap":
            return jd.from_arrays(np.memmap(file, np.uint16, "r", 1024))
        return jd.tokens(file, 1).map(lambda row: row["inputs"][0])

    assert [dataset(value).cache(tmp_path)[RARE] for value in (5, 6, 5)] == [5, 6, 5]
    assert len(entries(tmp_path)) == 2


OUTSIDE = {
    "variable": lambda row: replace(row, int(os.environ.get("MY_LIMIT", 5))),
    "getenv": lambda row, name="MY_LIMIT": replace(row, int(os.getenv(name, 5))),
    "file": lambda row: replace(row, int(Path("limit.txt").read_text())),
    "file in a variable": lambda row: replace(row, int(Path(os.environ["MY_FILE"]).read_text())),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_follows_what_a_function_reads_from_outside(tmp_path, monkeypatch, name):
    def run(value):
        Path("limit.txt").write_text(str(value))
        with monkeypatch.context() as patch:
            patch.setenv("UNREAD", os.urandom(4).hex())
            patch.setenv("MY_FILE", str(tmp_path / "limit.txt"))
            if value != 5:
                patch.setenv("MY_LIMIT", str(value))
            return NUMBERS.map(OUTSIDE[name]).cache(tmp_path)[RARE]

    monkeypatch.chdir(tmp_path)
    assert [run(value) for value in (5, 6, 7, 5, 6)] == [5, 6, 7, 5, 6]
    assert len(entries(tmp_path)) == 3


def test_a_cache_with_no_note_of_its_inputs_opens_and_gets_one(tmp_path, monkeypatch):
    def run(value):
        monkeypatch.setenv("MY_LIMIT", str(value))
        return NUMBERS.map(OUTSIDE["variable"]).cache(tmp_path)[RARE], len(entries(tmp_path))

    run(6)
    next(tmp_path.glob("*.inputs")).unlink()
    assert [run(6), run(7), run(6)] == [(6, 1), (7, 2), (6, 2)]


def test_a_log_that_a_function_writes_is_no_input(tmp_path):
    def note(row):
        if row["x"] == RARE:
            with open(log, "a") as stream:
                stream.write("rare")
        return row

    (log := tmp_path / "log").touch()
    for _ in range(2):
        NUMBERS.map(note).cache(tmp_path)
    assert (log.read_text(), len(entries(tmp_path))) == ("rare", 1)


def test_follows_a_file_that_appears_but_no_script_or_credential(tmp_path, monkeypatch):
    def mend(row):
        assert os.environ["API_TOKEN"] and script.exists()
        return {"x": row["x"] * (1 + (row["x"] == RARE and fix.exists()))}

    fix, script = tmp_path / "fix.txt", tmp_path / "train.py"
    for token in "ab":
        monkeypatch.setenv("API_TOKEN", token)
        script.write_text(token)
        assert NUMBERS.map(mend).cache(tmp_path)[RARE]["x"] == RARE
    assert len(entries(tmp_path)) == 1
    fix.touch()
    assert NUMBERS.map(mend).cache(tmp_path)[RARE]["x"] == 2 * RARE


def test_is_not_served_for_a_changed_zarr_store(tmp_path):
    import zarr

    def run():
        return jd.from_arrays(zarr.open_array(tmp_path / "store")).cache(tmp_path)[RARE]

    store = zarr.create_array(tmp_path / "store", shape=(300,), chunks=(100,), dtype="i4")
    assert [run(), run(), len(entries(tmp_path))] == [0, 0, 1]
    store[RARE] = 6
    assert run() == 6


JOB = """
import os, signal, sys
import numpy as np
import jaxdata as jd

def double(row):
    if row == 4321 and row not in {"a", "b", "c"}:
        print("computed", flush=True)
        if os.environ.get("die".upper()):
            os.kill(os.getpid(), signal.SIGKILL)
    return 2 * row if row >= 0 else np.random.choice(9)

print(jd.from_arrays(np.arange(5000)).map(double).cache(sys.argv[1]).to_numpy().sum())
"""


def test_a_killed_job_leaves_nothing_and_jobs_that_share_a_cache_build_it_once(tmp_path):
    def start(**environment):
        command = [sys.executable, "-c", JOB, tmp_path]
        return subprocess.Popen(command, env=os.environ | environment, stdout=-1, text=True)

    with start(DIE="1") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert not entries(tmp_path)
    assert list(tmp_path.glob("*.partial-*"))
    words = [word for job in [start(), start()] for word in job.communicate()[0].split()]
    assert sorted(words) == ["24995000", "24995000", "computed"]
    assert not list(tmp_path.glob("*.partial-*"))


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        NUMBERS.cache(tmp_path)
    assert not [entry for entry in tmp_path.iterdir() if entry.is_dir()]


def test_stand_ins_stay_masked(path):
    def fail(row):
        if row["x"] == 7:
            raise jd.DataError("bad", record=7)
        return row

    lenient = SourceDataset(with_error_policy(source_of(NUMBERS.map(fail)), "substitute"))
    loader = jd.Loader(lenient.cache(path), 10, remainder="pad", sharding="host")
    assert np.flatnonzero(~loader.batch_at(0)["row_mask"]).tolist() == [7]


def test_a_finite_mix_is_kept_as_it_reads_directly(path):
    mixed = jd.mix([NUMBERS[:9], NUMBERS[100:]], [1, 1], length=40)
    assert_same(check_dataset(mixed.cache(path)), mixed.to_numpy())


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="cache would freeze the random step"):
        NUMBERS.random_map(lambda row, rng: row).cache()
    with pytest.raises(ValueError, match="differently when they were read twice"):
        NUMBERS.map(lambda row: os.urandom(8)).cache(tmp_path)
    with pytest.raises(TypeError, match="takes a folder"):
        NUMBERS.cache(True)
    with pytest.raises(ValueError, match="not the URL"):
        NUMBERS.cache("memory://cache")
    with pytest.raises(TypeError, match="column 'words' holds"):
        NUMBERS.map(lambda row: {"words": ["a", "b"]}).cache(tmp_path)
    with pytest.raises(ValueError, match="dtype of column 'y' is int64 in some"):
        NUMBERS.map(lambda row: {"y": 1 if row["x"] < 200 else 0.5}).cache()
