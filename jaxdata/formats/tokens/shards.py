"""Where the tokens lie in each kind of file."""

import os
import re
import struct
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxdata.errors import DataError
from jaxdata.formats import npy
from jaxdata.formats.tokens.megatron import MegatronIndex
from jaxdata.indices import Indices
from jaxdata.storage.file import File, StorageOptions, unless_refused
from jaxdata.storage.files import Files, expand, look_up
from jaxdata.storage.index import Index, Indexer, Summary
from jaxdata.storage.manifest import map_files
from jaxdata.storage.urls import renamed, split_query

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_MOST_INDEX_BYTES_READ = 80 << 20
_LONGEST_NPY_HEADER = 10_000
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".zip", ".npz")


class Shard(NamedTuple):
    """`tokens` values of `dtype`, from byte `offset` to the end of `file`."""

    file: File
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    # Where documents were asked for: each one's first token and then `tokens`, or else their index.
    documents: Indices | MegatronIndex | None = None
    index_file: File | None = None

    @property
    def claimed(self) -> list[File]:
        """Those of its files that are known from a manifest."""
        return [file for file in (self.file, self.index_file) if file and file.claim]


def open_shards(
    files: Files, dtype: DTypeLike | None, options: StorageOptions, *, indexed: bool
) -> list[Shard]:
    """Reads the files' headers and, if they must be `indexed`, where their documents start."""
    declared = None if dtype is None else np.dtype(dtype)
    if declared is not None and declared.kind not in "iu":
        raise ValueError(f'dtype must be an integer type, such as "uint16", not {declared}.')
    pairs = paired_files(files, options)
    for file, index in pairs:
        if indexed and not index:
            raise ValueError(
                f"{file.path} has no Megatron .idx beside it, so its documents are unknown. "
                "For rows of a fixed size, give a length, as in tokens(files, 2048)."
            )
    headed = [index or file for file, index in pairs]
    # A state holds samples of the files with tokens, which a manifest may have.
    INDEXER.listed([file for file, index in pairs if index])
    is_small = sum(file.size for file in headed) <= _MOST_INDEX_BYTES_READ
    headers = (
        map_files(partial(_documents, is_small=is_small), headed)
        if indexed
        else INDEXER.summaries(headed)
    )
    shards = [_shard(*pair, header, declared) for pair, header in zip(pairs, headers, strict=True)]
    for shard in shards:
        if shard.dtype != shards[0].dtype:
            raise ValueError(
                f"{shards[0].file.path} holds {shards[0].dtype} tokens, and {shard.file.path} "
                f"{shard.dtype}. Open them as two datasets, and concat or mix those."
            )
    return shards


def paired_files(files: Files, options: StorageOptions) -> list[tuple[File, File | None]]:
    """Each file with tokens, and its Megatron index. An .idx or a bare prefix names both."""
    try:
        found = expand(files, options)
    except FileNotFoundError:
        names = [files] if isinstance(files, str | os.PathLike) else list(files)
        indexes = [index_of(name, options) for name in names]
        if not any(indexes):
            raise
        named = zip(indexes, names, strict=True)
        found = expand([index.address if index else name for index, name in named], options)
    known: dict[str, File | None] = {file.address: file for file in found}
    partners = [partner for file in found if (partner := _partner(file)) and partner not in known]
    plain = [name for name in partners if not split_query(name)[1]]
    known.update(zip(plain, look_up(plain, options), strict=True))
    paths = {file.path for file in found}
    pairs: list[tuple[File, File | None]] = []
    for file in found:
        partner = _partner(file)
        if file.path.endswith(_COMPRESSED_SUFFIXES) or file.encoded:
            problem = "Token files cannot be read compressed. Unpack it first."
            raise DataError(problem, file=file.path)
        if not file.path.endswith(".idx"):
            is_settled = partner in known or not partner
            pairs.append(
                (
                    file,
                    known.get(partner) if is_settled else index_of(file.address, options, ".bin"),
                )
            )
        elif renamed(file.path, ".idx", ".bin") not in paths:
            pairs.append((known.get(partner) or expand(partner, options)[0], file))
    return pairs


def _partner(file: File) -> str:
    """The address of a .bin's .idx, or of an .idx's .bin."""
    endings = {".bin": ".idx", ".idx": ".bin"}
    ending = file.path[-4:]
    return renamed(file.address, ending, endings[ending]) if ending in endings else ""


def index_of(name: str | os.PathLike[str], options: StorageOptions, old: str = "") -> File | None:
    """The Megatron index whose name has ".idx" in place of the ending `old`, if there is one."""
    path = renamed(os.fspath(name), old, ".idx")
    # A signature may hold for one file only.
    with unless_refused() if split_query(path)[1] else suppress(FileNotFoundError):
        index, *others = expand(path, options)
        # A name that does not exist is tried as a pattern, which may match other files.
        if not others and os.path.basename(index.address) == os.path.basename(path):
            return index
    return None


def _shard(
    file: File, index: File | None, header: Summary, declared: np.dtype[Any] | None
) -> Shard:
    if header["dtype"]:
        layout = np.dtype(header["dtype"]), header["offset"], header["count"]
        shard = Shard(file, *layout, header.get("documents"), index)
    else:
        shard = _headerless(file, declared)
    if declared is not None and declared != shard.dtype:
        raise ValueError(
            f"dtype is {declared}, but {file.path} says that it holds {shard.dtype}. "
            "Leave dtype out."
        )
    expected = shard.offset + shard.tokens * shard.dtype.itemsize
    if file.size != expected:
        raise DataError(
            f"It has {file.size:,} bytes, but {shard.tokens:,} tokens of {shard.dtype} would end "
            f"at byte {expected:,}. It is cut short, or of another dtype.",
            file=file.path,
        )
    return shard


def _header(file: File) -> Index:
    """The "dtype", "offset" and "count" of a file's tokens. A bare file has no dtype."""
    if file.path.endswith(".idx"):
        return _header_of(MegatronIndex(file))
    head = file.read(0, 12)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        offset = npy.header_size(head)
        try:
            shape, _, dtype = npy.parse_header(file.read(0, min(offset, _LONGEST_NPY_HEADER)))
        except ValueError as error:
            raise DataError(f"It is no valid .npy file: {error}", file=file.path) from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DataError(
                f"It holds {dtype}{list(shape)}, not one run of integers. For rows that are cut "
                'already, use jd.from_arrays(np.load(path, mmap_mode="r")).',
                file=file.path,
            )
        return {"dtype": dtype.str, "offset": offset, "count": shape[0]}
    magic, _, count = struct.unpack("<III", head.ljust(12, b"\0"))
    if magic in _LLMC_DTYPES:
        return {"dtype": _LLMC_DTYPES[magic], "offset": _LLMC_HEADER_BYTES, "count": count}
    return {"dtype": None, "offset": 0, "count": 0}


def _is_sound(file: File, header: Summary) -> bool:
    dtype, numbers = header.get("dtype", ""), (header.get("offset"), header.get("count"))
    return (
        len(header) == 3
        and (dtype is None or bool(re.fullmatch(r"[<>|][iu][1248]", str(dtype))))
        and all(type(number) is int and number >= 0 for number in numbers)
    )


INDEXER = Indexer(
    "tokens-1",
    _header,
    _is_sound,
    is_sound_summary=_is_sound,
    has_sidecars=False,
    is_quick=lambda file: not file.distant,
)


def _headerless(file: File, declared: np.dtype[Any] | None) -> Shard:
    if declared is None:
        raise ValueError(
            f"{file.path} has no header and no .idx, so it does not say what type its tokens are. "
            'Pass dtype, which is "uint16" for nanoGPT\'s files.'
        )
    return Shard(file, declared, 0, -(-file.size // declared.itemsize))


def _documents(index: File, is_small: bool) -> Index:
    megatron = MegatronIndex(index, whole=is_small)
    documents = megatron.starts(0, megatron.documents) if is_small else megatron
    return _header_of(megatron) | {"documents": documents}


def _header_of(megatron: MegatronIndex) -> Index:
    return {"dtype": megatron.dtype.str, "offset": 0, "count": megatron.tokens}
