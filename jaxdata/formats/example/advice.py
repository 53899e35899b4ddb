"""Says why a record does not fit a feature, and which feature it would fit."""

import re
from dataclasses import replace

from jaxdata import features as F
from jaxdata.formats.example import codes
from jaxdata.formats.example.columns import FeatureColumn

DTYPES = {codes.BYTES: "bytes", codes.FLOATS: "float32", codes.INTS: "int64"}


def explain(problem: int, column: FeatureColumn | None, cause: int) -> str:
    """The message for a problem that the kernel has found."""
    if problem == codes.UNKNOWN_KEY:
        return "The record has a feature that was not expected."
    if problem == codes.MALFORMED or column is None:
        return (
            "The record is not a well-formed tf.train.Example. "
            "Records of another kind are read as bytes, without features=."
        )
    feature, element = column.feature, column.element
    if problem == codes.MISSING:
        fix = (
            "give it a default="
            if hasattr(feature, "default")
            else f"use {F.VarLen(replace(feature, key=None))}"
        )
        return f"The feature {column.key!r} is absent. If it is optional, {fix}."
    if problem == codes.OTHER_SECTION and column.kind == codes.STEPS:
        return f"The feature {column.key!r} is no feature list. Read it without F.Sequence."
    if problem == codes.OTHER_SECTION:
        fitting = F.Sequence(replace(element, key=None))
        return f"The feature {column.key!r} is a feature list. Use {fitting}."
    if problem == codes.WRONG_KIND:
        return (
            f"The record holds a list of {codes.LIST_NAMES[cause]}, but {feature} reads a list of "
            f"{codes.LIST_NAMES[column.kind]}. {F.VarLen(DTYPES[cause])} reads any such list."
        )
    if problem == codes.WRONG_SIZE:
        needed = column.settings()["itemsize"]
        return (
            f"The value has {cause:,} bytes, but {element} needs {needed:,}. "
            "If sizes vary, put None in the shape. For a PNG or a JPEG, use F.Image."
        )
    if problem == codes.OUT_OF_RANGE:
        return f'The value {cause} does not fit {column.dtype}. Read it as "int64".'
    return f"The list has a length of {cause:,}, {_count_advice(column, cause)}"


def _count_advice(column: FeatureColumn, count: int) -> str:
    feature = column.feature
    if column.repeated and not count % column.group:
        if column.repeated.max_len:
            longer = replace(column.repeated, max_len=count // column.group)
            return f'too long for {feature}. Use {longer}, or overlong="truncate".'
        return f"which for {feature} is over the limit of 4 GiB a row."
    element = column.element
    any_length = F.VarLen(element.dtype if isinstance(element, F.Fixed) else "bytes")
    return f"which does not fit {feature}. Use {any_length} if lengths vary."


def is_misspelling(key: str, stored: str) -> bool:
    """Whether they differ by case, punctuation, or a letter more or less, or two that are swapped.

    One letter or digit for another does not count: "xmin" and "image_1" have such siblings.
    """
    short, long = sorted((re.sub(r"[\W_]", "", each).casefold() for each in (key, stored)), key=len)
    letters = [at for at, letter in enumerate(long) if letter.isalpha()]
    dropped = [long[:at] + long[at + 1 :] for at in letters]
    swapped = [long[:at] + long[at : at + 2][::-1] + long[at + 2 :] for at in letters]
    return short in (long, *dropped, *swapped)
