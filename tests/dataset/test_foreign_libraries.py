import pickle

import grain
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from contract import assert_same, check_dataset

import jaxdata as jd

X = np.arange(120, dtype=np.float32).reshape(40, 3)


class Batched:
    """A grain source that notes the size of each read."""

    def __init__(self):
        self.reads = []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self._getitems([index])[0]

    def _getitems(self, indices):
        self.reads.append(len(indices))
        return [{"x": X[index]} for index in indices]


def test_a_grain_pipeline_is_read_a_batch_at_a_time():
    source = Batched()
    pipeline = grain.MapDataset.source(source).shuffle(3).map(lambda row: row["x"] * 2)
    batch = jd.from_source(pipeline).to_numpy()
    assert source.reads == [40]
    assert_same(batch, np.stack(list(pipeline)))
    check_dataset(jd.from_source(pipeline))
    assert_same(jd.from_source(grain.sources.RangeDataSource(0, 6, 2)).to_numpy(), np.r_[0, 2, 4])


def test_grain_pipelines_without_a_true_length():
    numbers = grain.MapDataset.range(10)
    with pytest.raises(ValueError, match=r"Example 3 .* is None.*from_source\(...\).filter"):
        jd.from_source(numbers.filter(lambda n: n != 3)).to_numpy()
    with pytest.raises(ValueError, match="repeats for ever"):
        jd.from_source(numbers.repeat())
    with pytest.raises(TypeError, match=r"jd\.prefetch"):
        jd.from_source(numbers.to_iter_dataset())


def test_a_dataset_inside_grain():
    pipeline = grain.MapDataset.source(jd.from_arrays({"x": X})).shuffle(0).batch(8)
    rows = np.concatenate([batch["x"] for batch in pipeline.to_iter_dataset()])
    assert rows.tolist() != X.tolist() == sorted(rows.tolist())


def test_what_is_no_list_of_examples():
    with pytest.raises(TypeError, match=r"Pick one split.*from_arrays"):
        jd.from_source({"x": X})
    source = Batched()
    source._getitems = lambda indices: {"x": X[indices]}
    with pytest.raises(ValueError, match="gave 1 items for 40 indices"):
        jd.from_source(source).to_numpy()


def test_pytorch():
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(X, requires_grad=True), torch.arange(40)
    tensors = torch.utils.data.TensorDataset(x, y)
    assert_same(check_dataset(jd.from_source(tensors)), (X, np.arange(40)))
    part, _ = torch.utils.data.random_split(tensors, [30, 10])
    assert_same(check_dataset(jd.from_source(part)), (X[part.indices], np.array(part.indices)))
    assert_same(jd.from_arrays({"x": x.bfloat16()}).to_numpy(), {"x": X.astype(jnp.bfloat16)})
    assert_same(jd.from_source(x.T).to_numpy(), X.T.copy())

    class Doubled(torch.utils.data.TensorDataset):
        classes = ("a", "b")

        def __getitem__(self, index):
            return {"x": 2 * super().__getitem__(index)[0].detach(), "y": index}

    expected = {"x": 2 * X, "y": np.arange(40)}
    assert_same(jd.from_source(Doubled(x)).to_numpy(), expected)
    assert_same(jd.from_source(Doubled(x), torch.utils.data.default_collate).to_numpy(), expected)
    assert jd.from_source(Doubled(x)).classes == ("a", "b")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return pytest.importorskip("datasets")


@pytest.fixture
def table(datasets, tmp_path):
    (tmp_path / "picture").write_bytes(b"from a file")
    images = [{"bytes": b"png %d" % row, "path": None} for row in range(40)]
    images[7] = {"bytes": None, "path": str(tmp_path / "picture")}
    columns = {
        "x": (X.tolist(), datasets.List(datasets.Value("float32"))),
        "grid": (X.reshape(40, 3, 1), datasets.Array2D((3, 1), "float32")),
        "tokens": (
            [[row] * (row % 3) for row in range(40)],
            datasets.List(datasets.Value("int32")),
        ),
        "text": (list(map(str, range(40))), datasets.Value("string")),
        "label": ([0, 1] * 20, datasets.ClassLabel(names=["cat", "dog"])),
        "image": (images, datasets.Image()),
    }
    features = datasets.Features({name: feature for name, (_, feature) in columns.items()})
    whole = datasets.Dataset.from_dict(
        {name: rows for name, (rows, _) in columns.items()}, features
    )
    return datasets.concatenate_datasets([whole.select(range(15)), whole.select(range(15, 40))])


@pytest.mark.parametrize("fits", [True, False])
def test_hugging_face(table, monkeypatch, fits):
    if not fits:
        monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "0")
    dataset = jd.from_source(table)
    rows = check_dataset(dataset)
    assert dataset.classes == ("cat", "dog")
    assert_same([rows["x"], rows["grid"]], [X, X.reshape(40, 3, 1)])
    assert_same(rows["label"], np.array([0, 1] * 20, np.int32))
    assert [row.tolist() for row in rows["tokens"]] == list(table["tokens"])
    assert rows["image"][6:8].tolist() == [b"png 6", b"from a file"]

    part = table.train_test_split(0.3, seed=0)["train"].with_format("numpy", columns=["text"])
    assert check_dataset(jd.from_source(part))["text"].tolist() == list(part["text"])
    assert list(jd.from_source(part).spec) == ["text"]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_hugging_face_text_beyond_the_cache_is_read_in_place(datasets, monkeypatch, kind):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", "0")
    texts = ["x" * 70 * n + "é猫😀"[: n % 4] for n in range(20)]
    broken = pa.array([b"\xff" * 200], pa.binary()).view(pa.string()).cast(kind)
    chunks = [pa.array(["", *texts[:9]], kind)[1:], pa.array(texts[9:], kind), broken]
    table = pa.table(
        {"n": range(21), "text": pa.chunked_array(chunks), "gap": [None, "a"] * 10 + ["b"]}
    )
    dataset = jd.from_source(datasets.Dataset(table, fingerprint="a"))
    rows = pickle.loads(pickle.dumps(dataset)).subset(np.arange(20)[::-1]).to_numpy()
    assert {name: rows[name].tolist()[::-1] for name in rows} == table[:20].to_pydict()
    with pytest.raises(jd.DataError, match=r"record 20.*cannot be converted"):
        dataset[20]


def test_hugging_face_transforms_apply(table):
    doubled = table.select_columns("x").with_transform(lambda b: {"y": 2 * np.float32(b["x"])})
    assert_same(jd.from_source(doubled).to_numpy(), {"y": 2 * X})


def test_hugging_face_on_disk_and_as_parquet(datasets, table, tmp_path):
    large = datasets.Dataset.from_dict({"n": np.arange(50_000)})
    large.save_to_disk(tmp_path / "saved")
    dataset = jd.from_source(datasets.load_from_disk(tmp_path / "saved"))
    dataset.to_numpy()
    assert len(pickle.dumps(dataset)) < 10_000
    assert pickle.loads(pickle.dumps(dataset))[-1] == {"n": 49_999}

    embedded = table.select(range(8, 40))
    embedded.to_parquet(tmp_path / "table.parquet")
    assert_same(
        jd.parquet(tmp_path / "table.parquet").to_numpy(), jd.from_source(embedded).to_numpy()
    )


def test_hugging_face_bad_rows(datasets, table, tmp_path):
    dataset = jd.from_source(datasets.Dataset.from_dict({"n": [1, None, 3]}))
    assert dataset[2] == {"n": 3}
    with pytest.raises(jd.DataError, match=r"record 1, column 'n'.*own map or filter"):
        dataset[1]
    (tmp_path / "picture").unlink()
    with pytest.raises(jd.DataError, match="record 7, column 'image': Its file cannot be read"):
        jd.from_source(table).to_numpy()
    with pytest.raises(TypeError, match="Pick one split"):
        jd.from_source(table.train_test_split(0.5))


def test_a_hugging_face_transform_never_sees_which_rows_are_read_together(datasets):
    counting = datasets.Dataset.from_dict({"n": range(8)}).with_transform(
        lambda rows: {"together": [len(rows["n"])] * len(rows["n"])}
    )
    assert jd.from_source(counting).to_numpy()["together"].tolist() == [1] * 8
    collated = jd.from_source(counting, lambda rows: np.array([row["together"] for row in rows]))
    assert np.concatenate(list(jd.Loader(collated, 4, sharding="host"))).tolist() == [4] * 8


def test_the_dtype_of_a_hugging_face_format_applies(datasets):
    floats = datasets.Dataset.from_dict({"n": [[1, 2]]}).with_format("numpy", dtype=np.float32)
    assert_same(jd.from_source(floats).to_numpy(), {"n": np.float32([[1, 2]])})


def test_a_batched_read_never_goes_around_getitem():
    class Subclass(Batched):
        def __getitem__(self, index):
            return -X[index]

    class Wrapper:
        __len__, __getitem__ = Subclass.__len__, Subclass.__getitem__

        def __getattr__(self, name):
            return getattr(Batched(), name)

    for source in (Subclass(), Wrapper()):
        assert_same(jd.from_source(source).to_numpy(), -X)


def test_pandas_is_read_by_position():
    frame = pd.DataFrame({0: [1, 2], 1: [3, 4]}, index=[1, 0])
    for read in (jd.from_arrays, jd.from_source):
        assert_same(read(frame).to_numpy(), {0: np.r_[1, 2], 1: np.r_[3, 4]})
        assert_same(read(frame[0]).to_numpy(), np.r_[1, 2])


def test_values_that_numpy_would_change():
    with pytest.raises(ValueError, match="masked values"):
        jd.from_arrays(np.ma.array([1, -999], mask=[False, True]))
    with pytest.raises(TypeError, match="toarray"):
        jd.from_arrays(scipy.sparse.eye_array(3))
    with pytest.raises(TypeError, match="opens no file"):
        jd.from_source("data.csv")
    assert jd.from_arrays([1, "a"]).to_numpy().tolist() == [1, "a"]
    both = [jd.from_arrays(np.array([value])) for value in (b"a", "b")]
    assert set(jd.mix(both, [1, 1], length=4).to_numpy()) == {b"a", "b"}


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("room", ["0", "1024"])
def test_an_arrow_file_that_shrinks(datasets, tmp_path, monkeypatch, shards, room):
    monkeypatch.setenv("JAXDATA_READ_CACHE_MIB", room)
    datasets.Dataset.from_dict({"n": range(9000)}).save_to_disk(tmp_path / "a", num_shards=shards)
    dataset = jd.from_source(datasets.load_from_disk(tmp_path / "a")).select("n")
    max((tmp_path / "a").glob("*.arrow")).write_bytes(b"")
    with pytest.raises(jd.DataError, match=r"\.arrow: The file has changed"):
        dataset[-1]


def test_a_hugging_face_cast_that_is_not_applied_is_refused(datasets, table):
    gray = jd.from_source(table.cast_column("image", datasets.Image(mode="L")))
    with pytest.raises(ValueError, match=r"'image' is Image\(mode='L'\).*Image\(decode=False\)"):
        gray[0]
    assert gray.select("text")[1] == {"text": "1"}
    stored = table.cast_column("image", datasets.Image(mode="L", decode=False))
    assert jd.from_source(stored)[0]["image"] == b"png 0"

    features = datasets.Features({"clips": datasets.List({"a": datasets.Audio(16_000)})})
    clips = datasets.Dataset.from_dict({"clips": [[]]}, features)
    with pytest.raises(ValueError, match=r"'clips/a' is Audio\(sampling_rate=16000\)"):
        jd.from_source(clips).to_numpy()


def test_hugging_face_json_is_parsed(datasets):
    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no Json")
    calls = [{"role": "user"}, {"role": "tool", "arguments": {"x": [1, "a"]}}]
    rows = [{"messages": calls[:n], "extra": calls[n - 1]} for n in (1, 2)]
    features = {"messages": datasets.List(datasets.Json()), "extra": datasets.Json()}
    table = datasets.Dataset.from_list(rows, datasets.Features(features))
    assert list(jd.from_source(table)) == list(table) == rows
