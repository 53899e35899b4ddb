import collections
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import assert_same
from jax import NamedSharding, P

import jaxdata as jd

DATA = {
    "x": np.arange(84, dtype=np.float32).reshape(21, 4).astype(jnp.bfloat16),
    "more": {
        "id": np.array([f"é{i}" for i in range(21)], object),
        "raw": np.array([b"\0" * i for i in range(21)], object),
        "ragged": np.array([np.arange(i) for i in range(21)], object),
    },
}


def write_all(writer, stop=None):
    mesh = jax.make_mesh((2, 2, 2), ("data", "model", "copy"))
    loader = jd.Loader(DATA, 8, remainder="pad", sharding=NamedSharding(mesh, P("data", "model")))
    loader.seek(writer.next_step)
    for batch in loader:
        mask = batch.pop("row_mask")
        writer.write(batch, mask)
        if loader.step == stop:
            break
    return writer


def test_rows_come_back_once_and_in_order(tmp_path):
    assert_same(write_all(jd.ArrayWriter()).result(), DATA)
    on_disk = write_all(jd.ArrayWriter(tmp_path)).result()
    assert_same(on_disk, DATA)
    assert isinstance(on_disk["x"], np.memmap)


def test_a_restarted_job_goes_on_and_a_finished_one_adds_nothing(tmp_path):
    write_all(jd.ArrayWriter(tmp_path), stop=2)
    with pytest.raises(ValueError, match="already holds 2 steps"):
        jd.ArrayWriter(tmp_path).write(np.ones(8))
    for _ in range(2):
        assert_same(write_all(jd.ArrayWriter(tmp_path)).result(), DATA)


def test_format_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "writer-format-1", tmp_path / "out")
    assert_same(jd.ArrayWriter(tmp_path / "out").result(), DATA)


@pytest.mark.parametrize("on_disk", [False, True])
def test_steps_may_come_twice_and_out_of_order(tmp_path, on_disk):
    Pair = collections.namedtuple("Pair", ["n", "names"])
    writer = jd.ArrayWriter(tmp_path if on_disk else None)
    for step in (2, 0, 0):
        writer.write(Pair(jnp.full(2, step), ["a", "b"]), step=step)
    assert writer.next_step == 1
    with pytest.raises(ValueError, match="Step 1 was never written"):
        writer.result()
    writer.write(Pair(jnp.full(2, 1), ["c", "d"]), np.array([False, True]))
    result = writer.result()
    assert (result.n.tolist(), "".join(result.names)) == ([0, 0, 1, 2, 2], "abdab")


def test_bad_input(tmp_path):
    writer = jd.ArrayWriter(tmp_path)
    with pytest.raises(ValueError, match="Nothing has been written"):
        writer.result()
    with pytest.raises(ValueError, match="'loss' is a scalar"):
        writer.write({"loss": jnp.zeros(())})
    with pytest.raises(ValueError, match="'b' has 3 rows"):
        writer.write({"a": jnp.ones(2), "b": jnp.ones(3)})
    writer.write(np.ones((2, 2)))
    with pytest.raises(ValueError, match="Step 1 has the columns"):
        writer.write(np.ones((2, 3)))
    jd.ArrayWriter(tmp_path).write(np.ones((2, 3)), step=1)
    with pytest.raises(ValueError, match="Step 1 has the columns"):
        writer.result()
    [*_, last] = sorted(tmp_path.glob("step-*"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(jd.DataError, match="step 1 cannot be read"):
        writer.result()


@pytest.mark.parametrize("batch_size", [8, 32])
def test_a_restart_with_another_batch_size_is_refused(tmp_path, batch_size):
    jd.ArrayWriter(tmp_path).write(np.ones(16))
    writer = jd.ArrayWriter(tmp_path)
    with pytest.raises(ValueError, match="same batch size"):
        for step in (1, 2):
            writer.write(np.ones(batch_size), step=step)
    assert jd.ArrayWriter(tmp_path).next_step == 1


def test_a_list_of_uneven_rows_is_a_ragged_column():
    writer = jd.ArrayWriter()
    writer.write({"tokens": [[1], [2, 3]]})
    assert [row.tolist() for row in writer.result()["tokens"]] == [[1], [2, 3]]


def test_a_mask_of_groups_keeps_a_row_for_each_true_flag(tmp_path):
    def write(batch_size):
        writer = jd.ArrayWriter(tmp_path)
        loader = jd.Loader(DATA, batch_size, remainder="pad", groups=8, collate=stacked)
        for step, batch in enumerate(loader):
            mask = batch.pop("row_mask")
            writer.write(batch, mask, step)
        return writer

    def stacked(rows):
        return {"x": np.stack([row["x"] for row in rows]), "id": [r["more"]["id"] for r in rows]}

    assert_same(write(16).result(), {"x": DATA["x"], "id": DATA["more"]["id"]})
    with pytest.raises(ValueError, match="have 16 rows, and this one has 24"):
        write(24)


def test_a_mask_of_tokens_joins_steps_of_any_length():
    writer = jd.ArrayWriter()
    for tokens in (np.array([[1, 2], [3, 0]]), jnp.array([[4, 0, 0], [5, 6, 7]])):
        writer.write(tokens.astype(np.int32), tokens > 0)
    assert writer.result().tolist() == [1, 2, 3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match=r"'loss' has the shape \(2,\), and the mask \(2, 3\)"):
        writer.write({"loss": np.ones(2)}, tokens > 0)
