"""`as_grain`, which imports grain only when it is called."""

from typing import Any

from jaxdata.errors import import_extra
from jaxdata.loader.loader import Loader


def as_grain(loader: Loader) -> Any:
    """A `grain.IterDataset` of a loader's coming loop, whose iterators have the loader's state.

    Each iterator starts where the loader stands now. None moves the loader, or another iterator.
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"as_grain takes a Loader, not {type(loader).__name__}. For a dataset, use "
            "grain.MapDataset.source(dataset)."
        )
    import_extra("grain", "grain")
    from jaxdata.loader.grain_dataset import LoaderDataset

    return LoaderDataset(loader)
