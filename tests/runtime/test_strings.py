import ctypes
import runpy
import sys

import numpy as np
import pytest

from jaxdata.runtime import strings
from jaxdata.runtime.strings import strings_at


def spans_of(values):
    return np.array([[np.frombuffer(each, np.uint8).ctypes.data, len(each)] for each in values])


@pytest.mark.parametrize("longest", [9, 700])
def test_strings_are_those_that_python_makes(longest):
    texts = ["\0x" * (n // 2) + end for n in range(longest) for end in ("", "y", "é", "猫", "😀")]
    spans = spans_of(values := [text.encode() for text in texts])
    spans[3, 1], texts[3] = -1, None
    found = strings_at(spans).tolist()
    assert found == texts
    assert [*map(hash, found)] == [*map(hash, texts)]
    assert sys.getrefcount(found[-5]) == sys.getrefcount(values[-5])


@pytest.mark.parametrize("bad", [b"\xff", b"\xed\xa0\x80", b"\xc3"])
def test_what_is_not_utf8_gives_none(bad):
    values = [b"x" * 300, b"x" * 300 + bad]
    assert strings_at(spans_of(values)) is None


def test_characters_are_found_whatever_an_extension_did_to_the_empty_text():
    if widen := getattr(ctypes.pythonapi, "PyUnicode_AsUnicode", None):  # until Python 3.11
        widen(ctypes.py_object(""))
    header, text = runpy.run_path(strings.__file__)["_HEADER"], b"some text".decode()
    assert ctypes.string_at(id(text) + header) == b"some text"
