"""`decode_video`: video files as clips of upright RGB frames."""

from jaxdata.formats.video.decoded import decode_video

__all__ = ["decode_video"]
