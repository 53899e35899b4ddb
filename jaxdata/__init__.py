"""Fast, sharded, exactly reproducible data loading for JAX.

A batch depends only on the data, the settings, the seed and the step.
"""

from jaxdata.dataset.arrays import from_arrays
from jaxdata.dataset.base import Dataset
from jaxdata.dataset.blocks import Blocks
from jaxdata.dataset.concat import concat
from jaxdata.dataset.foreign import from_source
from jaxdata.dataset.splits import Splits
from jaxdata.errors import DataError

__all__ = [
    "Blocks",
    "DataError",
    "Dataset",
    "Splits",
    "concat",
    "from_arrays",
    "from_source",
]
