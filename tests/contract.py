"""The one check that every dataset must pass."""

import cloudpickle
import jax
import numpy as np
import pytest

import jaxdata as jd


def assert_same(actual, expected):
    """Asserts that two pytrees hold the same values, with the same dtypes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if isinstance(ours, str | bytes):
            assert ours == theirs
            continue
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype == object:
            for row, other in zip(ours.flat, theirs.flat, strict=True):
                (assert_same if isinstance(row, np.ndarray) else np.testing.assert_equal)(
                    row, other
                )
        else:
            assert ours.tobytes() == theirs.tobytes()


def take(batch, rows):
    return jax.tree.map(lambda column: column[rows], batch)


def _check_example(example, row):
    """An example holds a row's values, though it may have lists where a batch has columns."""
    if isinstance(row, dict) and isinstance(example, list):
        assert {len(column) for column in jax.tree.leaves(row)} == {len(example)}
        for number, item in enumerate(example):
            _check_example(item, take(row, number))
    elif isinstance(row, dict):
        assert example.keys() == row.keys()
        for name in row:
            _check_example(example[name], row[name])
    elif isinstance(example, list | tuple):
        assert isinstance(example, list) or type(example) is type(row)
        for item, value in zip(example, row, strict=True):
            _check_example(item, value)
    elif type(example) in (int, float) and isinstance(row, np.number):  # in a list of dicts
        assert isinstance(row.item(), type(example))
        assert_same(np.array(example, row.dtype), row)
    else:
        assert_same(example, row)


def check_dataset(dataset):
    """Checks a small, non-empty dataset against the protocol, and returns all its rows."""
    size = len(dataset)
    everything = dataset.to_numpy()
    rows = np.random.default_rng(0).integers(size, size=11)

    assert_same(dataset.get_batch(rows), take(everything, rows))
    assert_same(dataset.get_batch([]), take(everything, slice(0)))
    _check_example(dataset[-1], take(everything, size - 1))
    _check_example(next(iter(dataset)), take(everything, 0))
    assert_same(dataset[size // 2 :].to_numpy(), take(everything, slice(size // 2, None)))
    assert_same(cloudpickle.loads(cloudpickle.dumps(dataset)).to_numpy(), everything)
    for outside in (size, -size - 1):
        with pytest.raises(IndexError):
            dataset[outside]
        with pytest.raises(IndexError):
            dataset.get_batch([0, outside])

    described = jax.tree.map(lambda leaf: f"{leaf.dtype}{(size, *leaf.shape)}", dataset.spec)
    assert described == jax.tree.map(lambda column: f"{column.dtype}{column.shape}", everything)
    assert dataset.locate(size - 1).record >= 0
    blocks = dataset.blocks
    assert (blocks.starts[0], blocks.starts[-1]) == (0, size)
    assert np.all(np.diff(blocks.starts) > 0)
    assert np.isin(blocks.file_starts, blocks.starts).all()

    if isinstance(everything, dict):
        name = next(iter(everything))
        assert_same(dataset.select(name).to_numpy(), {name: everything[name]})

    before = take(everything, rows)
    for column in jax.tree.leaves(dataset.get_batch(rows)):
        column[...] = 0
    assert_same(dataset.get_batch(rows), before)

    _check_loaders(dataset, everything)
    return everything


def _check_loaders(dataset, everything):
    source = jd.core.source.source_of(dataset)
    is_random = source.random_steps or (source.mixture and source.may_draw)
    batch_size = min(len(dataset), max(4, len(dataset) // 5))
    for shuffle in (False, jd.GlobalShuffle(), jd.ShardShuffle(64, 2)):
        settings = {"shuffle": shuffle, "remainder": "short", "sharding": "host"}
        loader = jd.Loader(dataset, batch_size, threads=3, **settings)
        seen = []
        for step, batch in enumerate(loader):
            assert_same(batch, loader.batch_at(step))
            try:
                seen.append(loader.indices_at(step))
            except ValueError:
                assert shuffle and source.mixture
                continue
            if not (shuffle and is_random):
                assert_same(batch, take(everything, seen[-1]))
            assert [row[0] for row in loader.locate(step)] == list(map(dataset.locate, seen[-1]))
        if not (shuffle and source.mixture):
            assert sorted(np.concatenate(seen)) == list(range(len(dataset)))
