"""Encoded images as pixels. The codecs load on first use."""

from jaxdata.formats.images.decoding import decode_images
from jaxdata.formats.images.sizes import image_sizes
from jaxdata.formats.images.whole import decode_into, decode_rgb

__all__ = ["decode_images", "decode_into", "decode_rgb", "image_sizes"]
