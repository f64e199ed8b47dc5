"""Opening a local video file with FFmpeg, and reading and decoding its packets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av

from tfusion_plugin.errors import InputError

CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,dhav,mxf,ogg,nut,ivf,yuv4mpegpipe,h264,hevc,m4v"
"""FFmpeg's names. Playlists are not among them, since they make it open other files and URLs."""


@contextmanager
def open_stream(path: str) -> Iterator[Any]:
    """Open the video stream of the local file at `path`, or raise an InputError that names it."""
    options = {"protocol_whitelist": "file", "format_whitelist": CONTAINERS}
    try:
        container = av.open(f"file:{os.path.abspath(path)}", container_options=options)
    except av.FFmpegError as error:
        raise InputError(
            f"{path} is truncated or not a video ({error.strerror}). "
            "Copy it again, or export it as MP4."
        ) from error
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{path} has no video stream that can be decoded. Export it as H.264.")
        yield stream


def read_packets(stream: Any) -> Iterator[Any]:
    """Yield the non-empty packets of `stream`, up to its end or to the first read error."""
    try:
        yield from (packet for packet in stream.container.demux(stream) if packet.size)
    except av.FFmpegError:
        return


def decode_packet(decoder: Any, packet: Any) -> list[Any]:
    """Return the frames that `packet` releases, or `[None]` after a decoding error.

    Args:
        decoder: A PyAV codec context.
        packet: A PyAV packet, or None to drain the decoder.
    """
    try:
        return decoder.decode(packet)
    except av.FFmpegError:
        return [None]
