"""Writes MNIST, CIFAR and canned files of a few rows."""

import gzip
import pickle
import struct

import numpy as np

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def pictures(count, shape, classes=10, seed=0):
    rng = np.random.default_rng([seed, count])
    return {
        "image": rng.integers(256, size=(count, *shape), dtype=np.uint8),
        "label": rng.integers(classes, size=count, dtype=np.int32),
    }


def idx(array):
    header = bytes([0, 0, IDX_CODES[array.dtype.str[1:]], array.ndim])
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return header + sizes + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_mnist(folder, splits=("train", "test"), spell="{}-{}-idx{}-ubyte.gz"):
    """Returns the rows of each split."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = {split: pictures(20 if split == "train" else 7, (28, 28, 1)) for split in splits}
    for split, data in rows.items():
        arrays = {"images": data["image"][..., 0], "labels": data["label"].astype(np.uint8)}
        for what, array in arrays.items():
            name = spell.format(split.replace("test", "t10k"), what, array.ndim)
            content = gzip.compress(idx(array), mtime=0) if name.endswith(".gz") else idx(array)
            (folder / name).write_bytes(content)
    return rows


def cifar_pixels(rows):
    return rows["image"].transpose(0, 3, 1, 2).reshape(-1, 3072)


def cifar_binary(rows):
    labels = [rows[name] for name in ("coarse_label", "label") if name in rows]
    return np.column_stack([*labels, cifar_pixels(rows)]).astype(np.uint8).tobytes()


def python2_pickle(pixels, **lists):
    """The opcodes that Python 2 and numpy wrote for the real files."""

    def string(value):
        value = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<I", len(value)) + value

    def number(value):
        return b"J" + struct.pack("<i", value)

    parts = [b"\x80\x02}q\x01("]
    if pixels is not None:
        parts += [
            string("data"),
            b"cnumpy.core.multiarray\n_reconstruct\nq\x02cnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01",
            *map(number, pixels.shape),
            b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN",
            number(-1) * 2 + b"K\x00tb\x89" + string(pixels.tobytes()) + b"tb",
        ]
    for key, values in lists.items():
        items = [string(value) if isinstance(value, str) else number(value) for value in values]
        parts += [string(key), b"](", *items, b"e"]
    return b"".join([*parts, b"u."])


def write_cifar10(folder, form):
    """`form` is "binary", "python2" or a pickle protocol. Returns the rows of each split."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = {"train": pictures(10, (32, 32, 3)), "test": pictures(3, (32, 32, 3))}
    parts = {
        f"data_batch_{n + 1}": {k: v[2 * n : 2 * n + 2] for k, v in rows["train"].items()}
        for n in range(5)
    }
    names = [f"class {number}" for number in range(10)]
    for name, part in (parts | {"test_batch": rows["test"]}).items():
        pixels, labels = cifar_pixels(part), part["label"].tolist()
        if form == "binary":
            (folder / f"{name}.bin").write_bytes(cifar_binary(part))
        elif form == "python2":
            (folder / name).write_bytes(python2_pickle(pixels, labels=labels))
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": pixels, "labels": labels}, form))
    if form == "binary":
        (folder / "batches.meta.txt").write_text("\n".join(names) + "\n\n")
    else:
        (folder / "batches.meta").write_bytes(python2_pickle(None, label_names=names))
    return rows


def write_canned(folder, split, count):
    rows = pictures(count, (4, 5, 3), classes=6)
    planes = rows["image"].transpose(0, 3, 1, 2).tobytes()
    (folder / f"{split}_x.dat").write_bytes(struct.pack("=4I", count, 4, 5, 3) + planes)
    (folder / f"{split}_y.dat").write_bytes(struct.pack("=2I", count, 6) + rows["label"].tobytes())
    return rows
