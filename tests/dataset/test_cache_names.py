"""A cache's name changes with all that its functions reach, and with nothing else."""

import argparse
import collections
import functools
import os
import re
import sqlite3
import subprocess
import sys
import types

import grain
import jax
import numpy as np
import pytest
from caches import NUMBERS, RARE, entries, replace
from token_files import write_llmc

import jaxdata as jd
from jaxdata.views.cache import tree


class Replace:
    def __init__(self, value):
        self.value = value

    def __call__(self, row):
        return self.apply(row)

    def apply(self, row):
        return replace(row, self.value)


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
    "mappings": """
inner = types.MappingProxyType(collections.UserDict({0: VALUE}))
table = collections.ChainMap(collections.OrderedDict(), inner)
function = lambda row: replace(row, table[0])""",
    "mapping of the user's": """
class Table(collections.abc.Mapping):
    def __init__(self): self._entries = {}
    def __getitem__(self, key): return self._entries[key]
    __iter__ = __len__ = None
table = Table()
table._entries[0] = VALUE
function = lambda row: replace(row, table.get(0))""",
    "order of a dict": """
table = dict.fromkeys([VALUE, 11 - VALUE])
function = lambda row: replace(row, next(iter(table)))""",
    "template": """
import jinja2
template = jinja2.Template("{{ VALUE if x == 1 else 0 }}")
function = lambda row: int(template.render(row))""",
    "settings that a library reads": """
settings = types.SimpleNamespace(limit=VALUE)
function = lambda row: replace(row, int("{0.limit}".format(settings)))""",
    "settings that are chosen": """
settings, other = types.SimpleNamespace(limit=VALUE), types.SimpleNamespace(limit=0)
def helper(unused, chosen): return chosen.limit
function = lambda row: helper(0, settings if row["x"] == 1 else other)""",
    "settings given by keyword": """
settings = types.SimpleNamespace(limit=VALUE, unread=0)
def helper(other, chosen): return other and chosen.limit
function = lambda row: replace(row, helper(chosen=settings, other=1))""",
    "dataclass": """
@dataclasses.dataclass(frozen=True)
class Settings:
    limit: int
    names: list = dataclasses.field(default_factory=list)
settings = Settings(VALUE)
function = lambda row: replace(row, dataclasses.asdict(settings)["limit"])""",
    "enum": """
class Limit(enum.Enum):
    HIGH = VALUE
function = functools.partial(lambda limit, row: replace(row, limit.value), Limit.HIGH)""",
    "method of an object with other parts": """
class Trainer:
    def step(self, row): return replace(row, self.settings.limit)
trainer = Trainer()
trainer.settings = argparse.Namespace(limit=VALUE, unread=os.urandom(8))
trainer.batches = (batch for batch in ())
function = trainer.step""",
    "what __getstate__ drops": """
class Step:
    def __getstate__(self): return {}
    def __call__(self, row): return replace(row, self.limit)
function = Step()
function.limit = VALUE""",
    "attribute of a function": """
def function(row): return replace(row, function.limit)
function.limit = VALUE""",
    "flags of the library": """
flags.FLAGS.remove_flag_values(list({"my_limit"} & set(flags.FLAGS)))
flags.DEFINE_integer("my_limit", VALUE, "")
function = lambda row: replace(row, flags.FLAGS["my_limit"].value)""",
    "class of settings": """
class Settings:
    limit, unread = VALUE, os.urandom(8)
function = lambda row: replace(row, Settings.limit)""",
    "keys that look alike": """
first, second = object(), object()
table = {first: VALUE, second: 0}
function = lambda row: replace(row, table[first])""",
    "flag holder": """
values = flags.FlagValues()
LIMIT = flags.DEFINE_integer("limit", VALUE, "", flag_values=values)
flags.DEFINE_string("unread", os.urandom(8).hex(), "", flag_values=values)
values.mark_as_parsed()
function = lambda row: replace(row, LIMIT.value)""",
    "estimator": """
from sklearn.preprocessing import LabelEncoder
encoder = LabelEncoder().fit([*range(VALUE), 99])
function = lambda row: encoder.transform([99])[0] if row["x"] == 1 else np.int64(0)""",
    "data frame": """
import pandas
frame = pandas.DataFrame({"limit": [VALUE], "name": ["a"]})
function = lambda row: int(frame.iloc[0, 0]) if row["x"] == 1 else 0""",
    "mask of an array": """
table = np.ma.masked_greater(np.arange(9), VALUE)
function = lambda row: replace(row, int(table.max()))""",
    "tokenizer": """
import tokenizers
model = tokenizers.models.WordPiece({"[UNK]": 0, "b": 1, "c": 2, "a": VALUE})
tokenizer = tokenizers.Tokenizer(model)
tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()
function = lambda row: replace(row, int(tokenizer.encode("a").ids[0]))""",
    "Hugging Face dataset": """
import datasets
table = datasets.Dataset.from_dict({"limit": [VALUE]})
function = lambda row: table[0]["limit"] if row["x"] == 1 else 0""",
    "dataset": """
table = jd.from_arrays(np.zeros(2, int)).map(lambda number: number + VALUE)
function = lambda row: replace(row, int(table[0]))""",
    "jitted function": """
import jax
add = jax.jit(lambda number: number + VALUE)
function = lambda row: int(add(0)) if row["x"] == 1 else 0""",
    "setting beside a counter": """
state = {"limit": VALUE, "calls": int.from_bytes(os.urandom(4))}
def function(row):
    state["calls"] += 1
    return replace(row, state["limit"])""",
    "setting in a memo": """
memo = {1: VALUE}
function = lambda row: memo.setdefault(int(row["x"]), 0)""",
    "setting in a list that grows": """
seen = [VALUE]
function = lambda row: seen.append(0) or replace(row, seen[0])""",
    "setting that is replaced on first use": """
limit = "VALUE"
def function(row):
    global limit
    limit = int(limit)
    return replace(row, limit)""",
    "shared result of a memoised function": """
settings = functools.cache(lambda: {})
settings()["limit"] = VALUE
function = lambda row: replace(row, settings()["limit"])""",
    "shared results of a memoised function with arguments": """
settings = functools.lru_cache(lambda name: {})
settings("a")["limit"], settings("b")["limit"] = VALUE, 11 - VALUE
function = lambda row: replace(row, settings("a")["limit"])""",
    "column that is named like a credential": """
session_key = "a" * VALUE
function = lambda row: replace(row, len(session_key))""",
}


@pytest.mark.parametrize("name", CELLS)
def test_follows_a_setting_however_the_code_reaches_it(tmp_path, monkeypatch, name):
    for peer in ("datasets", "pandas"):
        if f"import {peer}" in CELLS[name]:
            pytest.importorskip(peer)
    monkeypatch.setitem(sys.modules, "my_settings", module := types.ModuleType("my_settings"))
    monkeypatch.setitem(sys.modules, "notebook", types.ModuleType("notebook"))

    def run_cell(value):
        scope = {"__name__": "notebook", "replace": replace, "MODULE": module}
        exec("import argparse, collections, dataclasses, enum, functools, json, os, types", scope)
        exec("import typing, numpy as np, jaxdata as jd; from absl import flags", scope)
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


@pytest.mark.parametrize("inner", [None, "named", "keyed"])
def test_follows_a_cache_beneath_it(tmp_path, inner):
    def run(value):
        (tmp_path / "limit").write_text(str(value))
        mapped = NUMBERS.map(lambda row: replace(row, int((tmp_path / "limit").read_text())))
        key = f"v{value}" if inner == "keyed" else None
        return mapped.cache(inner and tmp_path / inner, key=key).cache(tmp_path / "outer")[RARE]

    assert [run(value) for value in (5, 6, 5)] == [5, 6, 5]
    assert len(entries(tmp_path / "outer")) == 2


def test_what_cannot_be_digested_asks_for_a_key(tmp_path):
    tables = {"main": types.SimpleNamespace(database=sqlite3.connect(":memory:"))}

    def look_up(row):
        return row if tables["main"].database else None

    where = r"a Connection .* through .*look_up -> tables -> \['main'\] -> .database. .*key="
    with pytest.raises(ValueError, match=where):
        NUMBERS.map(look_up).cache(tmp_path)
    assert not entries(tmp_path)
    assert NUMBERS.map(look_up).cache(tmp_path, key="v1")[RARE] == {"x": RARE}
    assert NUMBERS.map(look_up).cache()[RARE] == {"x": RARE}
    with pytest.raises(ValueError, match=r"globals\(\), which can run any code"):
        NUMBERS.map(lambda row: globals()["replace"](row, 5)).cache(tmp_path)
    with pytest.raises(ValueError, match=r"__subclasses__\(\), which can find any class"):
        NUMBERS.map(lambda row: len(Replace.__subclasses__())).cache(tmp_path)
    tables["main"].database.close()


def test_a_first_build_digests_its_data_once(tmp_path, monkeypatch):
    sizes, hash_of = [], tree.hash_of
    monkeypatch.setattr(tree, "hash_of", lambda data: sizes.append(len(data)) or hash_of(data))
    jd.from_arrays(np.zeros(12_345, np.uint8)).cache(tmp_path)
    assert sizes.count(12_345) == 1


def test_an_array_whose_chunks_are_not_on_a_disk_asks_for_a_key(tmp_path):
    import zarr

    array = zarr.create_array(f"memory://{tmp_path.name}", shape=(300,), dtype="i4")
    with pytest.raises(ValueError, match=r"its chunks are not on a disk.*key="):
        NUMBERS.map(lambda row: array[row["x"]]).cache(tmp_path)


def test_follows_which_of_two_functions_is_used_again(tmp_path):
    def double(number):
        return 2 * number if number < 9 else number

    def lower(number):
        return number - (number < 9)

    mapped = jd.from_arrays(np.where(np.arange(300) == RARE, 2, 9)).map(double).map(lower)
    assert [mapped.map(last).cache(tmp_path)[RARE] for last in (double, lower)] == [6, 2]


def test_follows_the_code_of_a_format_or_a_dataset_of_the_users(tmp_path):
    def datasets(value):
        class Format(jd.Source):
            size = 300

            def key(self):
                return ("format-1",)

            def read(self, request):
                return value * (request.indices == RARE)

        class Wrapper(jd.Dataset):
            def __len__(self):
                return 300

            def get_batch(self, indices):
                return self.inner.get_batch(indices)

        wrapper = Wrapper()
        wrapper.inner = jd.from_source(Format())
        return wrapper.inner, wrapper

    found = [each.cache(tmp_path)[RARE] for value in (5, 6, 5) for each in datasets(value)]
    assert (found, len(entries(tmp_path))) == ([5, 5, 6, 6, 5, 5], 4)


class Stateful:
    def __init__(self, limit):
        self.limit, self.calls, self.memo, self.table = limit, 0, {}, None
        self.counts, self.histogram = collections.Counter(), np.zeros(300)

    @functools.cached_property
    def doubled(self):
        return 2 * self.limit

    def __call__(self, row):
        x = int(row["x"])
        self.calls += 1
        self.counts[x] += 1
        self.histogram[x] += 1
        self.table = self.table or [self.doubled // 2]
        return self.memo.setdefault(x, replace(row, self.table[0]))


def test_what_earlier_caches_left_in_a_function_changes_no_name(tmp_path):
    # The first job builds both, which fills the memo. The second only samples them.
    for _ in range(2):
        step = Stateful(5)
        for data in (NUMBERS[:200], NUMBERS[200:], NUMBERS[:200]):
            data.map(step).cache(tmp_path)
    assert len(entries(tmp_path)) == 2


def test_a_memo_of_another_setting_spoils_no_cache(tmp_path):
    step = Stateful(5)
    NUMBERS.map(step).cache(tmp_path)
    step.limit = 6
    assert NUMBERS.map(step).cache(tmp_path)[RARE] == 5  # as the function itself now says
    assert NUMBERS.map(Stateful(6)).cache(tmp_path)[RARE] == 6


def test_no_credential_changes_a_name(tmp_path, monkeypatch):
    for word in ("first-word", "second-word"):
        monkeypatch.setenv("MY_API_KEY", word)
        settings = {
            "url": f"https://me:{word}@127.0.0.1/a?X-Amz-Signature={word}&part=1",
            "client_secret": word.upper(),
            "storage_options": {"key": word.title()},
        }

        def step(row, copied=word, hf_token=word[::-1], settings=settings):
            return replace(row, len([copied, hf_token, settings]))

        NUMBERS.map(step).cache(tmp_path)
    assert len(entries(tmp_path)) == 1


JOB = """
import argparse, dataclasses, functools, json, logging, os, random, re, sys, threading
import jinja2, numpy as np, tokenizers, tqdm
import jaxdata as jd
from random import shuffle

seed = int(os.environ["PYTHONHASHSEED"])
log, lock, bar = logging.getLogger("job"), threading.Lock(), tqdm.tqdm(disable=True)
args = argparse.Namespace(length=4, rank=seed)
words = {"one", "two", "three", "[UNK]"}
vocabulary = {word: len(word) for word in words}
pieces = {word: number for number, word in enumerate(sorted(words))}
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces))
tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()
template, pattern, counts = jinja2.Template("{{ word }}"), re.compile("o+"), {"rows": 0}

@dataclasses.dataclass
class Config:
    skipped: frozenset = frozenset(words - {"one"})
config = Config()

@functools.lru_cache
def stem(word):
    return pattern.sub("o", word)

def encode(row):
    with lock:
        counts["rows"] += 1
    bar.update()
    log.debug("row %s under %s", row, config)
    print(end="", file=sys.stderr)
    if row < 0:
        shuffle([np.random.rand(), random.random()])
    word = stem(template.render(word=json.loads('"one"')))
    return np.array([*tokenizer.encode(word).ids, vocabulary[word], word in words, args.length])

mapped = jd.from_arrays(np.arange(50)).map(encode)
for row in range(3 * (seed - 1)):
    stem(str(mapped[row]))
mapped.cache(sys.argv[1])
"""


def test_an_ordinary_program_has_one_name_in_every_process(tmp_path):
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", JOB, tmp_path], env=environment, check=True)
    assert len(entries(tmp_path)) == 1


def test_a_counter_that_many_ways_lead_to_is_looked_at_once(tmp_path):
    settings = counter = {"calls": 0}
    for _ in range(40):
        settings = [settings, settings]

    def step(row):
        counter["calls"] += 1
        return replace(row, len(settings))

    for _ in range(2):
        NUMBERS.map(step).cache(tmp_path)
    assert len(entries(tmp_path)) == 1
