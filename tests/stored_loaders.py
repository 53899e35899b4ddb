"""Loaders whose states are fixtures. It uses only names that every release has.

To pin a release, run this with it: python tests/stored_loaders.py > tests/fixtures/NAME.json
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import zarr

import jaxdata as jd

FIXTURES = Path(__file__).parent / "fixtures"
FILES = FIXTURES / "release-0.1.0"
STEP = 100_003


class Huge(jd.Dataset):
    def __init__(self, files, first=0):
        self.blocks = jd.Blocks.of_files([100_000] * files, [80_000_000] * files)
        self.first = first

    def __len__(self):
        return int(self.blocks.starts[-1])

    def get_batch(self, indices):
        return {"id": np.asarray(indices) + self.first}


def numbers(size=100, first=0):
    return jd.from_arrays({"id": np.arange(size) + first})


def repeated_text(files):
    """10,000 rows of 4 kB a file, which a dictionary shrinks. 0.2.0 took them for 50 times less."""
    return jd.parquet([FIXTURES / "release-0.2.0" / "repeated.parquet"] * files)


def unwritten(folder):
    array = zarr.create_array(folder / "z", shape=(400_000, 1000), chunks=(50, 1000), dtype="f4")
    return jd.from_arrays({"x": array, "id": np.arange(400_000)})


def documents():
    return jd.tokens(FILES / "corpus.bin")


def draw(example, rng):
    return example | {"draw": rng.integers(1 << 30)}


DATASETS = {
    "views": lambda at: jd.concat([numbers()[1:], numbers(50, 100)]).split([0.5, 0.5])[0],
    "cache": lambda at: numbers().map(dict).cache().select("id"),
    "random_map": lambda at: numbers().random_map(draw)[10:].random_map(draw),
    "collate": lambda at: jd.from_source(Huge(20), lambda rows: np.array([r["id"] for r in rows])),
    "tfrecord": lambda at: jd.tfrecord([FILES / "x.tfrecord"] * 3, "infer").select("label"),
    "webdataset": lambda at: jd.webdataset([FILES / "x.tar"] * 3),
    "parquet": lambda at: jd.parquet([FILES / "x.parquet"] * 3),
    "image_folder": lambda at: jd.image_folder(FILES / "pictures").select("label"),
    "windows": lambda at: jd.tokens([FILES / "corpus.bin"] * 3, 4, eod=3),
    "pack": lambda at: jd.pack(jd.concat([documents()] * 5)[1:], 8),
    "mix": lambda at: jd.mix([numbers().random_map(draw)] * 2, {0: [1, 3], 50: [1, 1]}),
    "mix of packs": lambda at: jd.mix([jd.pack(documents()[n:], 8) for n in (0, 1)], [1, 2]),
    "slice of a mix": lambda at: jd.mix([numbers(), numbers(7, 100)], [2, 1])[5:500],
    "large": lambda at: Huge(40),
    "large slice": lambda at: Huge(40)[1000::2],
    "large concat": lambda at: jd.concat([Huge(10), Huge(10, 10**9)]),
    "large zarr": unwritten,
    "large repeated text": lambda at: repeated_text(40),
    "larger repeated text": lambda at: repeated_text(2000),
    "large mix": lambda at: jd.mix([Huge(40), Huge(10, 10**8), Huge(10, 10**9)], [2, 1, 1]),
    "large mix of text": lambda at: jd.mix([repeated_text(40), repeated_text(2000)], [1, 1]),
    "large mix of mixes": lambda at: jd.mix(
        [jd.mix([Huge(40), numbers()], [1, 1], length=10**6), Huge(3, 10**9)], [3, 1]
    ),
}
SHUFFLES = {"auto": True, "shards": jd.ShardShuffle()}


def loader_for(name, shuffle, folder):
    dataset = DATASETS[name](folder)
    return jd.Loader(dataset, 4, shuffle=SHUFFLES[shuffle], seed=5, epochs=None, sharding="host")


def coming_values(loader):
    batches = [loader.batch_at(loader.step + ahead) for ahead in range(2)]
    values = [np.asarray(row).tolist() for column in jax.tree.leaves(batches) for row in column]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


if __name__ == "__main__":
    lines = []
    for name, shuffle in ((name, shuffle) for name in DATASETS for shuffle in SHUFFLES):
        folder = Path(tempfile.mkdtemp())
        (loader := loader_for(name, shuffle, folder)).seek(STEP)
        entry = {"state": loader.get_state(), "values": coming_values(loader)}
        lines.append(f' "{name}, {shuffle}": {json.dumps(entry)}')
        shutil.rmtree(folder)
    print("{\n" + ",\n".join(lines) + "\n}")
