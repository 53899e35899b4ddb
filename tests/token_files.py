"""Writes token files as nanoGPT, llm.c and Megatron do."""

import struct

import numpy as np

_MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_llmc(path, tokens, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(tokens)) if dtype == "uint16" else (20240801, 7, len(tokens))
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def write_megatron(prefix, sequences, dtype="uint16", borders=None):
    """Returns the .bin. Each sequence is a document, unless `borders` groups them."""
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    borders = np.array(range(len(lengths) + 1) if borders is None else borders, "<i8")
    header = struct.pack("<QBQQ", 1, _MEGATRON_CODES[dtype], len(lengths), len(borders))
    tables = lengths.tobytes() + offsets.tobytes() + borders.tobytes()
    prefix.with_name(f"{prefix.name}.idx").write_bytes(b"MMIDIDX\0\0" + header + tables)
    path = prefix.with_name(f"{prefix.name}.bin")
    path.write_bytes(b"".join(np.asarray(sequence, dtype).tobytes() for sequence in sequences))
    return path


def numbered_documents(lengths, first=1):
    """Documents whose tokens count up from `first`, so that each token tells where it is from."""
    tokens = np.arange(first, first + sum(lengths), dtype=np.int32)
    return np.split(tokens, np.cumsum(lengths)[:-1])
