"""Examples as a grid of pictures or as a table."""

from jaxdata.display.output import show

__all__ = ["show"]
