"""The rows that a predicate accepts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.examples import examples_in
from jaxdata.core.one_pass import check_fixed, one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import View
from jaxdata.views.maps import for_examples
from jaxdata.views.subset import Subset
from jaxdata.workers.base import Workers


def filtered(source: Source, predicate: Callable[[Any], Any], workers: Workers | None) -> Source:
    """Reads all of `source` now, and returns the subset that `predicate` accepts."""
    if not callable(predicate):
        raise TypeError(f"filter needs a function, not {predicate!r}.")
    check_fixed(source, "filter")
    answers = one_pass(
        _Answers(for_examples(source), predicate), "Filtering", "filter", workers=workers
    )
    kept = [request.indices[accepted] for request, accepted in answers]
    return Subset(source, np.concatenate([np.zeros(0, np.int64), *kept]))


class _Answers(View):
    runs_user_code = True

    def __init__(self, child: Source, predicate: Callable[[Any], Any]) -> None:
        super().__init__([child])
        self.predicate = predicate

    def key(self) -> tuple[Any, ...]:
        return "answers-1", self.predicate

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        answers = [self.predicate(example) for example in examples_in(batches[0])]
        for index, answer in zip(request.indices.tolist(), answers, strict=True):
            # A mapping or an array is a map's result or a slip, and would count as true.
            if isinstance(answer, Mapping) or getattr(answer, "shape", ()) != ():
                raise TypeError(
                    f"The predicate must return one truth value, but for example {index} it "
                    f"returned {answer!r}. Reduce an array with .any() or .all()."
                )
        return np.fromiter(map(bool, answers), bool)
