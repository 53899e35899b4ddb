"""Files of token ids: nanoGPT's and llm.c's .bin, .npy, and Megatron's .bin with its .idx."""

from numpy.typing import DTypeLike

from jaxdata.core.source import source_of
from jaxdata.errors import one_of, whole_number
from jaxdata.formats.tokens.shards import open_shards
from jaxdata.formats.tokens.sources import documents_of, windows_of
from jaxdata.formats.tokens.windows import DocumentWindows, WindowRule
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.pack.rules import Tail


def tokens(
    files: Files | Dataset,
    length: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    eod: int | None = None,
    tail: Tail = "drop",
    storage_options: StorageOptions = None,
) -> Dataset:
    """Rows of `int32` `"inputs"` and `"targets"`, cut from tokens that are laid end to end.

    The files are nanoGPT's or llm.c's `.bin`, `.npy`, or Megatron's `.bin` with its `.idx`. A row
    may run on from one file into the next. Its targets are its inputs, one token later.

    Args:
        files: A path, URL, glob or list. A Megatron corpus is named by its .bin, its .idx or both.
            Or a dataset of documents: bare sequences, or those in its column "tokens".
        length: The tokens in a row. Without it, a Megatron corpus gives its documents as "tokens".
        dtype: The type of the tokens in a file that has no header, such as "uint16" for nanoGPT.
        eod: The token that ends a document. With it, rows also have `segment_ids` and `positions`.
        tail: What becomes of the last tokens, if they are too few for a row. "drop" leaves them
            out, and "pad" keeps them in a row of their own, with `segment_ids` 0 after them.
        storage_options: Settings for the fsspec client of a URL, such as credentials.

    Examples:
        >>> np.arange(10, dtype=np.uint16).tofile("train.bin")
        >>> row = jd.tokens("train.bin", 4, dtype="uint16")[1]
        >>> row["inputs"].tolist(), row["targets"].tolist()
        ([4, 5, 6, 7], [5, 6, 7, 8])
    """
    one_of("tail", tail, "drop", "pad")
    if length is None:
        if eod is not None or tail != "drop" or isinstance(files, Dataset):
            raise ValueError("eod, tail and a dataset are for cutting rows, so it needs a length.")
        return documents_of(open_shards(files, dtype, storage_options, indexed=True)).dataset()
    eod = None if eod is None else whole_number("eod", eod)
    rule = WindowRule(whole_number("length", length, 1), tail, eod)
    if not isinstance(files, Dataset):
        return windows_of(open_shards(files, dtype, storage_options, indexed=False), rule).dataset()
    if dtype is not None or storage_options is not None:
        raise ValueError("dtype and storage_options are for files. Leave them out for a dataset.")
    return SourceDataset(DocumentWindows(source_of(files), rule))
