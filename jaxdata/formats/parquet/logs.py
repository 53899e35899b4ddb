"""Refuses the folders of Delta, Iceberg and Hudi tables, in which old files lie among live ones."""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

from jaxdata.storage.file import File, StorageOptions, unless_refused
from jaxdata.storage.folder import Folder
from jaxdata.storage.urls import is_url, split_query

# For each kind of table: the folder of its log, and a file in that.
_LOGS = {
    "a Delta": ("_delta_log", re.compile(r"\d+\.(json|checkpoint.*)")),
    "an Iceberg": ("metadata", re.compile(r".*\.metadata\.json(\.gz)?")),
    "a Hudi": (".hoodie", re.compile(r"hoodie\.properties")),
}
# All three put one in the names of their files.
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def refuse_logged_tables(
    shards: Sequence[File], named: Container[str], options: StorageOptions
) -> None:
    """Raises if a folder or a glob has found files of a table that only its log makes sense of.

    Args:
        named: The names of the files and folders that the user spelt out.
    """
    found = [file for file in shards if file.plain_path.rpartition("/")[2] not in named]
    # In a bucket each look costs a request, which other data is spared.
    paths = [f.address for f in found if not is_url(f.path) or _UUID.search(f.plain_path)]
    roots = {root: None for path in paths[:1] + paths[-1:] for root in _roots(path, named, options)}
    for root in roots:
        for kind, (folder, entry) in _LOGS.items():
            with suppress(FileNotFoundError), unless_refused():
                if any(map(entry.fullmatch, (root / folder).files())):
                    raise ValueError(
                        f"{root} is {kind} table. Its files still hold deleted and replaced rows, "
                        f"and jaxdata does not read the log in {folder}/ that tells which. Export "
                        "the table to plain Parquet with its own library. Or pass the list of its "
                        "live files, as deltalake's DeltaTable(path).file_uris() gives, if it has "
                        "no deletion vectors, delete files or merge-on-read logs."
                    )


def _roots(path: str, named: Container[str], options: StorageOptions) -> Iterator[Folder]:
    """The folders above a file that may be its table's. The user may have named one inside that."""
    folder = Folder.at(split_query(path)[0], options).parent
    while folder.name:
        if "=" not in folder.name or folder.name in named:
            yield folder
        if folder.name in named and folder.name != "data" and "=" not in folder.name:
            return
        folder = folder.parent
