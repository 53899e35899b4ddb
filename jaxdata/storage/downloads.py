"""Downloads of the small datasets, checked and cached."""

import errno
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxdata.progress import progress_bar
from jaxdata.storage.atomic import NO_ROOM, build_once
from jaxdata.storage.cache_folder import cache_folder
from jaxdata.storage.urls import renamed, scrubbed, shown

_UNWRITABLE = (*NO_ROOM, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_TIMEOUT_SECONDS = 30

_log = logging.getLogger("jaxdata")


@dataclass(frozen=True)
class Download:
    """A dataset's files: the base URLs that have them, and the SHA-256 of each."""

    name: str
    mirrors: Sequence[str]
    checksums: Mapping[str, str]

    @contextmanager
    def fetched(self, *names: str) -> Iterator[list[Path]]:
        """These files on disk, which may be gone after the block."""
        folder = cache_folder() / "downloads" / self.name
        with ExitStack() as stack:
            try:
                files = [self._fetch(folder / name) for name in names]
            except OSError as error:
                if error.errno not in _UNWRITABLE:
                    raise
                _log.warning(
                    "This download is not kept: %s. Set JAXDATA_CACHE to a writable folder with "
                    "room to keep it.",
                    error,
                )
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                files = [self._fetch(Path(scratch, name)) for name in names]
            yield files

    def _is_intact(self, name: str, file: Path) -> bool:
        if not os.path.isfile(file):
            return False
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == self.checksums[name]

    def _fetch(self, file: Path) -> Path:
        build_once(file, partial(self._download, file.name), partial(self._is_intact, file.name))
        return file

    def _download(self, name: str, file: Path) -> None:
        own = os.environ.get("JAXDATA_MIRROR")
        urls = [renamed(own, "/", f"/{self.name}/{name}")] if own else []
        failures = ""
        for url in urls or [mirror + name for mirror in self.mirrors]:
            failure = _save(url, file, name)
            if not failure and self._is_intact(name, file):
                return
            failures += f"  {shown(url)}: {failure or 'its SHA256 is not the published one'}\n"
        raise OSError(
            f"Could not download {name}:\n{failures}Pass a folder that holds the files, "
            f"or set JAXDATA_MIRROR to a URL under which {self.name}/{name} lies."
        )


def _save(url: str, file: Path, label: str) -> str | None:
    """Returns what went wrong, if anything did."""
    import requests

    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
            reply.raise_for_status()
            size = int(reply.headers.get("Content-Length", 0)) or None
            with file.open("wb") as stream, progress_bar(label, size, "B") as bar:
                for piece in reply.iter_content(1 << 16):
                    bar.update(stream.write(piece))
    except (requests.RequestException, ValueError) as error:
        return scrubbed(str(error), url)
    return None
