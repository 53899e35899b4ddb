import copy

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest
from contract import assert_same
from orbax.checkpoint import v1

import jaxdata as jd


def make(**settings):
    return jd.Loader({"x": np.arange(40)}, 8, **{"shuffle": True, "epochs": 2} | settings)


def refusal(folder, loader):
    """Some releases of Orbax raise an error of their own from ours."""
    with pytest.raises((KeyError, ValueError)) as caught:
        v1.load_checkpointables(folder, {"data": loader})
    return str(caught.value.__cause__ or caught.value)


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_iterator_gives_the_coming_loop(shuffle):
    loader, expected = make(shuffle=shuffle), list(make(shuffle=shuffle))
    dataset = jd.as_grain(loader)
    assert isinstance(dataset, grain.IterDataset)
    next(iter(loader))
    assert_same(
        list(zip(dataset, dataset, strict=True)), list(zip(expected, expected, strict=True))
    )
    assert_same(list(jd.as_grain(loader)), expected[1:])
    assert loader.step == 1


def test_a_state_from_the_start_of_a_later_loop_loses_none_of_it():
    list(loader := make())
    iterator = iter(jd.as_grain(loader))
    start, expected, end = iterator.get_state(), list(iterator), iterator.get_state()
    iterator.set_state(start)
    assert_same(list(iterator), expected)
    iterator.set_state(end)
    assert (len(expected), list(iterator)) == (10, [])


def test_a_copy_of_an_evaluation_starts_over_as_it_would():
    next(iter(loader := make(shuffle=False, epochs=1)))
    assert (copy.copy(loader).step, len(list(copy.copy(loader)))) == (0, 5)


def test_states_pass_through_grains_own_steps():
    dataset = jd.as_grain(make()).map(lambda batch: np.asarray(batch["x"]))
    dataset = grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2)
    expected, iterator = [np.asarray(batch["x"]) for batch in make()], iter(dataset)
    for step in range(len(expected) + 1):
        resumed = iter(dataset)
        resumed.set_state(iterator.get_state())
        assert_same(list(resumed), expected[step:])
        next(iterator, None)


def test_grains_handler_saves_and_restores_an_iterator(tmp_path):
    saved, restored = iter(jd.as_grain(make())), iter(jd.as_grain(make()))
    next(saved), next(saved), next(restored)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(2, args=grain.checkpoint.CheckpointSave(saved))
        manager.wait_until_finished()
        manager.restore(2, args=grain.checkpoint.CheckpointRestore(restored))
    assert_same(list(restored), list(make())[2:])


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: iter(jd.as_grain(loader))])
def test_orbax_stores_the_state_as_it_was_at_the_call(tmp_path, wrap):
    saved, restored = wrap(make()), wrap(make())
    next(loop := iter(saved))
    pending = v1.save_checkpointables_async(tmp_path / "1", {"data": saved})
    next(loop), next(iter(restored)), next(iter(restored))
    pending.result()
    v1.load_checkpointables(tmp_path / "1", {"data": restored})
    assert_same(list(restored), list(make())[1:])
    assert "seed 0" in refusal(tmp_path / "1", wrap(make(seed=1)))


def test_grains_own_position_is_refused(tmp_path):
    theirs = iter(grain.MapDataset.range(5).to_iter_dataset())
    v1.save_checkpointables(tmp_path / "1", {"data": theirs})
    assert "loader.seek" in refusal(tmp_path / "1", make())
    with pytest.raises(ValueError, match=r"loader\.seek"):
        iter(jd.as_grain(make())).set_state(theirs.get_state())


def test_a_closed_iterator_and_a_dataset_are_refused():
    next(iterator := iter(jd.as_grain(make())))
    iterator.close()
    with pytest.raises(ValueError, match="closed"):
        next(iterator)
    with pytest.raises(TypeError, match="takes a Loader"):
        jd.as_grain(jd.from_arrays(np.arange(3)))
