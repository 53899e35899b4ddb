"""`ds[i]` and `get_batch` at random, with no loader, beside each peer's own indexing."""

from functools import partial

import numpy as np
from bench_arrays import shuffled_batches_of_indices
from bench_examples import array_record_files, tfrecords
from bench_sweep import small, token_shards
from bench_tables import load_with_datasets, parquet_files, pixel_rows, small_arrays, tar_files
from bench_views import halve, pieces, table
from harness import Race, case, data_folder

import jaxdata as jd

ROWS = 256


def one_by_one(source):
    for rows in shuffled_batches_of_indices(len(source), ROWS):
        for index in rows.tolist():
            source[index]
        yield


def at_once(size, read):
    for rows in shuffled_batches_of_indices(size, ROWS):
        read(rows)
        yield


def races(title, datasets, indexed, batched):
    """`indexed` are the peers' sources, and `batched` their functions of many indices."""
    size = len(next(iter(datasets.values())))
    goals = {"|".join(name.split(", ")[0] for name in indexed): 2}
    yield Race(
        ROWS,
        {f"{name}, ds[i]": partial(one_by_one, each) for name, each in datasets.items()},
        {name: partial(one_by_one, source) for name, source in indexed.items()},
        goals,
        title,
    )
    yield Race(
        ROWS,
        {f"{name}, get_batch": partial(at_once, size, d.get_batch) for name, d in datasets.items()},
        {name: partial(at_once, size, read) for name, read in batched.items()},
        {"|".join(name.split(", ")[0] for name in batched): 2},
    )


@case("access/arrays")
def arrays():
    import grain
    import torch

    columns = table()
    whole = jd.from_arrays(columns)
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, columns.values()))
    indices = grain.MapDataset.range(len(whole))
    by_grain = indices.map(lambda i: {name: column[i] for name, column in columns.items()})
    yield from races(
        "200-byte rows",
        {"from_arrays": whole},
        {"PyTorch": tensors, "grain": by_grain},
        {"PyTorch": lambda rows: tensors[torch.from_numpy(rows)]},
    )

    order = np.random.default_rng(0).permutation(len(whole))
    chunks = zip(*(tensor.chunk(100) for tensor in tensors.tensors), strict=True)
    parts = torch.utils.data.ConcatDataset(torch.utils.data.TensorDataset(*c) for c in chunks)
    subset = torch.utils.data.Subset(parts, order.tolist())
    mapped = by_grain.map(halve)
    yield from races(
        "a subset of a concat of 100",
        {"views": jd.concat(pieces(columns, 100)).subset(order)},
        {"PyTorch": subset},
        {"PyTorch": lambda rows: torch.utils.data.default_collate(subset.__getitems__(rows))},
    )
    yield from races(
        "a Python map",
        {"map": whole.map(halve)},
        {"grain": mapped},
        {"grain": lambda rows: grain.MapDataset.source(mapped._getitems(rows)).batch(ROWS)[0]},
    )


class Windows:
    """nanoGPT's reading of a token file, as a dataset."""

    def __init__(self, path, length):
        self.tokens, self.length = np.memmap(path, np.uint16, "r"), length

    def __len__(self):
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index):
        start, stop = index * self.length, (index + 1) * self.length
        inputs, targets = self.tokens[start:stop], self.tokens[start + 1 : stop + 1]
        return inputs.astype(np.int32), targets.astype(np.int32)

    def batch(self, indices):
        return list(map(np.stack, zip(*map(self.__getitem__, indices), strict=True)))


@case("access/files")
def files():
    import grain

    # TensorFlow and webdataset cannot index, so grain's ArrayRecord stands in for them.
    records = array_record_files(small, 8)
    source = grain.sources.ArrayRecordDataSource(records)
    ours = {"tfrecord": jd.tfrecord(tfrecords(small, 8)), "array_record": jd.array_record(records)}
    yield from races("0.2 kB records", ours, {"grain": source}, {"grain": source.__getitems__})

    paths = parquet_files(pixel_rows, 40_000)
    arrow = load_with_datasets(paths)
    as_numpy = arrow.with_format("numpy")
    ours = {
        "parquet": jd.parquet(paths),
        "Hugging Face": jd.from_source(arrow),
        "webdataset": jd.webdataset(tar_files("arrays", "npy", small_arrays)),
    }
    yield from races(
        "0.8 kB rows", ours, {"datasets": as_numpy}, {"datasets": as_numpy.__getitem__}
    )

    [path] = token_shards(1)
    windows = Windows(path, 1_024)
    ours = {"tokens": jd.tokens(path, 1_024, dtype="uint16")}
    yield from races(
        "1,024 tokens", ours, {"numpy memmap": windows}, {"numpy memmap": windows.batch}
    )


@case("access/arrays-on-disk")
def on_disk():
    import h5py

    def write(folder):
        with h5py.File(folder / "table.h5", "w") as file:
            file["x"] = table()["x"]

    with h5py.File(data_folder("table-on-disk", write) / "table.h5") as file:
        column = file["x"]
        batched = {"h5py": lambda rows: column[np.sort(rows)]}
        yield from races(
            "200-byte rows", {"HDF5": jd.from_arrays(column)}, {"h5py": column}, batched
        )
