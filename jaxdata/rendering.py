"""Users' values as text and HTML, in which nothing can act as markup or as a control code."""

import html
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_CELL_WIDTH = 60
_MOST_VALUES = 6
_LEFT = 'style="text-align:left"'


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, as in "\\x1b"."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, width: int = _CELL_WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def type_of(array: Any) -> str:
    """The dtype and shape of an array or a `jax.ShapeDtypeStruct`, as in "uint8[28, 28, 1]"."""
    return f"{array.dtype}{list(array.shape) or ''}"


def brief(value: Any) -> str:
    """A short line about one value of any size."""
    if isinstance(value, bytes):
        start = repr(bytes(value[:_CELL_WIDTH]))
        return start if len(start) <= _CELL_WIDTH else f"{len(value):,} bytes: {start[:32]}..."
    if isinstance(value, np.ndarray) and value.ndim:
        values = ", ".join(map(brief, value.flat[:_MOST_VALUES]))
        return shortened(f"{type_of(value)} {values}{', ...' * (value.size > _MOST_VALUES)}")
    if isinstance(value, float | np.floating):
        return f"{value:.5g}"
    return shortened(str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(names: Sequence[Any], most: int = 10) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shortened(str(name)) for name in names[:most]) + rest


def text_table(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Lines in which the cells stand below one another."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c + " " * (w - _width(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def html_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join(_html_row("td", row) for row in rows)
    return f"<table><thead>{_html_row('th', header)}</thead><tbody>{body}</tbody></table>"


def html_facts(title: str, facts: Mapping[str, Any]) -> str:
    return html_table([title, ""], facts.items())


def _html_row(tag: str, cells: Sequence[Any]) -> str:
    # Notebooks read "$...$" as mathematics everywhere but in <code>.
    texts = (html.escape(printable(str(cell))) for cell in cells)
    marked = (f"<code>{text}</code>" if "$" in text or "\\" in text else text for text in texts)
    return f"<tr>{''.join(f'<{tag} {_LEFT}>{text}</{tag}>' for text in marked)}</tr>"
