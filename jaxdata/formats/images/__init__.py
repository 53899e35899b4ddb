"""Encoded images as pixels. The codecs load on first use."""

from jaxdata.formats.images.decoded import decode_images
from jaxdata.formats.images.pixels import decode_into, decode_rgb

__all__ = ["decode_images", "decode_into", "decode_rgb"]
