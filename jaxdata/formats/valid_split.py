"""Sets a part of a small dataset's training split aside."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real

from jaxdata.errors import whole_number
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits


def with_valid(
    openers: Mapping[str, Callable[[], Dataset]], missing: Mapping[str, str], valid: float
) -> Splits:
    """Splits in which `valid` rows of the training split, or that fraction, are set aside."""
    is_fraction = isinstance(valid, Real) and 0 < valid < 1
    if not is_fraction and valid != 0:
        whole_number("valid, unless a fraction between 0 and 1,", valid)
    if not valid:
        return Splits(openers, {"valid": "Pass valid=0.1 to take one from train.", **missing})
    if "valid" in openers:
        raise ValueError(f"These files have their own valid split, so leave out valid={valid}.")
    if "train" not in openers:
        raise ValueError(f"valid={valid} takes rows from the train split. {missing['train']}")
    part = partial(_part_of_train, Splits(openers), valid)
    others = {name: opener for name, opener in openers.items() if name != "train"}
    return Splits({"train": partial(part, 0), "valid": partial(part, 1), **others}, missing)


def _part_of_train(whole: Splits, valid: float, number: int) -> Dataset:
    size = len(whole.train)
    count = round(valid * size) if valid < 1 else valid
    if not 0 < count < size:
        raise ValueError(f"valid={valid} leaves a split empty: train has {size:,} examples.")
    return whole.train.split([size - count, count])[number]
