import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same, check_dataset

import jaxdata as jd
from jaxdata import features as F

N = np.arange(6)
TREE = {"id": N, "steps": {"action": 2 * N, "seen": {"a": 3 * N, "b/c": 4 * N}}}


def arrays(_):
    return jd.from_arrays(TREE)


def parquet(folder):
    pq.write_table(pa.Table.from_pylist(list(arrays(folder))), folder / "steps.parquet")
    return jd.parquet(folder / "steps.parquet")


def tfrecord(folder):
    files = jd.write_tfrecord(arrays(folder), folder / "steps.tfrecord")
    number = F.Fixed((), "int64")
    features = {"id": number, "steps": {"action": number, "seen": {"a": number, "b/c": number}}}
    return jd.tfrecord(files, features=features)


def parts_that_prune_unequally(folder):
    return jd.concat([parquet(folder)[:2], arrays(folder).map(dict)[2:4], tfrecord(folder)[4:]])


@pytest.mark.parametrize("make", [arrays, parquet, tfrecord, parts_that_prune_unequally])
def test_nested_names(make, tmp_path):
    dataset = make(tmp_path)
    chosen = dataset.select("steps/seen/b/c", "id", "steps/action")
    steps = {"action": 2 * N, "seen": {"b/c": 4 * N}}
    assert_same(check_dataset(chosen), {"id": N, "steps": steps})
    assert_same(chosen.select("steps").to_numpy(), {"steps": steps})
    assert_same(dataset.select("steps/action", "steps").to_numpy(), {"steps": TREE["steps"]})
    with pytest.raises(KeyError, match=r"no column 'steps/seen/a'.*'steps/action'"):
        chosen.select("steps/seen/a")


def test_a_nested_column_that_is_left_out_makes_no_row_bad(tmp_path):
    steps = [{"action": 1, "reward": None}, {"action": 2, "reward": 3}]
    pq.write_table(pa.table({"steps": steps}), tmp_path / "a.parquet")
    table = jd.parquet(tmp_path / "a.parquet")
    for dataset in (table, jd.mix([table, table[:1]], [1, 1])):
        assert dataset.select("steps/action")[0] == {"steps": {"action": 1}}


def test_a_view_of_the_users_gets_whole_columns(tmp_path):
    class Sums(jd.View):
        def key(self):
            return ("sums-1",)

        def needed_columns(self, columns):
            return columns

        def combine(self, batches, request):
            steps = batches[0]["steps"]
            return {"steps": {"action": steps["action"] + steps["seen"]["a"]}}

    summed = jd.from_source(Sums([parquet(tmp_path)])).select("steps/action")
    assert_same(summed.to_numpy(), {"steps": {"action": 5 * N}})
