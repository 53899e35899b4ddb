"""The command line's grammar."""

import json
import math
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any, NoReturn

from jaxdata.cli.bench import bench
from jaxdata.cli.finding import ROW_TOKENS
from jaxdata.cli.index import index
from jaxdata.cli.inspect import inspect
from jaxdata.cli.tokenize import tokenize
from jaxdata.cli.verify import verify
from jaxdata.formats.registry import FORMATS
from jaxdata.storage.urls import scrubbed


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r'\{\s*".*', "{...}", scrubbed(message))  # mistyped --storage-options
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parser() -> ArgumentParser:
    program = _Parser(
        prog="jaxdata",
        description="Looks at data files, and at how fast they load.",
        epilog="The exit status is 0 for success, 1 if problems in the data are listed, and 2 "
        "for an error.",
    )
    commands = program.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., Any], purpose: str) -> Callable[..., Any]:
        own = commands.add_parser(
            run.__name__, help=purpose, description=f"{purpose.capitalize()}."
        )
        own.set_defaults(run=run)
        _add_shared(own)
        return own.add_argument

    option = command(inspect, "show the format, counts, sizes, records, and the code to read them")
    option("--rows", type=_at_least(0), default=2, help="records to show (default: 2)")

    purpose = "write a manifest and indexes, so that other machines open the data at once"
    _add_workers(command(index, purpose))

    option = command(tokenize, "turn texts into a cache of tokens, which jd.load opens")
    option("--tokenizer", required=True, help="a tokenizer.json, or a name on the Hugging Face Hub")
    option("--out", required=True, metavar="PATH", help="the folder or bucket for the cache")
    option("--key", help="the name of the cache's folder in PATH (default: a digest)")
    option("--column", default="text", help="the column of text (default: text)")
    option("--eod", type=_at_least(0), help="the id of a token to put after each text")
    option("--out-options", type=_json_object, metavar="JSON", help="--storage-options for PATH")
    _add_workers(option)

    option = command(verify, "check every record, and list the bad ones")
    option("--raw", action="store_true", help="do not decode images, sound or video")
    option("--limit", type=_at_least(1), default=1000, help="problems to stop at (default: 1000)")

    option = command(bench, "measure how fast this machine loads the data, and what limits it")
    option("--seconds", type=_at_least(0.0), default=5.0, help="how long to run (default: 5)")
    option("--batch-size", type=_at_least(1), help="rows a batch (default: 256; video: 32)")
    option("--threads", type=_at_least(0), help="threads that read (default: up to one a core)")
    option("--no-shuffle", action="store_true", help="read in order")
    option("--columns", help="load only these columns, joined by commas")
    option("--image-size", type=_at_least(1), default=224, help="a crop's side (default: 224)")
    option("--frames", type=_at_least(1), default=8, help="a video clip's frames (default: 8)")
    option(
        "--sound-seconds",
        type=_at_least(0.001),
        default=10.0,
        help="a sound's length (default: 10)",
    )
    option("--raw", action="store_true", help="do not parse Examples or decode media")
    option("--step-ms", type=_at_least(0.0), default=0.0, help="a training step's time to sleep")
    return program


def _add_workers(option: Callable[..., Any]) -> None:
    option("--processes", type=_at_least(0), default=0, metavar="N", help="workers on this machine")
    option("--ray", type=_at_least(0), default=0, metavar="N", help="workers on a Ray cluster")


def _add_shared(command: ArgumentParser) -> None:
    command.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, folder, URL, glob, name@128 or {000..127}"
    )
    option = command.add_argument_group("options of every command").add_argument
    option("--json", action="store_true", help="print one JSON object")
    option("--split", help="the one split to use, where there are several")
    option(
        "--format",
        choices=list(FORMATS),
        metavar="FORMAT",
        help=f"one of {', '.join(FORMATS)} (default: told from the content)",
    )
    option("--dtype", help="the type of the tokens in files with no header, such as uint16")
    option(
        "--length", type=_at_least(1), help=f"tokens a row (default: a document, or {ROW_TOKENS})"
    )
    option(
        "--options",
        type=_json_object,
        metavar="JSON",
        help="""more arguments for the reader, such as '{"skip_rows": 2}'""",
    )
    option(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help="""fsspec's settings for a URL, such as '{"anon": true}'""",
    )


def _at_least(minimum: float) -> Callable[[str], float]:
    """Parses a number of the same type as `minimum`."""

    def number(text: str) -> float:
        value = type(minimum)(text)
        if not minimum <= value < math.inf:
            raise ArgumentTypeError(f"must be at least {minimum:g} and finite, not {text}")
        return value

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(**json.loads(text))
    except (ValueError, TypeError):
        # The text may hold a secret, so it is not repeated.
        raise ArgumentTypeError("""must be a JSON object, such as '{"anon": true}'""") from None
