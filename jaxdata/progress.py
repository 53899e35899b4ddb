"""Progress bars."""

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

from jaxdata.rendering import in_notebook, printable

Result = TypeVar("Result")

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.1
_LOG_REDRAW_SECONDS = 30.0

_in_logs_too = ContextVar("in_logs_too", default=False)


@contextmanager
def always_shown() -> Iterator[None]:
    """For a command that may run for hours with its output in a log."""
    token = _in_logs_too.set(True)
    try:
        yield
    finally:
        _in_logs_too.reset(token)


def progress_bar(label: str, total: int | None, unit: str, *, requested: bool = False) -> Any:
    """A tqdm bar, drawn on the first host only.

    Unless the user `requested` it, it stays out of logs and of work that ends quickly. It is text
    in a notebook too, where tqdm's own would need ipywidgets.
    """
    # process_index() would start a backend, which a single-host program may not want yet.
    other_host = jax.distributed.is_initialized() and jax.process_index() != 0
    watched = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    return _bar_class()(
        desc=printable(label),
        total=total,
        unit=unit,
        unit_scale=not requested,
        delay=0 if requested else _DELAY_SECONDS,
        leave=requested,
        miniters=1,
        mininterval=_REDRAW_SECONDS if watched else _LOG_REDRAW_SECONDS,
        file=sys.stdout if in_notebook() else sys.stderr,  # a notebook paints stderr red
        disable=other_host or not (watched or requested or _in_logs_too.get()),
    )


def with_progress(
    results: Iterable[Result], label: str, sizes: Sequence[int], unit: str
) -> Iterator[Result]:
    """The results of some tasks, each of which moves a bar on by its size."""
    with progress_bar(label, sum(sizes), unit) as bar:
        for result, size in zip(results, sizes, strict=True):
            bar.update(size)
            yield result


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        # tqdm's monitor thread would outlive the bar, and has nothing to do when miniters is 1.
        monitor_interval = 0

    return Bar
