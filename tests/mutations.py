"""Seeded damage to valid inputs, and the loop that every fuzz test runs in.

The tests try a small share of their inputs. scripts/fuzz.py sets the variables that are read here.
"""

import contextlib
import faulthandler
import itertools
import json
import logging
import os
import random
import re
import signal
import sys
import traceback
import warnings

from numba.core import event

import jaxdata as jd

_SCALE = float(os.environ.get("JAXDATA_FUZZ_SCALE", 0.003))
_SEED = os.environ.get("JAXDATA_FUZZ_SEED", "0")
# For one input. 0 is no limit.
_SECONDS = float(os.environ.get("JAXDATA_FUZZ_SECONDS", 0))
_FEWEST_INPUTS = 60

_WORDS = (
    *(b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"77777777"),
    *(b"\xff" * 9 + b"\x01", b"\0", b"\1", b"\x80", b"\xff", b"0", b"9", b"-"),
)
JUNK = (None, True, -1, 0, 1, 7, 2**40, 2**70, 1e99, "", "7", "object", [], [None] * 2, [1], {})

_times = itertools.count(1)


def fuzz(attempt, count, refusal=None, some_are_read=False):
    """Calls `attempt(rng)` for each input, of `count` at full scale. Returns how many it refused.

    `attempt` makes one damaged input, reads it, and checks what it got. It may raise a `DataError`
    that names a file, or another of our errors if that matches the pattern `refusal`.
    """
    count = max(round(count * _SCALE), _FEWEST_INPUTS)
    refused, faults = 0, {}
    with _quiet(), _alarm():
        for number in range(count):
            signal.setitimer(signal.ITIMER_REAL, _SECONDS)
            try:
                attempt(random.Random(f"{_SEED} {number}"))
            except Exception as error:
                if _is_clear(error, refusal):
                    refused += 1
                    continue
                error.add_note(f"On input {number} of seed {_SEED}.")
                *_, (frame, line) = traceback.walk_tb(error.__traceback__)
                faults.setdefault((type(error), frame.f_code, line), error)
    print(json.dumps({"inputs": count, "refused": refused}))
    if faults:
        raise ExceptionGroup("The first fault of each kind", list(faults.values()))
    assert refused < count or not some_are_read, "Every input was refused, so no row was checked."
    return refused


def _is_clear(error, refusal):
    if isinstance(error, jd.DataError) and error.file:
        return True
    is_ours = type(error) in (jd.DataError, ValueError, KeyError, FileNotFoundError)
    return is_ours and refusal and re.search(refusal, str(error))


@contextlib.contextmanager
def _quiet():
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Compiling(event.Listener):
    """Stops the clock while numba compiles."""

    def on_start(self, _):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def on_end(self, _):
        pass


@contextlib.contextmanager
def _alarm():
    """Has the timer print the stack and end the process: a kernel cannot be interrupted."""
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    try:
        with event.install_listener("numba:compile", _Compiling()):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.unregister(signal.SIGALRM)


def mutated(content, rng, focus=None, words=(), in_place=False):
    """A copy that differs, mostly at offsets in `focus`. `words` mean something in the format."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 4])):
        near = focus is not None and rng.random() < 0.8
        at = int(rng.choice(focus)) if near else rng.randrange(len(content) + 1)
        size = rng.randint(1, 16)
        match rng.randrange(3 * in_place, 16):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = rng.randbytes(size)
            case 3:
                piece = content[rng.randrange(len(content) + 1) :][:size]
                data[at : at + len(piece)] = piece
            case 4 | 5 | 6 | 7:
                word = rng.choice(words if words and rng.random() < 0.6 else _WORDS)
                data[at : at + len(word)] = word
            case 8 | 9 | 10 | 11:
                data[at : at + 1] = bytes(b ^ 1 << rng.randrange(8) for b in data[at : at + 1])
            case _:
                data[at : at + 1] = rng.randbytes(1)
    data = bytes(data[: len(content)] if in_place else data)
    return mutated(content, rng, focus, words, in_place) if data == content else data


def mutated_tree(node, rng, junk=JUNK):
    """A copy of a JSON value that has junk, a nearby number or nothing in one place."""
    if not (isinstance(node, dict | list) and node) or rng.random() < 0.05:
        if isinstance(node, int) and rng.random() < 0.5:
            return node + rng.choice([-1, 1]) * rng.randint(1, 1 << rng.randrange(12))
        return rng.choice([each for each in junk if repr(each) != repr(node)])
    node = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = mutated_tree(node[key], rng, junk)
    if rng.random() < 0.05:
        del node[key]
    return node


def rewrite(path, content):
    """Gives a file new content, and a time that it has not had, however coarse the clock."""
    path.unlink(missing_ok=True)  # ext4 flushes a file that is overwritten
    path.write_bytes(content)
    os.utime(path, (0, next(_times)))
    return path
