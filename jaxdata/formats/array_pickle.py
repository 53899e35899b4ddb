"""Loads pickles of plain values and integer arrays, and runs nothing that a pickle names."""

import io
import pickle
from typing import Any

import numpy as np

from jaxdata.indices import Array


def load_dict(data: bytes) -> dict[str, Any]:
    """The dict in a pickle from Python 2 or 3, with text keys. Raises ValueError on all else."""
    import pickletools

    try:
        # The unpickler trusts lengths and memo numbers, and allocates what they say.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError(f"its memo number {argument} is absurd")
        loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        return {
            text(key): value.array if isinstance(value, _Array) else value
            for key, value in loaded.items()
        }
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(str(error)) from error


def text(value: Any) -> str:
    """A string that Python 2 may have pickled."""
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


# numpy trusts pickled state too, and a bad one can crash it. So these stand in for its classes.
class _Dtype:
    def __init__(self, code: Any, *_: Any) -> None:
        self.code = text(code)
        if self.code not in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"):
            raise ValueError(f"it holds an array of {self.code}, not of integers")

    def __setstate__(self, state: Any) -> None:
        self.dtype = np.dtype(self.code).newbyteorder(">" if text(state[1]) == ">" else "<")


class _Array:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran_order, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if fortran_order else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> Array:
    array: Array = np.frombuffer(data, dtype.dtype).reshape(shape, order=order)
    return array


_ADMITTED = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda value, _: value.encode("latin-1"),  # how protocol 2 spells bytes
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _ADMITTED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if stand_in is None:
            raise ValueError(f"it asks for {module}.{name}, and only numpy arrays are admitted")
        # A wrapper, because a pickle can set attributes on whatever it is given here.
        return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]
