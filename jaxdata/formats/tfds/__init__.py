"""Datasets that TensorFlow Datasets has prepared, read without it."""

from jaxdata.formats.tfds.folder import tfds

__all__ = ["tfds"]
