"""Every format, and all that the command line needs to know of it."""

import importlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from jaxdata.errors import DataError
from jaxdata.formats.array_record import array_record
from jaxdata.formats.canned import canned_images
from jaxdata.formats.cifar import cifar10, cifar100
from jaxdata.formats.idx import read_idx
from jaxdata.formats.image_folder import image_folder
from jaxdata.formats.images.headers import is_encoded_image
from jaxdata.formats.loose_files import files
from jaxdata.formats.mnist import fashion_mnist, kmnist, mnist
from jaxdata.formats.parquet import parquet
from jaxdata.formats.text import csv, jsonl, text, text_indexer
from jaxdata.formats.tfds import tfds
from jaxdata.formats.tfrecord import TFRecordFiles, is_tfrecord, tfrecord
from jaxdata.formats.tokens import tokens
from jaxdata.formats.webdataset import webdataset
from jaxdata.storage.file import File
from jaxdata.storage.index import Indexer
from jaxdata.storage.inflate import Inflater, compression_in

_HEAD_BYTES = 512
_RIEGELI = re.escape(bytes.fromhex("83af70d10d884a3f 0000000000000000 4000000000000000"))
_TAR = rb".{257}ustar"
# .npy, a Megatron index, and llm.c's two magic numbers.
_TOKENS = rb"\x93NUMPY|MMIDIDX|\x88\xd8\x34\x01|\xa1\xd9\x34\x01"
_JSON = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
_IDX = re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]")


@dataclass(frozen=True)
class Format:
    """One kind of data. Its reader's signature tells which settings it takes.

    Attributes:
        signature: A pattern that the start of its files matches, once inflated.
        guess: A weaker or slower test of a file and its start, for one that has no signature.
        indexer: Gives what writes its manifest and sidecars. That may load the compiler or pyarrow.
        has_splits: Whether the reader takes one path and returns `Splits`.
        reads_folder: Whether the reader finds its files in a folder by itself.
        folder_word: A word in a folder's path that tells it from formats with the same files.
        gives_array: Whether the reader takes one file and returns an array.
        image_columns: The columns that hold encoded images, whatever the first rows look like.
        needs_inflating: Whether gzip's checksum, at the very end, is the only one that it has.
        suffixes: For text, which no content tells apart, a pattern for the ends of its names.
    """

    name: str
    reader: Callable[..., Any]
    signature: bytes | None = None
    guess: Callable[[File, bytes], object] = lambda file, head: False
    indexer: Callable[..., Indexer] | None = None
    has_splits: bool = False
    reads_folder: bool = False
    folder_word: str | None = None
    gives_array: bool = False
    image_columns: tuple[str, ...] = ()
    needs_inflating: bool = False
    suffixes: str | None = None

    def takes(self, setting: str) -> bool:
        return setting in inspect.signature(self.reader).parameters

    def is_named_in(self, file: File) -> bool:
        pattern = rf"\.({self.suffixes})(\.(gz|zstd?))?$"
        return bool(self.suffixes and re.search(pattern, file.plain_path, re.I))

    @property
    def is_sharded(self) -> bool:
        """Whether each of the files that it is given can be opened alone."""
        return self.takes("on_error") and not self.reads_folder


def _with_splits(reader: Callable[..., Any], **traits: Any) -> Format:
    return Format(reader.__name__, reader, has_splits=True, reads_folder=True, **traits)


def _text(reader: Callable[..., Any], suffixes: str, **traits: Any) -> Format:
    indexer = partial(text_indexer, reader.__name__)
    return Format(reader.__name__, reader, indexer=indexer, suffixes=suffixes, **traits)


def _indexer_in(module: str) -> Callable[[], Indexer]:
    return lambda: importlib.import_module(f"jaxdata.formats.{module}").INDEXER


# In the order in which they are tried. Bare tokens may begin like IDX or an image.
_LISTED = (
    _with_splits(mnist),
    _with_splits(fashion_mnist, folder_word="fashion"),
    _with_splits(kmnist, folder_word="kmnist"),
    _with_splits(cifar10, signature=rb"(?=(\./)?cifar-10-batches)" + _TAR),
    _with_splits(cifar100, signature=rb"(?=(\./)?cifar-100-(binary|python))" + _TAR),
    _with_splits(canned_images),
    _with_splits(tfds),
    Format("array_record", array_record, _RIEGELI, indexer=_indexer_in("array_record.shard")),
    Format("parquet", parquet, b"PAR1", indexer=_indexer_in("parquet.footers")),
    Format(
        "webdataset", webdataset, _TAR, indexer=_indexer_in("webdataset.scan"), needs_inflating=True
    ),
    Format("tfrecord", tfrecord, None, lambda f, _: is_tfrecord(f), lambda: TFRecordFiles.indexer),
    Format(
        "tokens",
        tokens,
        _TOKENS,
        lambda file, _: file.path.endswith(".bin"),
        _indexer_in("tokens.shards"),
    ),
    Format("idx", read_idx, guess=lambda _, head: _IDX.match(head), gives_array=True),
    Format(
        "image_folder",
        image_folder,
        guess=lambda _, head: is_encoded_image(head),
        reads_folder=True,
        image_columns=("image",),
    ),
    _text(jsonl, "jsonl?|ndjson", guess=lambda _, head: _JSON.match(head)),
    _text(csv, "[ct]sv"),
    _text(text, "txt"),
    Format("files", files, reads_folder=True),
)
FORMATS = {format.name: format for format in _LISTED}


def format_of(file: File) -> Format | None:
    """A file's format, if its content tells, or else its name."""
    if not file.size:
        return None
    try:
        compression = compression_in(file)
        head = (
            Inflater(file, compression).read(_HEAD_BYTES)
            if compression
            else file.read(0, _HEAD_BYTES)
        )
    except DataError:
        head = b""
    signed = (each for each in _LISTED if each.signature and re.match(each.signature, head, re.S))
    guessed = (each for each in _LISTED if each.guess(file, head))
    return next(chain(signed, guessed, (each for each in _LISTED if each.is_named_in(file))), None)
