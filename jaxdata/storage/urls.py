"""URLs, and what may be shown of them: never a password, a signature or a token."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from jaxdata.hashing import digest

URL = re.compile(r"[A-Za-z][\w+.-]+://")
# In a bucket "?" is a wildcard, unless a parameter follows.
_QUERY = re.compile(r"(?is)(.*?https?://[^?#]*(?=\?)|.*?://.*?(?=[?#][\w-]+=)|.*)(.*)")
# A password may hold any sign. Off the web, a bare name before "@" can be a container's, and
# GitHub's "owner:repository@commit" is no login.
_LOGIN = re.compile(
    r"(?i)(https?://)[^/?]*@|(?<!github)(://[^/:@\[]*):(?!\d*(?:/|\?\w+=|$))[^@]*(?:@[^/@]*)*(?=@)"
)
_HARMLESS = re.compile(
    r"(?i)(id|file|filename|name|path|part|shard|download|raw|alt|generation|versionId)=[\w./-]*"
)
# These only grant access. A "token" or a "key" may as well be what picks the file.
_SIGNING = re.compile(
    r"(?i)(x-amz-.*|x-goog-.*|signature|sig|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|access_token|api_?key)(=|$)"
)
# So do these beside a signature. Alone, they too may pick the file.
_SIGNATURE = re.compile(r"(?i)(signature|sig)=")
_TERMS = re.compile(r"(?i)(expires|policy|s(v|s|r|rt|p|t|e|i|ip|pr|dd|k[a-z]+))=")
_SHORTEST_SECRET = 4


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(URL.match(os.fspath(path)))


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """A URL or a path up to its query, and the rest."""
    start, query = _QUERY.findall(url)[0] if "?" in url or "#" in url else (url, "")
    return start, query


def renamed(url: str, old: str, new: str) -> str:
    """A URL or a path with another ending, and with the same query."""
    start, query = split_query(url)
    return start.removesuffix(old) + new + query


def shown(url: str | os.PathLike[str]) -> str:
    """A name for a URL that holds no secret, and that outlasts its signature.

    A digest stands for the parameters that we do not know, since they may tell two files apart.
    """
    text = os.fspath(url)
    start, query = split_query(_LOGIN.sub(r"\1\2", text) if "@" in text else text)
    if not query:
        return start
    parts = query[1:].split("&")
    if any(map(_SIGNATURE.match, parts)):
        parts = [part for part in parts if not _TERMS.match(part)]
    kept = list(filter(_HARMLESS.fullmatch, parts))
    if unknown := [part for part in parts if part not in kept and not _SIGNING.match(part)]:
        kept.append(f"...{digest(unknown)}")
    return f"{start}?{'&'.join(kept)}" if kept else start


def scrubbed(message: str, url: str = "", options: object = None) -> str:
    """A client's message, without the secrets of `url`, of `options`, or of any URL in it."""
    message = re.sub(r"(?<=://)[^\s/]*@|(?<=\S)\?[^\s'\"]+", "", message)
    hidden = set(re.split("[/:@?#&=]", url)) - set(re.split("[/:@?#&=]", shown(url)))
    secrets = {*hidden, *map(unquote, hidden), *_words_in(options)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET and not is_url(secret):
            message = message.replace(secret, "***")
    return message


def _words_in(options: object) -> Iterator[str]:
    if isinstance(options, str | bytes):
        yield from os.fsdecode(options).split()
    elif isinstance(options, Mapping | list | tuple):
        for value in options.values() if isinstance(options, Mapping) else options:
            yield from _words_in(value)
