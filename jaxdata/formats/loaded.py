"""`load`: a finished cache, without the dataset that it was made from."""

import os

from jaxdata.formats.foreign import from_source
from jaxdata.storage.file import StorageOptions
from jaxdata.storage.folder import Folder
from jaxdata.views.cache.catalog import Catalog, catalogs_in, is_index
from jaxdata.views.cache.making import PART
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.view import Loaded
from jaxdata.views.dataset import Dataset, SourceDataset


def load(path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> Dataset:
    """A finished cache, opened without its source or its functions.

    Args:
        path: The cache's folder, or the `path` that `cache` was given if that holds no other.
            Where a folder holds the caches of several datasets, the index file of one.
        storage_options: Settings for the file system behind a URL.

    Examples:
        >>> _ = jd.from_arrays({"x": np.arange(3)}).cache("caches", key="v1")
        >>> jd.load("caches/v1").to_numpy()["x"].tolist()
        [0, 1, 2]
    """
    place = Folder.at(path, storage_options)
    if is_index(place.name) and (file := place.parent.file(place.name)):
        return _opened(place.parent, Catalog.read(file))
    own = catalogs_in(place)
    folders = [place] if own else [place / name for name in place.folders()]
    found = {(folder, each.name): each for folder in folders for each in own or catalogs_in(folder)}
    outgrown = {(folder, name) for (folder, _), each in found.items() for name in each.grown_from}
    latest = [key for key in found if key not in outgrown]
    if len(latest) > 1:
        choices = ", ".join(
            f"{f / name} ({found[f, name].rows.sum():,} rows)" for f, name in latest
        )
        raise ValueError(f"{place} holds {len(latest)} caches. Pass one of them: {choices}.")
    if not latest:
        raise FileNotFoundError(_why_none(place, [place, *folders]))
    return _opened(latest[0][0], found[latest[0]])


def _opened(folder: Folder, catalog: Catalog) -> Dataset:
    return SourceDataset(Loaded(PartStore(folder, catalog))) if catalog.names else from_source([])


def _why_none(place: Folder, folders: list[Folder]) -> str:
    for folder in folders:
        if folder.files(PART):
            return f"The cache {folder} is not finished. Run the call that builds it again."
        if folder.file("0.values"):
            return (
                f"The cache {folder} is of jaxdata 0.2.0 or earlier, and has no names for its "
                f'columns. Open it with ds.cache("{folder.parent}", key="{folder.name}").'
            )
    return f"There is no cache in {place}."
