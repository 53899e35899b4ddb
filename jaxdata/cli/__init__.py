"""The `jaxdata` command."""

from jaxdata.cli.program import main

__all__ = ["main"]
