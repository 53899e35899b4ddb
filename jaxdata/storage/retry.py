"""Which failures of a request pass, and trying again after those."""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Any

_FIRST_WAIT_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 20.0
_TIMEOUT_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 50_000
_TRIES_BEFORE_WARNING = 6
# By name, since aiohttp, botocore and requests each have their own, and may not be installed.
_TRANSIENT_ERRORS = {
    "TransientError",
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "IncompleteReadError",
}

_log = logging.getLogger("jaxdata")
# Apart from the global generator, which a user may have seeded.
_jitter = random.Random()


class TransientError(Exception):
    """A failure that another try may not meet."""


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):  # botocore's, which s3fs gives as the cause
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif str(error).startswith("Forbidden"):  # gcsfs's
        status = 403
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


async def with_retries(
    call: Callable[[], Any], url: str, tries: int, nbytes: int, slots: asyncio.Semaphore
) -> Any:
    """Awaits `call()`, which moves `nbytes`, until it works. What does not pass raises at once."""
    tried = 0
    while True:
        try:
            async with slots, asyncio.timeout(_TIMEOUT_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND):
                return await call()
        except Exception as error:
            tried += 1
            reason = str(error) or type(error).__name__
            _raise_if_lasting(error, url, reason)
            if tried == tries:
                raise ConnectionError(f"{url} failed {tries} times, last with: {reason}") from error
            level = logging.WARNING if tried == _TRIES_BEFORE_WARNING else logging.DEBUG
            _log.log(level, "Trying %s again after: %s", url, reason)
        wait = min(_FIRST_WAIT_SECONDS * 2 ** (tried - 1), _LONGEST_WAIT_SECONDS)
        await asyncio.sleep(wait * _jitter.uniform(0.5, 1.5))


def _raise_if_lasting(error: Exception, url: str, reason: str) -> None:
    status = status_of(error)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        raise FileNotFoundError(f"There is no file {url}.") from error
    if status in (401, 403) or isinstance(error, PermissionError) or "NoCredentialsError" in kinds:
        raise PermissionError(
            f"Access to {url} is refused ({reason}). Give credentials in storage_options."
        ) from error
    if status is None and kinds & _TRANSIENT_ERRORS:
        return
    if status is not None and (status in (408, 429) or status >= 500):
        return
    if status is None and not isinstance(error, OSError):
        raise error
    raise OSError(f"The request for {url} failed: {reason}.") from error
