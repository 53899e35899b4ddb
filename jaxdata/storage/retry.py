"""Which failures of a request pass, and trying again after those.

A client's own error never gets out, not even as a cause, since it may hold a URL or its headers.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Any

from jaxdata.storage.urls import scrubbed, shown

_FIRST_WAIT_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 20.0
_TIMEOUT_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 50_000
_TRIES_BEFORE_WARNING = 6
# By name, since aiohttp, botocore and requests each have their own, and may not be installed.
_TRANSIENT_ERRORS = {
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


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):  # botocore's, which s3fs gives as the cause
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif str(error).startswith("Forbidden:"):  # gcsfs's
        status = 403
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


async def with_retries(
    call: Callable[[], Any],
    url: str,
    options: object,
    slots: asyncio.Semaphore,
    tries: int,
    nbytes: int = 0,
) -> Any:
    """Awaits `call()`, which moves `nbytes`, until it works. What does not pass raises at once."""
    tried = 0
    while True:
        try:
            async with slots, asyncio.timeout(_TIMEOUT_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND):
                return await call()
        except Exception as error:
            failure = in_our_words(error, url, options)
        tried += 1
        if not isinstance(failure, ConnectionError):
            raise failure
        if tried == tries:
            raise ConnectionError(f"{shown(url)} failed {tries} times, last with: {failure}")
        level = logging.WARNING if tried == _TRIES_BEFORE_WARNING else logging.DEBUG
        _log.log(level, "Trying %s again after: %s", shown(url), str(failure))
        wait = min(_FIRST_WAIT_SECONDS * 2 ** (tried - 1), _LONGEST_WAIT_SECONDS)
        await asyncio.sleep(wait * _jitter.uniform(0.5, 1.5))


def in_our_words(error: Exception, url: str, options: object) -> Exception:
    """An error with no secret, to raise after the `except` block. A `ConnectionError` may pass."""
    status, name = status_of(error), shown(url)
    reason = scrubbed(str(error), url, options) or type(error).__name__
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"There is no file {name}.")
    if status in (401, 403) or kinds & {"PermissionError", "NoCredentialsError"}:
        return PermissionError(
            f"Access to {name} is refused ({reason}). Give credentials in storage_options."
        )
    if kinds & _TRANSIENT_ERRORS if status is None else status in (408, 429) or status >= 500:
        return ConnectionError(reason)
    known = (OSError, ImportError, TypeError, ValueError)
    kind = next((kind for kind in known if status or isinstance(error, kind)), RuntimeError)
    return kind(f"The request for {name} failed: {reason.rstrip('.')}.")
