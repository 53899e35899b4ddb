"""Fast, sharded, exactly reproducible data loading for JAX.

A batch depends only on the data, the settings, the seed and the step.
"""

from jaxdata.runtime.collector import uncollected

with uncollected():
    from jaxdata import augment, features
    from jaxdata.core.blame import BadRow, Location
    from jaxdata.core.blocks import Blocks
    from jaxdata.core.request import Request
    from jaxdata.core.source import Source
    from jaxdata.core.view import Route, View
    from jaxdata.display import show
    from jaxdata.errors import DataError
    from jaxdata.formats.array_record import array_record
    from jaxdata.formats.arrays.source import from_arrays
    from jaxdata.formats.audio import decode_audio
    from jaxdata.formats.canned import canned_images
    from jaxdata.formats.cifar import cifar10, cifar100
    from jaxdata.formats.example import infer_features
    from jaxdata.formats.foreign import from_source
    from jaxdata.formats.idx import read_idx
    from jaxdata.formats.image_folder import image_folder
    from jaxdata.formats.images import decode_images, image_sizes
    from jaxdata.formats.loaded import load
    from jaxdata.formats.loose_files import files
    from jaxdata.formats.mnist import fashion_mnist, kmnist, mnist
    from jaxdata.formats.parquet import parquet
    from jaxdata.formats.sharded import ShardedFiles
    from jaxdata.formats.side_by_side import zip as zip  # in __all__, it would hide Python's
    from jaxdata.formats.text import csv, jsonl, text
    from jaxdata.formats.tfds import tfds
    from jaxdata.formats.tfrecord import tfrecord
    from jaxdata.formats.tokenized import tokenize
    from jaxdata.formats.tokens import tokens
    from jaxdata.formats.video import decode_video
    from jaxdata.formats.webdataset import webdataset
    from jaxdata.loader.as_grain import as_grain
    from jaxdata.loader.loader import Loader
    from jaxdata.loader.prefetch import host_shard, prefetch
    from jaxdata.loader.record_input import RecordInput
    from jaxdata.order.shuffles import GlobalShuffle, ShardShuffle, StreamShuffle
    from jaxdata.storage.range_reader import Records
    from jaxdata.views.buckets.source import buckets
    from jaxdata.views.dataset import Dataset, concat
    from jaxdata.views.mix.source import mix
    from jaxdata.views.pack.source import pack
    from jaxdata.views.pad import pad
    from jaxdata.views.sample import sample
    from jaxdata.views.splits import Splits
    from jaxdata.views.windows import windows
    from jaxdata.workers.ray_actors import Ray
    from jaxdata.writers.array_writer import ArrayWriter
    from jaxdata.writers.tfrecord import write_tfrecord

__version__ = "0.3.0"

__all__ = [
    "ArrayWriter",
    "BadRow",
    "Blocks",
    "DataError",
    "Dataset",
    "GlobalShuffle",
    "Loader",
    "Location",
    "Ray",
    "RecordInput",
    "Records",
    "Request",
    "Route",
    "ShardShuffle",
    "ShardedFiles",
    "Source",
    "Splits",
    "StreamShuffle",
    "View",
    "array_record",
    "as_grain",
    "augment",
    "buckets",
    "canned_images",
    "cifar10",
    "cifar100",
    "concat",
    "csv",
    "decode_audio",
    "decode_images",
    "decode_video",
    "fashion_mnist",
    "features",
    "files",
    "from_arrays",
    "from_source",
    "host_shard",
    "image_folder",
    "image_sizes",
    "infer_features",
    "jsonl",
    "kmnist",
    "load",
    "mix",
    "mnist",
    "pack",
    "pad",
    "parquet",
    "prefetch",
    "read_idx",
    "sample",
    "show",
    "text",
    "tfds",
    "tfrecord",
    "tokenize",
    "tokens",
    "webdataset",
    "windows",
    "write_tfrecord",
]
