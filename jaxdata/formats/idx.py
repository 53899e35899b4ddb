"""IDX, the array format of MNIST and its relatives."""

from jaxdata.errors import DataError
from jaxdata.formats.small_files import PathLike, existing, opened, read_body, read_header
from jaxdata.indices import Array

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}


def read_idx(path: PathLike) -> Array:
    """The array in an IDX file, gzipped or not, in this machine's byte order.

    Args:
        path: A local file, such as "train-images-idx3-ubyte.gz".
    """
    file = existing(path)
    with opened(file) as stream:
        *zeros, code, rank = magic = read_header(stream, file, 4, "u1")
        if any(zeros) or code not in _DTYPES:
            raise DataError(
                f"This is not an IDX file: it starts with {bytes(magic).hex(' ')}, "
                "not with 00 00 and a type code.",
                file=str(file),
            )
        values = read_body(
            stream, file, read_header(stream, file, rank, ">u4"), ">" + _DTYPES[code]
        )
    return values.astype(_DTYPES[code], copy=False)
