"""Runs a command. All that it prints passes through here."""

import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

from jaxdata.cli.arguments import parser
from jaxdata.cli.finding import find, with_token_settings
from jaxdata.cli.index import index
from jaxdata.cli.report import in_flags
from jaxdata.formats.registry import FORMATS
from jaxdata.rendering import printable

_BAD_DATA, _ERROR, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `jaxdata` command, and returns its exit status."""
    log, handler = logging.getLogger("jaxdata"), _Warnings()
    log.addHandler(handler)
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python flushes stdout once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        _complain(f"error: {in_flags(_explanation(error))}")
        return _ERROR
    finally:
        log.removeHandler(handler)


def _run(argv: Sequence[str] | None) -> int:
    arguments = parser().parse_args(argv)
    format = arguments.format or ("tokens" if arguments.dtype else None)
    target = find(arguments.paths, FORMATS[format] if format else None, arguments.storage_options)
    if target.format.takes("dtype") and arguments.run is not index:
        target = with_token_settings(target, arguments.dtype, arguments.length)
    report = arguments.run(target.with_options(arguments.options or {}), arguments)
    _write(
        json.dumps(report.facts, indent=2).split("\n") if arguments.json else report.lines,
        sys.stdout,
    )
    return _BAD_DATA if report.bad_data else 0


def _explanation(error: Exception) -> str:
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _complain(f"{record.levelname.lower()}: {record.getMessage()}")


def _complain(message: str) -> None:
    _write(["jaxdata: " + re.sub(r"\n *", " ", message)], sys.stderr)


def _write(lines: Sequence[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)
