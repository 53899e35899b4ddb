"""Rows of inputs and targets, cut from tokens that lie end to end."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxdata.core.batches import Batch, examples
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.core.view import Select
from jaxdata.indices import Array, Indices
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.pack.joining import Joining
from jaxdata.views.pack.rules import Windowing

_INT32 = np.iinfo(np.int32)
_NO_TOKEN = -(1 << 40)


@dataclass(frozen=True)
class WindowRule(Windowing):
    eod: int | None

    @cached_property
    def spec(self) -> dict[str, Any]:
        is_marked = self.eod is not None or self.tail == "pad"
        names = ["inputs", "targets"] + ["segment_ids", "positions"] * is_marked
        return dict.fromkeys(names, jax.ShapeDtypeStruct((self.length,), np.int32))

    def batch(self, tokens: Array, counts: Indices) -> Batch:
        """The rows that have `counts` of these tokens each."""
        rows, padding = len(counts), None
        if len(tokens) < rows * (self.length + 1):
            is_token = np.arange(self.length + 1) < counts[:, None]
            given, tokens = tokens, np.zeros(is_token.shape, tokens.dtype)
            tokens[is_token], padding = given, ~is_token[:, 1:]
        windows = tokens.reshape(rows, -1)
        batch = {name: empty((rows, self.length), np.int32) for name in self.spec}
        batch["inputs"][:], batch["targets"][:] = windows[:, :-1], windows[:, 1:]
        if "segment_ids" in batch:
            from jaxdata.formats.tokens.kernels import mark_documents

            eod = _NO_TOKEN if self.eod is None else self.eod
            mark_documents(batch["inputs"], eod, batch["segment_ids"], batch["positions"])
        for column in () if padding is None else batch.values():
            column[padding] = 0
        return batch

    def example(self, tokens: Array) -> Any:
        """The row of one whole window."""
        if "segment_ids" in self.spec:
            return next(examples(self.batch(tokens, np.array([len(tokens)]))))
        return {"inputs": tokens[:-1].astype(np.int32), "targets": tokens[1:].astype(np.int32)}


def first_too_large(tokens: Array) -> int | None:
    """The place of the first token that does not fit an int32."""
    if tokens.itemsize < 4 or np.can_cast(tokens.dtype, np.int32):
        return None
    fits = _INT32.min <= int(tokens.min(initial=0)) <= int(tokens.max(initial=0)) <= _INT32.max
    return None if fits else int(np.argmax(tokens != tokens.astype(np.int32)))


class DocumentWindows(Joining):
    call = "tokens"

    def __init__(self, documents: Source, rule: WindowRule) -> None:
        if (rule.eod or 0) > _INT32.max:
            raise ValueError(f"eod={rule.eod} does not fit an int32.")
        if documents.size and isinstance(spec := documents.spec, dict) and len(spec) > 1:
            if "tokens" not in spec:
                raise ValueError(
                    f'tokens needs a column "tokens", or only one column, not {list(spec)}. '
                    "Choose it with select, or make it with jd.tokenize."
                )
            documents = Select(documents, ["tokens"])
        super().__init__(documents, rule, lambda census: None)
        self.rule = rule
        blank, *others = jax.tree.leaves(self.blanks)
        if others or blank.ndim != 1 or blank.dtype.kind not in "iu":
            raise TypeError(
                "tokens needs documents that are flat sequences of integers, not "
                f"{blank.dtype} with {blank.ndim} axes. Use jd.pack for other sequences."
            )

    def key(self) -> tuple[Any, ...]:
        return "document_windows-1", self.row_key(), self.rule.eod, self.rule.tail

    def read(self, request: Request) -> Batch:
        flats, segments, fills = self.joined(request)
        [tokens] = jax.tree.leaves(flats)
        if (place := first_too_large(tokens)) is not None:
            example = segments.examples[[segments.sizes.cumsum().searchsorted(place, "right")]]
            problem = f"The token {tokens[place]} does not fit an int32."
            raise self.child.error_at(Request.direct(example), 0, problem)
        with request.report.stage("decode"):
            return self.rule.batch(tokens, fills)

    @cached_property
    def spec(self) -> Any:
        return self.rule.spec
