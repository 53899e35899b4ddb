"""Downloads of the small datasets, checked and cached."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from jaxdata.progress import progress_bar
from jaxdata.storage.cache_folder import cache_folder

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
        if all(self._is_intact(folder / name) for name in names):
            yield [folder / name for name in names]
        elif make_writable(folder):
            yield [self._fetch(folder / name) for name in names]
        else:
            _log.warning(
                "Cannot write to %s, so this download is not kept. "
                "Set JAXDATA_CACHE to a writable folder to keep it.",
                folder,
            )
            with tempfile.TemporaryDirectory() as scratch:
                yield [self._fetch(Path(scratch, name)) for name in names]

    def _is_intact(self, file: Path) -> bool:
        import pooch

        return os.path.isfile(file) and pooch.file_hash(str(file)) == self.checksums[file.name]

    def _fetch(self, file: Path) -> Path:
        import filelock

        with filelock.FileLock(f"{file}.lock"):
            if not self._is_intact(file):
                # A folder of its own, so that what a killed download left is swept away too.
                partial = Path(f"{file}.partial")
                try:
                    self._from_first_good_mirror(file.name, partial)
                    (partial / file.name).replace(file)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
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


def make_writable(folder: Path) -> bool:
    """Makes the folder if need be, and says whether files can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
