"""`RecordInput`: TensorFlow's op of that name, as a loader."""

from typing import Any

from jaxdata.core.source import source_of, tree_of
from jaxdata.errors import whole_number
from jaxdata.formats.tfrecord import Compression, tfrecord
from jaxdata.loader.loader import Loader
from jaxdata.order.shard_order import file_order
from jaxdata.order.shuffles import ShardShuffle


class RecordInput(Loader):
    """A `Loader` over `tfrecord` with a `ShardShuffle`, under TensorFlow's names and defaults.

    Args:
        file_pattern: The files, as `tfrecord` takes them.
        batch_size: The records of a batch, over all hosts.
        file_random_seed: The loader's `seed`.
        file_shuffle_shift_ratio: The shuffle's `shift_ratio`.
        file_buffer_size: The shuffle's `buffer_size`.
        file_parallelism: The shuffle's `parallelism`.
        compression_type: "GZIP", "ZLIB", or by default whatever each file's content shows.
        features: How to parse the records. Without it, a batch is an array of `bytes`.
        epochs: How many a `for` loop runs. By default it is endless.
        **options: `check_crc`, `counts`, `on_error` and `storage_options` go to `tfrecord`, and the
            rest to `Loader`.
    """

    def __init__(
        self,
        file_pattern: Any,
        *,
        batch_size: int = 32,
        file_random_seed: int = 301,
        file_shuffle_shift_ratio: float = 0.0,
        file_buffer_size: int = 10_000,
        file_parallelism: int = 16,
        compression_type: Compression = None,
        features: Any = None,
        epochs: int | None = None,
        **options: Any,
    ) -> None:
        shuffle = ShardShuffle(
            whole_number("file_buffer_size", file_buffer_size, 1),
            whole_number("file_parallelism", file_parallelism, 1),
            file_shuffle_shift_ratio,
        )
        seed = whole_number("file_random_seed", file_random_seed)
        reading = {name: options.pop(name) for name in _READER_OPTIONS if name in options}
        dataset = tfrecord(file_pattern, features, compression=compression_type, **reading)
        super().__init__(dataset, batch_size, shuffle=shuffle, seed=seed, epochs=epochs, **options)
        self._paths = [file.path for node in tree_of(source_of(dataset)) for file in node.files]

    def files_at(self, epoch: int) -> list[str]:
        """The files in the order that `epoch` deals them to the lanes."""
        plan = self._feed.plan
        order = file_order(
            len(self._paths), plan.seed, whole_number("epoch", epoch), plan.shuffle["shift_ratio"]
        )
        return [self._paths[number] for number in order]


_READER_OPTIONS = ("check_crc", "counts", "on_error", "storage_options")
