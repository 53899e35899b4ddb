"""Encoded images as pixels. The codecs load on first use."""

from jaxdata.formats.images.pixels import decode_into, decode_rgb

__all__ = ["decode_into", "decode_rgb"]
