"""Downloads of the small datasets, checked and cached."""

import errno
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from jaxdata.progress import progress_bar
from jaxdata.storage.atomic import NO_ROOM, staging
from jaxdata.storage.cache_folder import cache_folder

_UNWRITABLE = (*NO_ROOM, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)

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

    def _is_intact(self, file: Path) -> bool:
        import pooch

        return os.path.isfile(file) and pooch.file_hash(str(file)) == self.checksums[file.name]

    def _fetch(self, file: Path) -> Path:
        import filelock

        if self._is_intact(file):
            return file
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{file}.lock"):
            if not self._is_intact(file):
                with staging(file) as folder:
                    self._from_first_good_mirror(file.name, folder)
                    (folder / file.name).replace(file)
        return file

    def _from_first_good_mirror(self, name: str, folder: Path) -> None:
        import pooch
        from requests import RequestException

        own = os.environ.get("JAXDATA_MIRROR")
        failures = []
        for mirror in [f"{own.rstrip('/')}/{self.name}/"] if own else self.mirrors:
            # pooch sets the true total, but ignores a bar that starts without one.
            with closing(progress_bar(name, 1, "B")) as bar:
                downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16)
                try:
                    pooch.retrieve(
                        mirror + name, self.checksums[name], name, folder, downloader=downloader
                    )
                    return
                except (RequestException, ValueError) as error:
                    failures.append(f"  {mirror}{name}: {error}\n")
        raise OSError(
            f"Could not download {name}:\n{''.join(failures)}Pass a folder that holds the files, "
            f"or set JAXDATA_MIRROR to a URL under which {self.name}/{name} lies."
        )
