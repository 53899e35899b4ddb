"""Every view over every format, and seeded compositions, against plain lists.

A `Case` is a dataset with an "id" column beside what its rows must be.
"""

import gzip
import itertools
import zipfile
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset
from crews import InProcess
from PIL import Image
from protos import write_array_record
from tar_files import tar
from tfrecord_files import framed
from token_files import write_megatron
from zip_files import write_zip

import jaxdata as jd
from jaxdata import features as F
from jaxdata.core.source import source_of, tree_of
from jaxdata.views.windows import has_unrelated_neighbours

SHARDS = [range(10), range(10, 24)]
IDS = range(24)
BAD = 13


@dataclass
class Case:
    dataset: jd.Dataset
    # For each row: its id, which is that of its first record, and the numbers of all its records.
    rows: list[tuple[int, list[int]]]

    def viewed(self, dataset, indices=None):
        rows = self.rows if indices is None else [self.rows[index] for index in indices]
        return replace(self, dataset=dataset, rows=rows)


def in_shards(folder, write):
    """Writes the shards, and returns their paths and the location of each record."""
    paths = [
        str(write(folder / f"x-{number}", ids) or folder / f"x-{number}")
        for number, ids in enumerate(SHARDS)
    ]
    return paths, [
        (path, n) for path, ids in zip(paths, SHARDS, strict=True) for n in range(len(ids))
    ]


def records(folder, ids):
    dataset = jd.from_arrays({"id": np.array(ids)})
    examples = jd.tfrecord(jd.write_tfrecord(dataset, folder / "scratch"))
    return [b"junk" if each == BAD else row for each, row in zip(ids, examples, strict=True)]


def tfrecord(folder, compress=bytes):
    def write(path, ids):
        path.write_bytes(compress(framed(records(folder, ids))))

    paths, places = in_shards(folder, write)
    return jd.tfrecord(paths, {"id": F.Fixed((), "int64")}, on_error="substitute"), places


def array_record(folder):
    paths, places = in_shards(
        folder, lambda path, ids: write_array_record(path, records(folder, ids))
    )
    features = {"id": F.Fixed((), "int64")}
    return jd.array_record(paths, features=features, on_error="substitute"), places


def webdataset(folder):
    def write(path, ids):
        path.write_bytes(tar((f"{n}.cls", b"junk" if n == BAD else b"%d" % n) for n in ids))

    paths, places = in_shards(folder, write)
    return jd.webdataset(paths, fields={"id": "cls"}, on_error="substitute"), places


def parquet(folder):
    def write(path, ids):
        table = pa.table({"id": [None if n == BAD else n for n in ids]})
        pq.write_table(table, path, row_group_size=4)

    paths, places = in_shards(folder, write)
    return jd.parquet(paths, on_error="substitute"), places


def jsonl(folder):
    def write(path, ids):
        lines = (b"junk\n" if n == BAD else b'{"id": %d}\n' % n for n in ids)
        path.write_bytes(pa.compress(b"".join(lines), "zstd", asbytes=True))

    paths, places = in_shards(folder, write)
    return jd.jsonl(paths, on_error="substitute"), places


def tokens(folder):
    paths, places = in_shards(folder, lambda path, ids: write_megatron(path, [[n, n] for n in ids]))
    return jd.tokens(paths).map(lambda example: {"id": example["tokens"][0]}), places


def images(folder):
    (folder / "cat").mkdir()
    paths = [folder / "cat" / f"{n:02}.png" for n in IDS]
    for n, path in enumerate(paths):
        Image.new("RGB", (2, 2), (n, n, n)).save(path)
    paths[BAD].write_bytes(b"junk")
    pixels = jd.decode_images(jd.image_folder(folder), 2, on_error="substitute")
    ids = pixels.map_batch(lambda rows: {"id": rows["image"][:, 0, 0, 0].astype(int)})
    return ids, [(str(path), 0) for path in paths]


def zip_archive(folder):
    stored = {f"{n}.txt": b"<%d>" % n for n in IDS}
    path = write_zip(folder / "x.zip", stored, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"<%d>" % BAD, b"junk"))
    files = jd.files([f"{n}.txt" for n in IDS], root=path, on_error="substitute")
    ids = files.map(lambda content: {"id": int(content[1:-1])})
    return ids, [(f"{path}/{n}.txt", 0) for n in IDS]


def hdf5(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("id", data=np.array(IDS), chunks=(5,))
    with h5py.File(folder / "x.h5") as file:
        return in_memory(jd.from_arrays(file))


def hugging_face(folder):
    datasets = pytest.importorskip("datasets")
    return in_memory(jd.from_source(datasets.Dataset.from_dict({"id": IDS})))


def in_memory(dataset):
    return dataset, [(None, n) for n in IDS]


def loaded_cache(folder):
    jd.from_arrays({"id": np.array(IDS)}).cache(folder)
    paths = [str(folder / jd.load(folder).locate(n).file) for n in (0, 12)]
    return jd.load(folder), [(path, n) for path in paths for n in range(12)]


class Counting(jd.Source):
    size = len(IDS)

    def key(self):
        return ("counting-1",)

    def read(self, request):
        return {"id": request.indices}


WITH_A_BAD_RECORD = {
    "tfrecord": tfrecord,
    "gzip": lambda folder: tfrecord(folder, gzip.compress),
    "array_record": array_record,
    "webdataset": webdataset,
    "parquet": parquet,
    "jsonl": jsonl,
    "images": images,
    "zip archive": zip_archive,
}
FORMATS = WITH_A_BAD_RECORD | {
    "tokens": tokens,
    "hdf5": hdf5,
    "loaded cache": loaded_cache,
    "hugging_face": hugging_face,
    "arrays": lambda folder: in_memory(jd.from_arrays({"id": np.array(IDS)})),
    "list": lambda folder: in_memory(jd.from_source([{"id": n} for n in IDS])),
    "user's source": lambda folder: in_memory(jd.from_source(Counting())),
}


class Backwards(jd.View):
    def key(self):
        return ("backwards-1",)

    def route(self, indices):
        return [jd.Route(self.size - 1 - indices)]


class WithNext(jd.View):
    def key(self):
        return ("with_next-1",)

    def route(self, indices):
        return [jd.Route(indices), jd.Route((indices + 1) % self.size)]

    def combine(self, batches, request):
        return batches[0]


class Wrapped(jd.Dataset):
    def __init__(self, inner, copies=1):
        self.inner, self.copies = inner, copies

    def __len__(self):
        return len(self.inner) * self.copies

    def get_batch(self, indices):
        return self.inner.get_batch(np.asarray(indices) // self.copies)


class ByExample:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def stack(examples):
    return {name: np.array([example[name] for example in examples]) for name in examples[0]}


def encoded(case):
    dtype, labels = case.dataset.spec["id"].dtype, case.dataset.encode("id", IDS)
    return case.viewed(labels.map_batch(lambda rows: rows | {"id": rows["id"].astype(dtype)}))


def picked(case, indices):
    return case.viewed(case.dataset.subset(indices), indices)


def concat(*cases):
    rows = [row for case in cases for row in case.rows]
    return Case(jd.concat([case.dataset for case in cases]), rows)


def mix(*cases):
    mixed = jd.mix([case.dataset for case in cases], range(1, len(cases) + 1), length=30)
    streams = [itertools.cycle(case.rows) for case in cases]
    rows = [next(streams[number]) for number in mixed.sources_at(range(30))]
    return Case(mixed, rows)


def with_next(case):
    pairs = zip(case.rows, case.rows[1:] + case.rows[:1], strict=True)
    rows = [(id, records + more) for (id, records), (_, more) in pairs]
    return replace(case, dataset=jd.from_source(WithNext([case.dataset])), rows=rows)


def pack(case):
    """Two examples fill a row, and they are taken in turn."""
    even = len(case.rows) // 2 * 2
    packed = jd.pack(case.dataset[:even].map(lambda example: np.full(2, example["id"])), 4)
    pairs = zip(case.rows[:even:2], case.rows[1::2], strict=True)
    rows = [(id, records + more) for (id, records), (_, more) in pairs]
    ids = packed.map_batch(lambda batch: {"id": batch["tokens"][:, 0]})
    return replace(case, dataset=ids, rows=rows)


def token_windows(case):
    """Each row has one example's two tokens, and the first of the next."""
    windows = jd.tokens(case.dataset.map(lambda example: np.full(2, example["id"])), 2)
    pairs = itertools.pairwise(case.rows)
    rows = [(id, records + more) for (id, records), (_, more) in pairs]
    dtype = case.dataset.spec["id"].dtype
    return Case(windows.map_batch(lambda rows: {"id": rows["inputs"][:, 0].astype(dtype)}), rows)


def windows(case):
    pairs = itertools.pairwise(case.rows)
    rows = [(id, records + more) for (id, records), (_, more) in pairs]
    frames = jd.windows(case.dataset, {"id": [0, 1]})
    return Case(frames.map_batch(lambda rows: rows | {"id": rows["id"][:, 0]}), rows)


def with_steps(case):
    """Each example gets a ragged column, of one or two values."""
    return case.dataset.map(lambda example: example | {"steps": np.ones(1 + example["id"] % 2)})


def pad(case):
    return case.viewed(jd.pad(with_steps(case), {"steps": 2}).select(*case.dataset.spec))


def unnest(case):
    """Its first step stands in for a bad one, so that must have the id 0."""
    if case.rows[0][0]:
        case = picked(case, np.argsort([id for id, _ in case.rows], kind="stable"))
    indices = [n for n, (id, _) in enumerate(case.rows) for _ in range(1 + id % 2)]
    return case.viewed(with_steps(case).unnest("steps").select(*case.dataset.spec), indices)


def size(case):
    return len(case.rows)


def everywhere(case):
    return np.random.default_rng(0).permutation(size(case) + 5) % size(case)


VIEWS = {
    "slice": lambda c: c.viewed(c.dataset[::-1], range(size(c))[::-1]),
    "sorted subset": lambda c: picked(c, np.flatnonzero(np.arange(size(c)) % 5 != 4)),
    "subset with repeats": lambda c: picked(c, everywhere(c)),
    "select": lambda c: c.viewed(c.dataset.select(*c.dataset.spec)),
    "with_classes": lambda c: c.viewed(c.dataset.with_classes(None)),
    "zip": lambda c: c.viewed(jd.zip({"row": c.dataset}).map_batch(lambda rows: rows["row"])),
    "encode": encoded,
    "map": lambda c: c.viewed(c.dataset.map(dict)),
    "map_batch": lambda c: c.viewed(c.dataset.map_batch(dict)),
    "random_map": lambda c: c.viewed(c.dataset.random_map(lambda example, rng: example)),
    "windows": windows,
    "pad": pad,
    "concat": lambda c: concat(c, c),
    "long concat": lambda c: concat(*[picked(c, range(min(size(c), 3)))] * 8, c),
    "mix": lambda c: mix(c, picked(c, range(0, size(c), 2))),
    "mix of mixes": lambda c: mix(mix(c, c), c),
    "user's view": lambda c: c.viewed(jd.from_source(Backwards([c.dataset])), range(size(c))[::-1]),
    "user's combining view": with_next,
    "collate": lambda c: c.viewed(jd.from_source(c.dataset, stack)),
    "subclass": lambda c: c.viewed(Wrapped(c.dataset)),
    "subclass with repeats": lambda c: c.viewed(Wrapped(c.dataset, 2), np.arange(2 * size(c)) // 2),
    "from_source": lambda c: c.viewed(jd.from_source(ByExample(c.dataset))),
}
KEEPING_VIEWS = {
    "filter": lambda c: c.viewed(
        c.dataset.filter(lambda example: example["id"] != 4),
        [n for n, (id, _) in enumerate(c.rows) if id != 4],
    ),
    "cache": lambda c: c.viewed(c.dataset.cache()),
    "pack": pack,
    "tokens": token_windows,
    "unnest": unnest,
}
EVERY_VIEW = VIEWS | KEEPING_VIEWS
# A cache has its rows, and what the others will read is hidden in their code.
WITHOUT_LOOKAHEAD = ["cache", "collate", "subclass", "subclass with repeats", "from_source"]
WRAPPERS = ["user's view", "subclass", "from_source"]


class Data:
    """A format's dataset, made to want look-ahead and to note what it hears of."""

    def __init__(self, name, folder):
        dataset, self.places = FORMATS[name](folder)
        self.bad = BAD if name in WITH_A_BAD_RECORD else None
        self.case = Case(dataset, [(0 if n == self.bad else n, [n]) for n in IDS])
        [self.format] = [node for node in tree_of(source_of(dataset)) if not node.children]

    def listening(self, monkeypatch):
        heard = set()
        for node in tree_of(source_of(self.case.dataset)):
            vars(node).pop("lookahead", None)

        def prefetch(source, request):
            heard.update(request.indices.tolist())

        # On the class, since select makes another instance.
        kind, wanted = type(self.format), property(lambda _: 8, lambda *_: None)
        monkeypatch.setattr(kind, "lookahead", wanted, raising=False)
        monkeypatch.setattr(kind, "prefetch", prefetch)
        return heard


@pytest.fixture(scope="module", params=[*FORMATS, *WRAPPERS])
def data(request, tmp_path_factory):
    is_wrapper = request.param in WRAPPERS
    data = Data("tfrecord" if is_wrapper else request.param, tmp_path_factory.mktemp("data"))
    data.wrap = VIEWS[request.param] if is_wrapper else lambda case: case
    return data


def load(dataset, batch_size=7, **settings):
    return jd.Loader(dataset, batch_size, sharding="host", **settings)


def check_rows_marks_and_locations(case, data):
    assert case.dataset.to_numpy()["id"].tolist() == [id for id, _ in case.rows]
    numbers = {place: number for number, place in enumerate(data.places)}
    for shuffle in (False, True):
        loader = load(case.dataset, remainder="pad", shuffle=shuffle, threads=2)
        seen = []
        for step, batch in enumerate(loader):
            real = slice(size(case) - 7 * step)
            behind = [[numbers[place] for place in row] for row in loader.locate(step)[real]]
            assert batch["row_mask"][real].tolist() == [data.bad not in row for row in behind]
            assert [0 if row[0] == data.bad else row[0] for row in behind] == [*batch["id"][real]]
            seen += behind
        expected = [records for _, records in case.rows]
        if not shuffle and not source_of(case.dataset).mixture:
            assert seen == expected
        elif not source_of(case.dataset).mixture:
            assert sorted(seen) == sorted(expected)


def check_resume(case):
    for shuffle in (True, jd.ShardShuffle(8, 2)):
        first, second = (
            load(case.dataset, shuffle=shuffle, epochs=None, threads=n) for n in (2, 0)
        )
        batches = iter(first)
        list(itertools.islice(batches, 3))
        second.set_state(first.get_state())
        assert_same(*(list(itertools.islice(each, 4)) for each in (second, batches)))


def check_draws(case):
    """All differ, among rows, epochs and seeds, and none follows what else is read with it."""

    def draws(batch_size, seed):
        loader = load(case.dataset, batch_size, seed=seed, epochs=2, remainder="short")
        return np.concatenate([batch["draw"] for batch in loader]).tolist()

    found = draws(7, 0) + draws(7, 1)
    assert len(set(found)) == len(found) == 4 * size(case)
    assert draws(size(case), 0) == found[: 2 * size(case)]
    one_row = load(case.dataset, 1, epochs=2, remainder="short").batch_at(size(case) + 1)
    assert one_row["draw"].tolist() == [found[size(case) + 1]]


def drawing(case):
    noisy = case.dataset.random_map(lambda example, rng: example | {"draw": rng.random()})
    return case.viewed(noisy)


@pytest.mark.parametrize("view", EVERY_VIEW.values(), ids=EVERY_VIEW)
def test_rows_marks_locations_and_resume(data, view):
    case = view(data.wrap(data.case))
    check_rows_marks_and_locations(case, data)
    check_resume(case)


@pytest.mark.parametrize("view", EVERY_VIEW.values(), ids=EVERY_VIEW)
def test_the_dataset_contract(view, tmp_path):
    check_dataset(view(Data("parquet", tmp_path).case).dataset)


@pytest.mark.parametrize("data", ["tfrecord", "jsonl", "images"], indirect=True)
@pytest.mark.parametrize("view", EVERY_VIEW.values(), ids=EVERY_VIEW)
def test_workers_and_a_cache_on_disk_change_no_batch(data, view, tmp_path):
    dataset = view(data.case).dataset
    for shuffle in (False, jd.ShardShuffle(8, 2)):
        settings = {"shuffle": shuffle, "remainder": "pad"}
        expected = list(load(dataset, **settings))
        assert_same(list(load(dataset, workers=InProcess(2), **settings)), expected)
    if not (source_of(dataset).random_steps or source_of(dataset).mixture):
        cached = dataset.cache(tmp_path, key="v1", workers=InProcess(2))
        assert_same(list(load(cached, **settings)), expected)


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_draws_are_fresh_or_the_view_refuses(data, name):
    noisy = data.wrap(drawing(data.case))
    if name in VIEWS:
        check_draws(VIEWS[name](noisy))
    else:
        with pytest.raises(ValueError, match=f"{name} would freeze the random step"):
            KEEPING_VIEWS[name](noisy)


@pytest.mark.parametrize("data", [*FORMATS, "user's view"], indirect=True)
@pytest.mark.parametrize("name", [name for name in EVERY_VIEW if name not in WITHOUT_LOOKAHEAD])
def test_the_format_hears_of_rows_before_their_step(data, name, monkeypatch):
    heard = data.listening(monkeypatch)
    case = EVERY_VIEW[name](data.wrap(data.case))
    heard.clear()
    loader = load(case.dataset, 2, shuffle=True, epochs=None, threads=0)
    next(iter(loader))
    coming = {data.places.index(place) for row in loader.locate(1) for place in row}
    assert coming <= heard


@pytest.mark.parametrize("view", EVERY_VIEW.values(), ids=EVERY_VIEW)
def test_an_error_names_the_true_record(data, view):
    def fussy(example):
        if example["id"] == 16:
            raise KeyError("fussy")
        return example

    with pytest.raises(KeyError, match="fussy") as caught:
        case = view(data.wrap(data.case.viewed(data.case.dataset.map(fussy))))
        list(load(case.dataset, shuffle=True, epochs=4))
    file, record = data.places[16]
    [note] = caught.value.__notes__
    assert f"({file or 'in memory'}, record {record})" in note or (
        not file and "example 16" in note
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_compositions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    data = Data(rng.choice(["tfrecord", "parquet", "webdataset", "tokens", "arrays"]), tmp_path)

    def grown(case, views, depth):
        for _ in range(depth):
            if size(case) > 60:
                case = picked(case, np.sort(rng.choice(size(case), 30, replace=False)))
            if rng.random() < 0.2:
                case = rng.choice([concat, mix])(case, grown(case, views, 1))
            name = rng.choice(list(views))
            source = source_of(case.dataset)
            freezes = name in KEEPING_VIEWS and source.random_steps
            is_refused = freezes or (name == "windows" and has_unrelated_neighbours(source))
            if size(case) > 4 and not is_refused:
                case = views[name](case)
        return case

    fixed = {name: view for name, view in EVERY_VIEW.items() if name != "random_map"}
    case = grown(drawing(grown(data.case, fixed, 2)), VIEWS, 3)
    check_rows_marks_and_locations(case, data)
    check_resume(case)
    check_draws(case)
