"""Users' sources, views and functions, where they meet threads, forks and one another."""

import functools
import itertools
import multiprocessing
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from contract import assert_same, check_dataset
from token_files import numbered_documents, write_megatron

import jaxdata as jd


def numbers(size=64, **options):
    return jd.from_arrays({"x": np.arange(size)}, **options)


def load(dataset, batch_size=8, **settings):
    return jd.Loader(dataset, batch_size, sharding="host", **settings)


def draw(example, rng):
    return {"x": rng.random()}


def custom_view(route=None, size=None, dataset=None, **members):
    members |= {"key": lambda self: ("custom-1",)} | ({"route": route} if route else {})
    children = dataset if isinstance(dataset, list) else [dataset or numbers()]
    return jd.from_source(type("Custom", (jd.View,), members)(children, size))


class Files(jd.Dataset):
    blocks = jd.Blocks.of_files([1000] * 4, [1 << 30] * 4)

    def __len__(self):
        return 4000

    def get_batch(self, indices):
        return {"x": np.asarray(indices)}


def test_a_view_that_keeps_the_order_keeps_the_blocks():
    every_other = custom_view(lambda self, indices: [jd.Route(2 * indices)], 2000, Files())
    assert_same(vars(every_other.blocks), vars(Files()[::2].blocks))
    scattered = custom_view(lambda self, indices: [jd.Route(indices * 977 % 4000)], 4000, Files())
    assert scattered.blocks.nbytes == 0


def test_datasets_side_by_side_have_the_blocks_of_the_largest():
    def route(self, indices):
        return [jd.Route(indices + 1, child=0), jd.Route(indices + 1, child=1)]

    members = {"dataset": [numbers(4000), Files()], "combine": lambda self, both, _: tuple(both)}
    assert_same(vars(custom_view(**members).blocks), vars(Files.blocks))
    shifted = custom_view(route, 3999, **members)
    assert_same(vars(shifted.blocks), vars(Files()[1:].blocks))
    check_dataset(shifted[:50])


def test_two_uses_of_a_row_and_two_random_views_draw_apart():
    def combine(self, batches, request):
        return [*batches, np.array([rng.random() for rng in self.generators(request)])]

    twice = functools.partial(
        custom_view, lambda self, rows: [jd.Route(rows)] * 2, combine=combine, random=True
    )
    rows = check_dataset(twice(dataset=twice(dataset=numbers().random_map(draw))))
    values = np.concatenate(jax.tree.leaves(rows))
    assert len(set(values)) == len(values) == 7 * 64
    with pytest.raises(TypeError, match="random = True"):
        custom_view(combine=combine)[0]


def test_a_map_that_reads_a_random_dataset_gets_fresh_draws():
    noisy = numbers().random_map(draw)
    looked_up = numbers().map(lambda example: noisy[example["x"] // 2])
    values = [batch["x"] for seed in (0, 1) for batch in load(looked_up, seed=seed, epochs=2)]
    assert len(set(np.concatenate(values))) == 4 * 64


def test_a_wrapper_that_fills_a_table_once_draws_alike_in_any_order():
    class Lazy(jd.Dataset):
        noisy = numbers().random_map(draw)
        table = functools.cached_property(lambda self: numbers().to_numpy())

        def __len__(self):
            return 64

        def get_batch(self, indices):
            return self.table["x"][indices] + self.noisy.get_batch(indices)["x"]

    assert_same(load(Lazy()).batch_at(3), list(load(Lazy()))[3])


@pytest.mark.parametrize(
    ("route", "error", "message"),
    [
        (lambda rows: [jd.Route(rows + 60)], IndexError, "index 64 of 64"),
        (lambda rows: [jd.Route(rows - 1)], IndexError, "index -1 of 64"),
        (lambda rows: [jd.Route(rows / 2)], TypeError, "one integer for each"),
        (lambda rows: [jd.Route(rows[1:])], TypeError, "one integer for each"),
        (lambda rows: [jd.Route(rows[1:], np.arange(1, 8))], ValueError, "serve every row"),
        (lambda rows: [jd.Route(rows)] * 2, ValueError, "needs a combine"),
    ],
)
def test_a_bad_route_is_refused(route, error, message):
    with pytest.raises(error, match=message):
        custom_view(lambda self, rows: route(rows)).get_batch(range(8))


def test_a_bad_row_of_a_users_view_names_its_record():
    def combine(self, batches, request):
        for row in np.flatnonzero(batches[0]["x"] == 41):
            raise jd.BadRow(row, "It is odd.", "x")
        return batches[0]

    with pytest.raises(jd.DataError, match="record 41, column 'x': It is odd") as caught:
        list(load(custom_view(dataset=numbers()[10:], combine=combine)))
    assert "example 31 for step 3" in caught.value.__notes__[0]


def test_pack_reads_values_end_to_end_through_any_view_that_passes_rows(tmp_path, monkeypatch):
    path = write_megatron(tmp_path / "x", numbered_documents([3, 1, 4, 1, 5, 2, 6]))
    documents = jd.tokens(path)
    cached = documents.map(lambda example: example | {"more": example["tokens"]}).cache()
    views = [
        cached.select("tokens"),
        jd.concat([cached.select("tokens")[::-1], documents]),
        jd.mix([documents, cached.select("tokens")], [1, 2], length=9),
        custom_view(lambda self, rows: [jd.Route(6 - rows)], dataset=documents),
    ]
    expected = [jd.pack(view.map(dict), 8).to_numpy() for view in views]
    packed = [jd.pack(view, 8) for view in views]
    monkeypatch.delattr(jd.views.pack.joining, "flatten")
    assert_same([each.to_numpy() for each in packed], expected)


def test_a_failing_predicate_names_its_record():
    with pytest.raises(ZeroDivisionError) as caught:
        numbers()[10:].filter(lambda example: 1 / (int(example["x"]) - 41))
    assert caught.value.__notes__ == ["jaxdata was reading example 31 (in memory, record 41)."]


def test_indices_of_a_shuffled_mix_name_its_very_rows():
    small = jd.mix([numbers(7), numbers(500)[100:]], {0: [0, 1], 50: [2, 5], 90: [1, 1]})
    mixed = jd.mix([small, numbers(2000)[1000:]], [0.7, 0.3])
    loader = load(mixed, 16, shuffle=True)
    for step in (0, 5, 1000):
        assert_same(mixed.get_batch(loader.indices_at(step)), loader.batch_at(step))
    with pytest.raises(ValueError, match=r"loader\.locate"):
        load(jd.mix([numbers(1000)], [1], length=10), shuffle=True).indices_at(0)


class Seeking:
    """Keeps its place outside itself, as with a cached open file."""

    place = 0

    def __len__(self):
        return 600

    def __getitem__(self, index):
        Seeking.place = index
        time.sleep(0)
        return {"index": index, "found": Seeking.place}


def test_a_source_with_state_gives_right_rows_everywhere():
    first, second = (jd.from_source(Seeking()) for _ in range(2))
    assert len(first.filter(lambda example: example["index"] == example["found"])) == 600
    loaders = [load(each, threads=4, shuffle=True) for each in (first, second, first.cache())]
    for batch in itertools.chain.from_iterable(zip(*loaders, strict=True)):
        assert_same(batch["found"], batch["index"])


def test_a_thread_safe_source_is_called_by_several_threads():
    meeting = threading.Barrier(2)

    class Meeting(Seeking):
        def __getitem__(self, index):
            return meeting.wait(30) * 0

    dataset = jd.from_source(Meeting(), thread_safe=True)
    (other := threading.Thread(target=dataset.get_batch, args=[[0]])).start()
    assert dataset.get_batch([1]).tolist() == [0]
    other.join()


@pytest.mark.parametrize("batched", [False, True])
def test_a_source_that_writes_each_example_over_the_last(batched):
    class Reusing(Seeking):
        buffer = np.zeros((256, 2), int)

        def __getitem__(self, index):
            self.buffer[0] = index
            return {"x": self.buffer[0]}

    def many(self, indices):
        self.buffer[: len(indices)] = np.array(indices)[:, None]
        return [{"x": row} for row in self.buffer[: len(indices)]]

    if batched:
        Reusing.__getitems__ = many
    assert jd.from_source(Reusing()).to_numpy()["x"][:, 0].tolist() == list(range(600))


class Box:
    def __init__(self):
        self.items = [1]


def test_code_that_works_in_place_never_changes_the_dataset():
    def examples():
        return [{"x": np.zeros(2), "words": ["a", "b"], "box": Box()} for _ in range(4)]

    def spoil(example):
        example["x"] += 1
        example["words"].append("c")
        example["box"].items.append(2)
        return len(example["words"]) + len(example["box"].items) + example["x"][0]

    columns = {name: np.empty(4, object) for name in ("x", "words", "box")}
    for name, column in columns.items():
        column[:] = np.fromiter((example[name] for example in examples()), object)
    listed = jd.from_source(examples())
    for dataset in (
        *(each.map(spoil) for each in (listed, listed.cache(), jd.from_arrays(columns))),
        jd.from_source(examples(), lambda rows: np.array(list(map(spoil, rows)))),
    ):
        assert [*dataset.get_batch([0, 0, 1]), dataset[0], dataset[0]] == [6] * 5


def pad_to_the_longest(rows):
    return np.ones((len(rows["x"]), rows["x"].max() + 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows["x"] - rows["x"].mean(),
        lambda rows: (rows["x"] / (rows["x"].max() + 1)).astype("f4"),
        lambda rows: np.roll(rows["x"], 1),
        lambda rows: {"text": [str(value) for value in np.cumsum(rows["x"])]},
        pad_to_the_longest,
    ],
)
def test_a_map_batch_whose_rows_depend_on_each_other_is_refused(function):
    dataset = numbers().map_batch(function)
    for attempt in (dataset.to_numpy, dataset.cache, lambda: list(load(dataset))):
        with pytest.raises(ValueError, match="from that row alone"):
            attempt()


def test_rounding_and_work_in_place_are_no_dependence():
    rng = np.random.default_rng(0)
    rows, matrix = rng.normal(size=(2, 300, 300)).astype("f4")

    def in_place(batch):
        batch += 1
        return {"product": batch @ matrix, "nan": batch * np.nan, "lists": batch.tolist()}

    assert len(list(load(jd.from_arrays(rows).map_batch(in_place), 50))) == 6


@pytest.mark.parametrize("join", [jd.concat, lambda both: jd.mix(both, [1, 1])])
def test_labels_whose_names_disagree_are_never_joined(join):
    def animals(*names):
        return jd.from_arrays({"image": np.zeros((2, 3, 3, 3)), "y": np.arange(2)}, classes=names)

    old, new = animals("cat", "dog"), animals("dog", "fox")
    for first in (old, old.map(dict)[:1], old.cache()):
        with pytest.raises(
            ValueError, match=r"Label 0 is 'cat' in dataset 0 and 'dog'.*with_classes"
        ):
            join([first, new])
    all_three = ("cat", "dog", "fox")
    renumbered = new.map(lambda example: example | {"y": example["y"] + 1}).with_classes(all_three)
    assert join([old, renumbered]).classes == all_three
    assert join([old, new.with_classes(None)]).classes is None
    assert join([old.select("image"), new.select("image")]).classes is None


def test_epochs_on_an_endless_mix_is_refused():
    mixed = jd.mix([numbers()], [1])
    for epochs in (1, 3):
        with pytest.raises(ValueError, match=f"epochs={epochs} cannot end.*length="):
            load(mixed.map(dict), epochs=epochs)
    assert_same(load(mixed).batch_at(99), load(mixed, epochs=None).batch_at(99))


def in_a_forked_child(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def report():
        try:
            results.put(work())
        except Exception as error:
            results.put(repr(error))

    with warnings.catch_warnings(action="ignore"):
        (child := context.Process(target=report)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    return results.get()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_started_loader_goes_on_in_a_forked_child_and_in_its_parent(processes):
    mixed = jd.mix([jd.from_source(Seeking()), jd.from_source(Seeking())], [1, 1], length=4000)
    loader = load(mixed, shuffle=jd.ShardShuffle(), processes=processes)
    next(batches := iter(loader))

    def rest():
        return [batch["found"].tolist() for batch in batches]

    assert in_a_forked_child(rest) == rest()


def test_devices_are_refused_in_a_forked_child():
    loader, batches = jd.Loader(numbers(), 8), jd.prefetch(itertools.repeat(np.zeros(8)))
    next(iter(loader))
    for work in (lambda: list(loader), lambda: loader.batch_at(0), lambda: list(batches)):
        assert "fork" in in_a_forked_child(work)


def test_one_route_may_reorder_its_rows():
    def route(self, indices):
        order = np.argsort(indices)
        return [jd.Route(indices[order], order)]

    assert custom_view(route).get_batch([7, 2, 5])["x"].tolist() == [7, 2, 5]


def test_a_view_of_another_size_keeps_within_its_rows():
    shorter = custom_view(size=1000, dataset=Files())
    assert sorted(np.concatenate([b["x"] for b in load(shorter, shuffle=True)])) == [*range(1000)]
    with pytest.raises(IndexError, match="index 64 of 64"):
        custom_view(size=70).to_numpy()


def test_a_route_may_be_inherited():
    class Backwards:
        def route(self, indices):
            return [jd.Route(63 - indices)]

    view = type("Custom", (Backwards, jd.View), {"key": lambda self: ("custom-1",)})
    assert jd.from_source(view([numbers()]))[0]["x"] == 63


def test_a_source_that_reads_blocks_into_one_buffer():
    class Buffered(Seeking):
        buffer = np.zeros((8, 1), int)

        def __getitem__(self, index):
            self.buffer[:, 0] = np.arange(8) + index // 8 * 8
            return self.buffer[index % 8]

    assert jd.from_source(Buffered()).cache().to_numpy()[:, 0].tolist() == list(range(600))


def test_a_refused_map_batch_stays_refused():
    rare = jd.from_arrays(np.where(np.arange(1000) % 10, 1e-4, 2e-4).astype("f4"))
    for function in (lambda rows: rows / rows.max(), lambda rows: rows - rows.mean()):
        loader = load(rare.map_batch(function), 64)
        for _ in range(6):
            with pytest.raises(ValueError, match="from that row alone"):
                loader.batch_at(0)


def test_a_source_may_filter_and_load_another_while_it_has_the_turn():
    class Lazy(Seeking):
        def __getitem__(self, index):
            odd = jd.from_source(Seeking()).filter(lambda example: example["index"] % 2)
            return next(iter(load(odd)))["index"][index]

    assert jd.from_source(Lazy())[3] == 7


def test_a_read_that_only_some_rows_need_changes_no_draw():
    first, second = (numbers().random_map(draw) for _ in range(2))

    class Sometimes(Files):
        blocks = jd.Blocks.even(4000)

        def get_batch(self, indices):
            if (indices == 3).any():
                first.get_batch(indices)
            return second.get_batch(indices)

    assert_same(load(Sometimes(), 8).batch_at(0)["x"][4:], load(Sometimes(), 4).batch_at(1)["x"])


def test_a_map_that_goes_row_by_row_leaves_padding_to_its_batch():
    def pad(rows):
        return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])

    noisy = numbers().random_map(draw)
    padded = jd.from_source([[1] * n for n in range(1, 17)], pad).map(lambda r: r * noisy[1]["x"])
    assert [batch.shape for batch in load(padded)] == [(8, 8), (8, 16)]


def test_a_slice_of_a_long_mix_is_packed_at_the_cost_of_the_slice(tmp_path):
    documents = jd.tokens(write_megatron(tmp_path / "x", numbered_documents([4] * 5)))
    assert len(jd.pack(jd.mix([documents] * 2, [1, 1], length=10**13)[:100], 16)) == 25


def test_class_names_are_compared_through_datasets_that_have_none():
    def masks(*names):
        return jd.from_arrays(np.zeros((2, 3, 3), np.int32), classes=names or None)

    with pytest.raises(ValueError, match="Label 0"):
        jd.concat([jd.concat([masks("cat", "dog"), masks()]), masks("dog", "cat")])


class Pooled(jd.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def get_batch(self, indices):
        with ThreadPoolExecutor(2) as pool:
            return {"x": np.array([row["x"] for row in pool.map(self.inner.__getitem__, indices)])}


def test_random_steps_are_not_read_on_a_thread_of_ones_own():
    assert load(Pooled(numbers())).batch_at(1)["x"].tolist() == list(range(8, 16))
    pooled = Pooled(numbers().random_map(draw))
    for call in (lambda: next(iter(load(pooled))), pooled.cache):
        with pytest.raises(ValueError, match=r"Pooled reads .* on a thread of its own"):
            call()


def test_another_thread_may_read_a_random_dataset_meanwhile():
    noisy, rows = numbers().random_map(draw), itertools.count()

    def while_another_reads(batch):
        (other := threading.Thread(target=noisy.__getitem__, args=[next(rows) % 64])).start()
        other.join()
        return batch

    expected = load(noisy, seed=1).batch_at(1)
    assert_same(load(noisy.map_batch(while_another_reads), seed=1).batch_at(1), expected)
