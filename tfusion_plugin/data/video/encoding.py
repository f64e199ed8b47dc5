"""Encoding frames as an H.264 video."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.video.reformatter import VideoReformatter

TIME_BASE = Fraction(1, 1000)


def write_video(
    target: Path | BinaryIO,
    frames: Iterable[tuple[float, np.ndarray]],
    rate: int,
    comment: str = "",
    **options: str,
) -> None:
    """Encode frames as H.264.

    Args:
        target: A path, whose suffix selects the container, or a seekable file for MP4.
        frames: Each frame's timestamp in seconds and RGB pixels, shape [H, W, 3].
        rate: The nominal frames per second.
        comment: Stored in the container's metadata.
        **options: Options of libx264, such as `preset`.
    """
    converter = VideoReformatter()
    with av.open(target, "w", None if isinstance(target, Path) else "mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream("libx264", rate, options)
        encoder = stream.codec_context
        encoder.time_base = TIME_BASE
        for number, (seconds, pixels) in enumerate(frames):
            if not number:
                encoder.height, encoder.width = pixels.shape[:2]
            frame = converter.reformat(av.VideoFrame.from_ndarray(pixels), format="yuv420p")
            frame.pts, frame.time_base = round(seconds / TIME_BASE), TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
