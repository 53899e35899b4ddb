"""The rows that a predicate accepts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, examples
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.indices import Indices
from jaxdata.views.subset import Subset


def filtered(source: Source, predicate: Callable[[Any], Any]) -> Source:
    """Reads all of `source` now, and returns the subset that `predicate` accepts."""
    if not callable(predicate):
        raise TypeError(f"filter needs a function, not {predicate!r}.")
    check_fixed(source, "filter")

    def accepted(request: Request, batch: Batch) -> Indices:
        answers = [predicate(example) for example in examples(batch)]
        for index, answer in zip(request.indices.tolist(), answers, strict=True):
            # A mapping or an array is a map's result or a slip, and would count as true.
            if isinstance(answer, dict) or getattr(answer, "shape", ()) != ():
                raise TypeError(
                    f"The predicate must return one truth value, but for example {index} it "
                    f"returned {answer!r}. Reduce an array with .any() or .all()."
                )
        return request.indices.compress(np.fromiter(map(bool, answers), bool))

    kept = [np.zeros(0, np.int64), *one_pass(source, "Filtering", accepted)]
    return Subset(source, np.concatenate(kept))
