"""Files of token ids: nanoGPT's and llm.c's .bin, .npy, and Megatron's .bin with its .idx."""

from numpy.typing import DTypeLike

from jaxdata.errors import whole_number
from jaxdata.formats.tokens.shards import open_shards
from jaxdata.formats.tokens.sources import documents_of, windows_of
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.files import Files
from jaxdata.views.dataset import Dataset


def tokens(
    files: Files,
    length: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    eod: int | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Rows of `int32` `"inputs"` and `"targets"`, cut from the files' tokens laid end to end.

    Args:
        files: A path, URL, glob or list. A Megatron corpus is named by its .bin, its .idx or both.
        length: The tokens in a row. Without it, a Megatron corpus gives its documents as "tokens".
        dtype: The type of the tokens in a file that has no header, such as "uint16" for nanoGPT.
        eod: The token that ends a document. With it, rows also have `segment_ids` and `positions`.
        storage_options: Settings for the file system behind a URL.
    """
    if length is None:
        if eod is not None:
            raise ValueError("eod marks documents within rows, so it needs a length.")
        return documents_of(open_shards(files, dtype, storage_options, indexed=True)).dataset()
    length = whole_number("length", length, 1)
    eod = None if eod is None else whole_number("eod", eod)
    shards = open_shards(files, dtype, storage_options, indexed=False)
    return windows_of(shards, length, eod).dataset()
