"""Reading a network stream, a webcam or a file in real time, dropping what cannot be decoded."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import av

from tfusion_plugin.data.video.packets import decode_packet, open_stream
from tfusion_plugin.errors import InputError

MAX_STREAM_COUNT = 32
MAX_FRAME_SIZE = 4096, 2304
OPEN_TIMEOUT_SECONDS = 10.0
STALL_TIMEOUT_SECONDS = 5.0
MAX_LAG_SECONDS = 1.0
"""Once a packet is read this much later than it was sent, decoding skips to a later keyframe."""
SCHEMES = "rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp"
_PROTOCOLS = ",".join([*SCHEMES, "tcp", "tls", "rtp", "crypto"])
"""`file` is absent, so that a remote playlist cannot name a local file."""


def contains_url(path: str | Path) -> bool:
    """Return whether `path` contains a stream's URL, even with its slashes normalized."""
    return bool(re.search(rf"(?i)\b({'|'.join(SCHEMES)}):[/\\]", str(path)))


@dataclass(frozen=True)
class StreamSource:
    """A camera and its URL, webcam or file. `address` may hold a password, and is never shown."""

    camera: str
    address: str = field(repr=False)

    @classmethod
    def from_mapping(cls, streams: Mapping[str, str | Path]) -> list[Self]:
        """Create a source for each camera and address, within the limit on their number."""
        if not 0 < len(streams) <= MAX_STREAM_COUNT:
            raise InputError(
                f"There are {len(streams)} streams, but one process reads 1 to {MAX_STREAM_COUNT}."
            )
        return [cls(str(camera), str(address)) for camera, address in streams.items()]

    @cached_property  # a file that is deleted while it plays must still end
    def is_file(self) -> bool:
        """Whether the source is a recording, which ends instead of being reconnected."""
        return os.path.isfile(self.address)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Connect, and provide PyAV's video stream. Raises an InputError without the address."""
        with ExitStack() as stack:
            if self.is_file:
                stream = stack.enter_context(open_stream(self.address))
            else:
                stream = stack.enter_context(self._connect()).streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f'The stream "{self.camera}" has no video that can be decoded.')
            self.check_size(stream.codec_context.width, stream.codec_context.height)
            yield stream

    def check_size(self, width: int, height: int) -> None:
        """Raise an InputError if the frames are larger than the limit."""
        if width * height > math.prod(MAX_FRAME_SIZE):
            raise InputError(
                f'The stream "{self.camera}" has {width} x {height} pixels, more than the limit of '
                "{} x {}. Use the camera's substream.".format(*MAX_FRAME_SIZE)
            )

    def _connect(self) -> Any:
        address, container_format, options = self._resolve_address()
        try:
            timeout = OPEN_TIMEOUT_SECONDS, STALL_TIMEOUT_SECONDS
            return av.open(address, "r", container_format, options, timeout=timeout)
        except av.HTTPUnauthorizedError, av.HTTPForbiddenError:
            cause = "rejects the user name or password. Check both, and percent-encode @ : / ? #"
        except av.HTTPNotFoundError:
            cause = "is not on its server. Check the URL's path"
        except av.ExitError:
            cause = f"gives no video within {OPEN_TIMEOUT_SECONDS:g} s. Check its address"
        except av.FFmpegError as error:
            cause = f"cannot be opened ({error.strerror}). Check its address"
        # Raised outside the handlers, so that no traceback holds FFmpeg's error with the URL.
        raise InputError(f'The stream "{self.camera}" {cause}.')

    def _resolve_address(self) -> tuple[str, str | None, dict[str, str]]:
        """Return FFmpeg's input name, format and options."""
        scheme, separator, remainder = self.address.partition("://")
        if separator and scheme.lower() in SCHEMES:
            # FFmpeg ends the host at the first / ? or #, and would look up part of the password.
            if re.match(r"(?!\[)[^/?#:]*:(?!\d+[/?#])[^/?#]*[/?#].*@", remainder):
                raise InputError(
                    f'The URL of the stream "{self.camera}" has @ after / ? or #. Percent-encode '
                    "these characters in the password and the path: %40, %2F, %3F and %23."
                )
            options = {"protocol_whitelist": _PROTOCOLS, "rtsp_transport": "tcp"}
            return f"{scheme.lower()}://{remainder}", None, options | {"analyzeduration": "500000"}
        if sys.platform == "linux" and (match := re.fullmatch(r"(/dev/video)?(\d+)", self.address)):
            return f"/dev/video{match[2]}", "v4l2", {}
        if sys.platform == "darwin" and self.address.isdecimal():
            return self.address, "avfoundation", {"framerate": "30"}
        if sys.platform == "win32" and self.address.startswith("video="):
            return self.address, "dshow", {}
        raise InputError(
            f'The stream "{self.camera}" is no existing file, no webcam, and no URL that starts '
            f"with {', '.join(SCHEMES)}."
        )


class StreamClock:
    """Maps a stream's timestamps to the wall clock, and decides which packets are too late.

    The offset is the least delay seen so far, so that bursts and queues do not distort the times.
    """

    def __init__(self) -> None:
        self.offset = math.inf
        self._skipping_lag: float | None = None
        """While packets are skipped: the lag at the latest keyframe."""

    def accept_packet(self, timestamp: float, arrival: float, is_keyframe: bool) -> bool:
        """Return whether to decode the packet of `timestamp`, which was read at `arrival`."""
        self.offset = min(self.offset, arrival - timestamp)
        lag = arrival - timestamp - self.offset
        if self._skipping_lag is None:
            if lag > MAX_LAG_SECONDS:
                self._skipping_lag = math.inf
        elif is_keyframe:
            # Skipping empties any queue. A lag that it does not reduce is that of the clocks.
            if lag > max(MAX_LAG_SECONDS, self._skipping_lag - MAX_LAG_SECONDS / 10):
                self.offset, lag = arrival - timestamp, 0
            self._skipping_lag = lag if lag > MAX_LAG_SECONDS else None
        return self._skipping_lag is None


def read_frames(
    source: StreamSource, stream: Any, stop: threading.Event
) -> Iterator[tuple[float, Any]]:
    """Yield the Unix time and PyAV's frame until `stop`, with None for a frame that was too late.

    A file is read at its own pace.

    Raises:
        av.FFmpegError: The stream has stalled or broken.
    """
    decoder, clock, is_file = stream.codec_context, StreamClock(), source.is_file
    timestamp, default_interval = 0.0, 1 / float(stream.guessed_rate or 25)
    for packet in stream.container.demux(stream):
        ticks = packet.pts if packet.dts is None else packet.dts
        timestamp = (
            timestamp + default_interval if ticks is None else float(ticks * stream.time_base)
        )
        wait_seconds = clock.offset + timestamp - time.time() if is_file else 0
        if stop.wait(wait_seconds if 0 < wait_seconds < math.inf else 0):
            return
        if packet.size and not clock.accept_packet(timestamp, time.time(), packet.is_keyframe):
            decoder.flush_buffers()
            yield clock.offset + timestamp, None
            continue
        for frame in filter(None, decode_packet(decoder, packet)):
            source.check_size(frame.width, frame.height)
            yield clock.offset + timestamp, frame
