"""Tells a file's format from its first bytes."""

import re

from jaxdata.display.columns import is_encoded_image
from jaxdata.errors import DataError
from jaxdata.formats.array_record import is_array_record
from jaxdata.formats.tfrecord import is_tfrecord
from jaxdata.storage.file import File
from jaxdata.storage.inflate import Inflater, compression_of

_HEAD_BYTES = 512
_STARTS = {
    "parquet": rb"PAR1",
    "cifar10": rb"(?=(\./)?cifar-10-batches).{257}ustar",
    "cifar100": rb"(?=(\./)?cifar-100-(binary|python)).{257}ustar",
    "webdataset": rb".{257}ustar",
    # .npy, a Megatron index, and llm.c's two magic numbers.
    "tokens": rb"\x93NUMPY|MMIDIDX|\x88\xd8\x34\x01|\xa1\xd9\x34\x01",
}
_IDX_START = re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]")


def format_of(file: File) -> str | None:
    """The name of the reader for a file, if its content tells."""
    if not file.size:
        return None
    if is_array_record(file):
        return "array_record"
    head = _head(file)
    for name, start in _STARTS.items():
        if re.match(start, head, re.DOTALL):
            return name
    if is_tfrecord(file):
        return "tfrecord"
    # Bare tokens have no signature, and may begin like the formats that have a short one.
    if file.path.endswith(".bin"):
        return "tokens"
    return "idx" if _IDX_START.match(head) else "image_folder" if is_encoded_image(head) else None


def is_gzip(file: File) -> bool:
    return compression_of(file.read(0, 3)) == "gzip"


def _head(file: File) -> bytes:
    try:
        return (
            Inflater(file, "gzip").read(_HEAD_BYTES) if is_gzip(file) else file.read(0, _HEAD_BYTES)
        )
    except DataError:
        return b""
