"""Finds the splits of a small dataset, and sets a part of the training split aside."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path

from jaxdata.errors import whole_number
from jaxdata.views.dataset import Dataset
from jaxdata.views.splits import Splits


def splits_in(
    places: Sequence[Path],
    archives: Iterable[Path],
    files: Mapping[str, Sequence[str]],
    read: Callable[[Path, str], Dataset],
    valid: float,
) -> Splits | None:
    """The splits in the first place that has any of their `files`, or else in the first archive."""
    for place in places:
        if present := [s for s in files if any((place / name).is_file() for name in files[s])]:
            missing = {split: f"{place} has no {names[0]}." for split, names in files.items()}
            return with_valid(partial(read, place), present, valid, missing)
    for archive in filter(Path.is_file, archives):
        return with_valid(partial(read, archive), files, valid, {})
    return None


def with_valid(
    read: Callable[[str], Dataset], names: Iterable[str], valid: float, missing: Mapping[str, str]
) -> Splits:
    """Splits in which `valid` rows of the training split, or that fraction, are set aside."""
    openers = {name: partial(read, name) for name in names}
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
