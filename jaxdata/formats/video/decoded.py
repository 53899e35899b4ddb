"""The view that turns a column of video files into clips."""

from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from jaxdata.core.batches import Batch
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.errors import import_extra, one_of, sides_of, whole_number
from jaxdata.formats.images.columns import with_node
from jaxdata.formats.images.crops import RandomCrop
from jaxdata.formats.images.outputs import RATIO, SCALE, Output, outputs_of
from jaxdata.formats.media import MediaView
from jaxdata.runtime.buffers import empty
from jaxdata.runtime.lazy import cached_property
from jaxdata.views.dataset import Dataset
from jaxdata.views.substitute import OnError


def decode_video(
    dataset: Dataset,
    frames: int,
    size: int | tuple[int, int],
    *,
    stride: int = 1,
    crop: Literal["center", "random"] | None = "center",
    flip: bool = False,
    column: str = "video",
    fraction: float = 1.0,
    scale: tuple[float, float] = SCALE,
    ratio: tuple[float, float] = RATIO,
    on_error: OnError = "raise",
) -> Dataset:
    """The dataset with a column of videos turned into clips: uint8 (frames, height, width, 3).

    It takes H.264, HEVC, VP9 and AV1, in MP4, MOV, WebM or MKV, and needs the extra `video`. The
    frames are upright RGB. A video that is too short for the clip repeats its last frame.

    Args:
        dataset: Any dataset that holds a file's bytes a row.
        frames: How many frames a clip has.
        size: The side of each frame, or its (height, width).
        stride: Takes every nth frame of the video.
        crop: "center" takes the middle of the video and of the picture. "random" draws the start,
            and one box for the whole clip. None is "center" with the whole picture.
        flip: Whether to mirror half of the clips, at random.
        column: The column's name. Join the names of nested columns with "/".
        fraction: How much of each side a centre crop keeps.
        scale: The least and the most of the picture's area that a random box covers.
        ratio: The least and the most width over height of a random box.
        on_error: "substitute" puts a good row in place of one whose clip cannot be decoded.

    Examples:
        >>> import av
        >>> with av.open("fade.mp4", "w") as file:
        ...     stream = file.add_stream("libx264", 30, width=64, height=48)
        ...     for level in range(20):
        ...         frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8))
        ...         file.mux(stream.encode(frame))
        ...     file.mux(stream.encode())
        >>> jd.decode_video(jd.files("*.mp4"), 8, 32, stride=2, crop="random")[0].shape
        (8, 32, 32, 3)
    """
    frames, stride = whole_number("frames", frames, 1), whole_number("stride", stride, 1)
    one_of("crop", crop, "center", "random", None)
    settings: dict[str, Any] = {"size": sides_of(size), "crop": crop, "flip": flip}
    settings |= {"antialias": True, "fraction": fraction, "scale": scale, "ratio": ratio}
    [output] = outputs_of(None, settings, "RGB", ())
    import_extra("av", "video")
    return DecodedVideo(source_of(dataset), column, frames, stride, output).as_dataset(on_error)


class DecodedVideo(MediaView):
    call = "decode_video"

    def __init__(
        self, child: Source, column: str, frames: int, stride: int, output: Output
    ) -> None:
        super().__init__(child, column)
        assert output.crop
        self.stride, self.output, self.crop = stride, output, output.crop
        self.shape = frames, *output.crop.shape, 3
        self.random = output.is_random

    def key(self) -> tuple[Any, ...]:
        return "decode_video-1", self.column, self.shape, self.stride, self.output.key()

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        from jaxdata.formats.video.frames import read_frames
        from jaxdata.formats.video.pictures import Painter

        out = empty((len(request), *self.shape), np.uint8)
        keys = request.random_keys(self.ordinal) if self.random else request.indices
        [(draws, mirrored)] = self.output.draws(keys)

        def fill(row: int, content: bytes) -> None:
            painter = Painter(self.crop, draws[row], mirrored[row])
            choose = partial(self._numbers, keys.item(row))
            for places, frame, aspect in read_frames(content, choose):
                painter.paint(frame, aspect, out[row, places[0]])
                for place in places[1:]:
                    out[row, place] = out[row, places[0]]

        with request.report.stage("decode"):
            list(self.each(batches[0], fill))
        return with_node(batches[0], self.path, out)

    def _numbers(self, key: int, count: int) -> list[int]:
        """The frames of a clip, among the `count` of its video."""
        span = (self.shape[0] - 1) * self.stride + 1
        spare = max(count - span, 0)
        start = key * (spare + 1) >> 64 if isinstance(self.crop, RandomCrop) else spare // 2
        return [min(number, count - 1) for number in range(start, start + span, self.stride)]

    @cached_property
    def spec(self) -> Any:
        return with_node(self.child.spec, self.path, jax.ShapeDtypeStruct(self.shape, np.uint8))
