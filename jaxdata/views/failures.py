"""Tells a function's failure on a bad example from trouble that has nothing to do with it.

In doubt it is trouble. That ends the run, where the opposite mistake would change a batch.
"""

import errno
import re
import traceback
from collections.abc import Iterator

from jaxdata.errors import DataError
from jaxdata.storage.retry import status_of

# A decoder that seeks where a damaged file tells it to gets EINVAL.
_ERRNOS_OF_BAD_FILES = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)
_STATUSES_OF_BAD_FILES = (404, 410)
# By name, since they may not be installed.
_is_client = re.compile(
    r"(urllib3?|requests|http|httpx|httpcore|aiohttp|ssl|socket|ftplib|paramiko|grpc|obstore|azure"
    r"|botocore|boto3|s3transfer|gcsfs|google\.(api_core|auth|cloud|resumable_media))\b"
).match
_names_trouble = re.compile(
    "Timeout|Deadline|Connection|Unavailable|RateLimit|Throttl|Permission|MemoryError|Exhausted"
    "|ImportError|SystemError|HTTP"
).search
# Compiled clients, such as pyarrow's and FFmpeg's, have no classes of their own.
_tells_of_trouble = re.compile(
    r"\b(timed out|connection (reset|refused|aborted|closed|error|failed|lost)|temporar(il)?y \w+"
    r"|network (is|error)|service unavailable|try again|too many (requests|open files)|curl ?code"
    r"|aws error|server returned (5|40[138]|429)|out of memory|resource.exhausted)",
    re.IGNORECASE,
).search


def is_trouble(error: BaseException) -> bool:
    """Whether the network, the disk or the machine may be behind an error."""
    return any(map(_is_trouble, _chain(error, set())))


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An error and all that led to it. A format's verdict on a record needs no second look."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    if not (isinstance(error, DataError) and error.record is not None):
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *members):
            yield from _chain(cause, seen)


def _is_trouble(error: BaseException) -> bool:
    # The function has read a dataset, which would have named the record if one were bad.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).startswith(("jaxdata.storage.", "jaxdata.core.")):
            return True
    kinds = type(error).__mro__
    if any(_is_client(kind.__module__) or _names_trouble(kind.__name__) for kind in kinds):
        status = status_of(error) or getattr(getattr(error, "response", None), "status_code", None)
        return status not in _STATUSES_OF_BAD_FILES
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno not in _ERRNOS_OF_BAD_FILES
    # The message of a ValueError or a KeyError often quotes the example.
    is_vague = not isinstance(error, ValueError | LookupError)
    return is_vague and bool(_tells_of_trouble(str(error)))
