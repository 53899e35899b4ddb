"""How to read the features of `tf.train.Example` and `SequenceExample` records.

    from jaxdata import features as F
    jd.tfrecord(files, features={"image": F.Raw((28, 28), "uint8"), "label": F.Fixed((), "int32")})

A column reads the key of its own name, unless its feature names another with `key=`. The names in
nested dicts join with "/".
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxdata.errors import one_of, whole_number

__all__ = ["Bytes", "Feature", "Fixed", "Image", "Raw", "Sequence", "VarLen", "as_source"]

# The most that one column of one record may hold once decoded.
MOST_VALUE_BYTES = 4 << 30


@dataclass(frozen=True, eq=False, repr=False)
class Feature:
    """The base of all features. Its `repr` is the call that makes it."""

    key: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | None):
            raise TypeError(f"key must be a string, not {self.key!r}.")

    def _settle(self, **values: Any) -> None:
        vars(self).update(values)

    def __repr__(self) -> str:
        arguments = []
        for setting in sorted(dataclasses.fields(self), key=lambda setting: bool(setting.kw_only)):
            text = _literal(getattr(self, setting.name))
            if setting.default is dataclasses.MISSING:
                arguments.append(text)
            elif text != _literal(setting.default):
                arguments.append(f"{setting.name}={text}")
        return f"F.{type(self).__name__}({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


Features: TypeAlias = Mapping[str, "Feature | Features"]


@dataclass(frozen=True, eq=False, repr=False)
class Fixed(Feature):
    """A list of a known size: an int64 list for an integer or bool `dtype`, else a float list.

    Args:
        shape: The shape of one row, which is `()` for a single number.
        dtype: The dtype of the column.
        default: What stands in where the feature is absent. It broadcasts to `shape`.
        key: The feature's name in the records, if that is not the column's.

    Examples:
        >>> from jaxdata import features as F
        >>> _ = jd.write_tfrecord(jd.from_arrays({"label": [3, 5]}), "a.tfrecord")
        >>> features = {"y": F.Fixed((), "int32", key="label"), "w": F.Fixed((), "float32", 1)}
        >>> rows = jd.tfrecord("a.tfrecord*", features=features).to_numpy()
        >>> rows["y"].tolist(), rows["w"].tolist()
        ([3, 5], [1.0, 1.0])
    """

    shape: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype = _dtype(self.dtype).newbyteorder("=")
        if dtype.kind == "c":
            raise TypeError(f"An Example has no lists of {dtype}. F.Raw reads them from bytes.")
        shape = _shape(self.shape, dtype, "Use F.VarLen for a list whose length varies.")
        self._settle(
            shape=shape, dtype=dtype, default=_filler("default", self.default, dtype, shape)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Raw(Feature):
    """One bytes value that holds an array, as `array.tobytes()` gives it.

    Args:
        shape: The array's shape. One size may be `None`, which makes the column ragged.
        dtype: The dtype in which it was stored.
        default: What stands in where the feature is absent. It broadcasts to `shape`.
        compression: "zlib" inflates the value first.
        key: The feature's name in the records, if that is not the column's.
    """

    shape: Any
    dtype: Any
    default: Any = None
    compression: Literal["zlib"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("compression", self.compression, None, "zlib")
        dtype = _dtype(self.dtype)
        shape = _shape(self.shape, dtype, "Only one size may be unknown.", unknowns=1)
        if None in shape and (self.default is not None or 0 in shape):
            raise ValueError(f"The ragged shape {shape} can have no default, and no size of 0.")
        self._settle(
            shape=shape, dtype=dtype, default=_filler("default", self.default, dtype, shape)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Bytes(Feature):
    """One bytes value, as `bytes`.

    Args:
        default: What stands in where the feature is absent.
        key: The feature's name in the records, if that is not the column's.
    """

    default: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.default, bytes | str | None):
            raise TypeError(f'The default of F.Bytes must be bytes, as b"", not {self.default!r}.')
        if isinstance(self.default, str):
            self._settle(default=self.default.encode())


@dataclass(frozen=True, eq=False, repr=False)
class Image(Feature):
    """One encoded image of a known (height, width, channels), as pixels.

    Args:
        shape: Its height, width and channels. With one channel, a palette image gives its indices.
        dtype: "uint8", or else "uint16", "int32" or "float32" for images such as depth maps.
        key: The feature's name in the records, if that is not the column's.
    """

    shape: Any
    dtype: Any = "uint8"

    def __post_init__(self) -> None:
        super().__post_init__()
        advice = "Read images of varying size with F.Bytes(), and then use jd.decode_images."
        dtype = _dtype(self.dtype).newbyteorder("=")
        one_of("The dtype of F.Image", dtype.name, "uint8", "uint16", "int32", "float32")
        shape = _shape(self.shape, dtype, advice)
        channels = (1, 3, 4) if dtype == np.uint8 else (1, 2, 3, 4)
        if len(shape) != 3 or 0 in shape or shape[2] not in channels:
            raise ValueError(f"F.Image needs (height, width, 1, 3 or 4 channels), not {shape}.")
        self._settle(shape=shape, dtype=dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Repeated(Feature):
    """What `VarLen` and `Sequence` have in common: any number of elements."""

    dtype: Any
    max_len: int | None = None
    pad: Any = field(default=0, kw_only=True)
    overlong: Literal["error", "truncate"] = field(default="error", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("overlong", self.overlong, "error", "truncate")
        if not isinstance(self.dtype, Feature):
            is_bytes = self.dtype is bytes or (
                isinstance(self.dtype, str) and self.dtype == "bytes"
            )
            self._settle(dtype="bytes" if is_bytes else _dtype(self.dtype).newbyteorder("="))
        if self.element.key is not None:
            raise ValueError(f"Give key= to F.{type(self).__name__}, not to {self.element}.")
        shape, dtype = row_type(self.element)
        if self.max_len is None:
            if self.overlong != "error" or np.any(np.asarray(self.pad) != 0):
                raise ValueError(f"pad= and overlong= need a max_len=, in {self}.")
        elif dtype.hasobject:
            raise ValueError(f"{self.element} has no fixed size to pad. Leave out max_len.")
        else:
            self._settle(max_len=whole_number("max_len", self.max_len, 1))
            self._settle(pad=_filler("pad", self.pad, dtype, ()))
            _shape((self.max_len, *shape), dtype, "")

    @property
    def element(self) -> Feature:
        """The feature that reads one element."""
        if isinstance(self.dtype, Feature):
            return self.dtype
        return Bytes() if isinstance(self.dtype, str) else Fixed((), self.dtype)


class VarLen(Repeated):
    """A list of any length. An absent feature is an empty list.

    Args:
        dtype: A dtype, "bytes", or the feature for one element, such as `Fixed((4,), "float32")`.
        max_len: Pads each row to this, and adds the column "<name>_length". Without it, rows are
            ragged.
        pad: What rows are filled up with.
        overlong: Whether a row over `max_len` is an "error", or is cut with "truncate".
        key: The feature's name in the records, if that is not the column's.

    Examples:
        >>> from jaxdata import features as F
        >>> _ = jd.write_tfrecord(jd.from_arrays({"ids": [[1, 2], [3]]}), "a.tfrecord")
        >>> rows = jd.tfrecord("a.tfrecord*", features={"ids": F.VarLen("int32", 3)}).to_numpy()
        >>> rows["ids"].tolist(), rows["ids_length"].tolist()
        ([[1, 2, 0], [3, 0, 0]], [2, 1])
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        element = self.element
        if isinstance(element, Repeated):
            raise TypeError(f"A list cannot hold {element}. A feature list can: use F.Sequence.")
        if getattr(element, "default", None) is not None or 0 in row_type(element)[0]:
            raise ValueError(f"An element of a list has no default and no size of 0: {element}.")


class Sequence(Repeated):
    """A feature list of a `SequenceExample`, with one element a step.

    Args:
        dtype: A dtype, "bytes", or the feature for one step, which may be a `VarLen` or have a
            default.
        max_len: Pads each row to this, and adds the column "<name>_length". Without it, rows are
            ragged.
        pad: What rows are filled up with.
        overlong: Whether a row over `max_len` is an "error", or is cut with "truncate".
        key: The feature's name in the records, if that is not the column's.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.element, Sequence):
            raise TypeError("A feature list cannot hold another. Use F.Sequence(F.VarLen(...)).")


def row_type(feature: Feature) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of one row of a feature's column."""
    if isinstance(feature, Image):
        return feature.shape, feature.dtype
    if isinstance(feature, Fixed | Raw) and None not in feature.shape:
        return feature.shape, feature.dtype.newbyteorder("=")
    if isinstance(feature, Repeated) and feature.max_len is not None:
        shape, dtype = row_type(feature.element)
        return (feature.max_len, *shape), dtype
    return (), np.dtype(object)


def settings_of(feature: Feature) -> tuple[str, dict[str, object]]:
    """A feature's public name and all its arguments, as plain values."""
    arguments = {each.name: getattr(feature, each.name) for each in dataclasses.fields(feature)}
    inner = {name: settings_of(v) for name, v in arguments.items() if isinstance(v, Feature)}
    return type(feature).__name__, arguments | inner


def as_source(features: Features) -> str:
    """A features dict as Python source, ready to paste.

    Args:
        features: Features by name, such as those that `jd.infer_features` gives.
    """
    lines = ["{"]
    for name, feature in features.items():
        text = as_source(feature) if isinstance(feature, Mapping) else repr(feature)
        lines += [f"    {line}" for line in f"{_literal(name)}: {text},".split("\n")]
    return "\n".join([*lines, "}"])


def _literal(value: Any) -> str:
    if isinstance(value, np.dtype):
        value = value.name if value.isnative else value.str
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def _dtype(value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(object if value is None else value)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
        raise TypeError(
            f'dtype must be a number type, such as "int32", not {value!r}. '
            'Read strings with F.Bytes() or F.VarLen("bytes").'
        )
    return dtype


def _shape(value: Any, dtype: np.dtype[Any], advice: str, unknowns: int = 0) -> tuple[Any, ...]:
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    shape = tuple(None if n in (None, -1) else whole_number("A size in shape", n) for n in given)
    if shape.count(None) > unknowns:
        raise ValueError(f"The shape {value} is not fixed. {advice}")
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MOST_VALUE_BYTES:
        raise ValueError(f"The shape {value} of {dtype} is over the limit of 4 GiB a row.")
    return shape


def _filler(name: str, value: Any, dtype: np.dtype[Any], shape: Any) -> NDArray[Any] | None:
    if value is None and name == "default":
        return None
    try:
        given = np.asarray(value)
        np.broadcast_to(given, shape)
        with np.errstate(over="raise", invalid="raise"):
            filler = given.astype(dtype)
        if given.dtype.kind in "OSU" or (dtype.kind in "biu" and np.any(filler != given)):
            raise ValueError
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError(f"{name}={value!r} does not fit {dtype} of shape {shape}.") from None
    return filler
