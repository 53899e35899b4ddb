"""`decode_audio`: sound files as mono samples at one rate."""

from jaxdata.formats.audio.decoded import DecodedAudio, decode_audio

__all__ = ["DecodedAudio", "decode_audio"]
