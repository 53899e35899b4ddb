"""Which failures of a request pass, and trying again after those.

A client's own error never gets out, not even as a cause, since it may hold a URL or its headers.
"""

import asyncio
import logging
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

from jaxdata.storage.urls import scrubbed, shown

# For the whole process: enough for gigabytes a second, and few enough for `ulimit -n 256`.
CONNECTIONS = 100
_TRIES = 11
# Fewer, so that a mistyped host shows quickly.
_TRIES_FOR_A_NEW_HOST = 6
_FIRST_WAIT_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 20.0
_LONGEST_PAUSE_SECONDS = 600.0
_LONGEST_SILENT_PAUSE_SECONDS = 5.0
_TIMEOUT_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 50_000
_TRIES_BEFORE_WARNING = 6
_QUIET_SECONDS = 60.0
# By name, since each client has its own, and may not be installed.
_TRANSIENT_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "IncompleteReadError",
    "ServiceRequestError",
    "ServiceResponseError",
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
        found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
        status = next(filter(None, found), None)
    return status if isinstance(status, int) else None


def headers_of(error: BaseException) -> dict[str, str]:
    """The headers of the reply behind a client's error, with names in lower case."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error if response is None else response, "headers", None)
    return {name.lower(): value for name, value in (headers or {}).items()}


def pause_of(error: BaseException) -> float:
    """The seconds for which the reply behind an error asks to be left alone."""
    headers, seconds = headers_of(error), 0.0
    if re.fullmatch(r"\d+(\.\d+)?", after := headers.get("retry-after", "").strip()):
        seconds = float(after)
    elif used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", "")):
        seconds = float(used_up[1])  # as in the Hub's `"api";r=0;t=55`
    else:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(after).timestamp() - time.time()
    return min(seconds, _LONGEST_PAUSE_SECONDS)


@cache
def _slots(pid: int) -> asyncio.Semaphore:
    return asyncio.Semaphore(CONNECTIONS)


class Retrier:
    """The requests to one host. A pause that it asks of one holds for all."""

    def __init__(self, options: object) -> None:
        self._options = options
        self._has_answered = False
        self._not_before = self._quiet_until = 0.0

    async def run(self, call: Callable[[], Any], url: str, nbytes: int = 0) -> Any:
        """Awaits `call()`, which moves `nbytes`, until it works. What does not pass raises."""
        tried = 0
        while True:
            if (pause := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                limit = _TIMEOUT_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND
                async with _slots(os.getpid()), asyncio.timeout(limit):
                    if self._not_before > time.monotonic():
                        continue
                    result = await call()
            except Exception as error:
                failure, pause = in_our_words(error, url, self._options), pause_of(error)
            else:
                self._has_answered = True
                return result
            tried += 1
            if not isinstance(failure, ConnectionError):
                raise failure
            if tried >= (_TRIES if nbytes or self._has_answered else _TRIES_FOR_A_NEW_HOST):
                raise ConnectionError(f"{shown(url)} failed {tried} times, last with: {failure}")
            level = logging.DEBUG
            if tried == _TRIES_BEFORE_WARNING and time.monotonic() >= self._quiet_until:
                # An outage fails every request at once.
                level, self._quiet_until = logging.WARNING, time.monotonic() + _QUIET_SECONDS
            _log.log(level, "Trying %s again after: %s", shown(url), str(failure))
            self._pause(pause, url)
            wait = min(_FIRST_WAIT_SECONDS * 2 ** (tried - 1), _LONGEST_WAIT_SECONDS)
            await asyncio.sleep(wait * _jitter.uniform(0.5, 1.5))

    def _pause(self, seconds: float, url: str) -> None:
        now = time.monotonic()
        if seconds > _LONGEST_SILENT_PAUSE_SECONDS and self._not_before < now:
            _log.warning("The server of %s asks for a pause of %.0f s.", shown(url), seconds)
        self._not_before = max(self._not_before, now + seconds)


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
