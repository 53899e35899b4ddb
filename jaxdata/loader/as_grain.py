"""`as_grain`, which imports grain only when it is called."""

from typing import Any

from jaxdata.errors import import_extra
from jaxdata.loader.loader import Loader


def as_grain(loader: Loader) -> Any:
    """A `grain.IterDataset` of a loader's coming loop, whose iterators have the loader's state.

    Each iterator starts where the loader stands now. None moves the loader, or another iterator.
    It needs the `grain` extra.

    Args:
        loader: The loader, of which each iterator has a copy as `iterator.loader`.

    Examples:
        >>> iterator = iter(jd.as_grain(jd.Loader(np.arange(4), 2, sharding="host")))
        >>> state = iterator.get_state()
        >>> next(iterator).tolist()
        [0, 1]
        >>> iterator.set_state(state)
        >>> [batch.tolist() for batch in iterator]
        [[0, 1], [2, 3]]
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"as_grain takes a Loader, not {type(loader).__name__}. For a dataset, use "
            "grain.MapDataset.source(dataset)."
        )
    import_extra("grain", "grain")
    from jaxdata.loader.grain_dataset import LoaderDataset

    return LoaderDataset(loader)
