"""Indexing a video's frames and timestamps, and decoding frames by number."""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from tfusion_plugin.data.boxes import Size
from tfusion_plugin.data.images import MAX_PIXELS, read_image
from tfusion_plugin.data.video.delivery import find_delivered_frames
from tfusion_plugin.data.video.packets import decode_packet, open_stream, read_packets
from tfusion_plugin.data.video.sequences import INFO_NAME, find_sequence_info, read_sequence
from tfusion_plugin.data.video.timestamps import compute_frame_seconds
from tfusion_plugin.errors import InputError

MAX_FRAMES = 5_000_000
"""Over two days at 25 frames a second."""
_RAW_FORMATS = "h264", "hevc"
_FORMATS_WITHOUT_PTS = "avi", "m4v", *_RAW_FORMATS


@dataclass(frozen=True, eq=False)
class Video:
    """The index of a video. Frames count from 0, in the order in which a decoder delivers them.

    Attributes:
        path: The video file or image sequence.
        size: Width and height of an upright frame, as a player shows it.
        quarter_turns: Counterclockwise rotations by 90 degrees that make a frame upright.
        seconds: Time from the first frame to each, shape [frame_count].
        packet_index: Index in the file of each frame's packet, shape [frame_count].
        keyframe_index: Index of the packet at which decoding must start to reach each frame,
            shape [frame_count].
        is_intact: Whether every packet yields a frame.
        is_truncated: Whether the file is shorter than its header declares.
        corrupt_packets: Indices of the packets that the container flags as corrupt.
    """

    path: str
    size: Size
    quarter_turns: int
    seconds: np.ndarray
    packet_index: np.ndarray
    keyframe_index: np.ndarray
    is_intact: bool
    is_truncated: bool
    corrupt_packets: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.seconds)

    def get_decoding_cost(self, numbers: np.ndarray) -> np.ndarray:
        """Return how many packets must be decoded before each of the frames `numbers` [N]."""
        return self.packet_index[numbers] - self.keyframe_index[numbers]

    def read_frames(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each frame's number and upright RGB pixels [H, W, 3], skipping corrupt frames.

        Args:
            numbers: The requested frames, shape [count]. They are yielded in ascending order.
        """
        width, height = self.size[::-1] if self.quarter_turns % 2 else self.size
        numbers, converter = np.unique(numbers), VideoReformatter()
        number_by_packet = dict(
            zip(self.packet_index[numbers].tolist(), numbers.tolist(), strict=True)
        )
        is_corrupt = False
        with open_stream(self.path) as stream:
            stream.codec_context.thread_type = "AUTO"
            for frame in self._decode_from_keyframes(stream, numbers):
                if frame is None or frame.is_corrupt or frame.pts in self.corrupt_packets:
                    is_corrupt = True  # until the next keyframe, as later frames reference it
                elif frame.key_frame:
                    is_corrupt = False
                if not is_corrupt and frame.pts in number_by_packet:
                    pixels = converter.reformat(frame, width, height, "rgb24").to_ndarray()
                    yield number_by_packet.pop(frame.pts), np.rot90(pixels, self.quarter_turns)

    def _decode_from_keyframes(self, stream: Any, numbers: np.ndarray) -> Iterator[Any]:
        """Decode from each frame's keyframe to the frame. `pts` is the index of the packet."""
        first, last = self.keyframe_index[numbers], self.packet_index[numbers]
        range_deltas = np.zeros(last.max(initial=0) + 3, int)
        np.add.at(range_deltas, first, 1)
        np.add.at(range_deltas, last + 1, -1)
        is_needed, requested_packets, decoder = (
            range_deltas.cumsum() > 0,
            {*last.tolist()},
            stream.codec_context,
        )
        # Only H.264 guarantees that a frame flagged as non-reference is never referenced.
        may_skip = self.is_intact and decoder.name == "h264"
        for index, packet in zip(range(len(is_needed) - 2), read_packets(stream), strict=False):
            if is_needed[index]:
                packet.pts, packet.dts = index, None
                decoder.skip_frame = (
                    "NONREF" if may_skip and index not in requested_packets else "DEFAULT"
                )
                yield from decode_packet(decoder, packet)
            elif index and is_needed[index - 1]:
                yield from decode_packet(decoder, None)
                decoder.flush_buffers()
        yield from decode_packet(decoder, None)


@dataclass(frozen=True, eq=False)
class ImageSequence(Video):
    """A video whose frames are image files."""

    image_paths: tuple[Path, ...] = ()

    def read_frames(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the frames `numbers`, skipping unreadable images and those of another size."""
        for number in np.unique(numbers).tolist():
            try:
                image = read_image(self.image_paths[number])
            except InputError:  # reported by the caller, like a video's corrupt frame
                continue
            if image.size == self.size:
                yield number, np.asarray(image)


def open_video(path: str) -> Video:
    """Index the video file or MOTChallenge sequence at `path`, or raise an InputError."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from error
    if info_path := find_sequence_info(path):
        return _index_sequence(str(path), info_path)
    if os.path.isdir(path):
        raise InputError(
            f"{path} is a directory without {INFO_NAME}, so its frame rate is unknown. "
            "Add that file, with the lines [Sequence], imDir=. and frameRate=25 for example."
        )
    return _index_file(str(path), status.st_size, status.st_mtime_ns)


def _index_sequence(path: str, info_path: Path) -> Video:
    image_paths, frame_rate = read_sequence(info_path)
    size, index = read_image(image_paths[0]).size, np.arange(len(image_paths))
    return ImageSequence(
        path, size, 0, index / frame_rate, index, index, True, False, image_paths=tuple(image_paths)
    )


@lru_cache(64)
def _index_file(path: str, *_version: int) -> Video:
    """Index a video file. `_version` is part of the cache key, so a changed file is reread."""
    with open_stream(path) as stream:
        first_frame, records = _scan_packets(stream, path)
        timestamps, durations = records[:, :2].T * float(stream.time_base)
        is_keyframe, is_hidden, is_corrupt = records[:, 2:].T > 0
        if np.isnan(timestamps).any():
            timestamps = _estimate_timestamps(stream, durations, path)
        is_truncated = _is_truncated(stream, timestamps)
        codec = stream.codec_context.name
    delivery = find_delivered_frames(path, codec, is_keyframe)
    packet = delivery.packet_index
    # Decoding from the first packet always works.
    last_entry_point = np.maximum.accumulate(np.where(delivery.is_entry_point, packet, 0))
    is_shown = ~is_hidden[packet]
    packet, keyframe = packet[is_shown], np.minimum(last_entry_point, packet)[is_shown]
    if not len(packet):
        raise _make_undecodable_error(path)
    quarter_turns = round(first_frame.rotation / 90) % 4
    size = first_frame.width, first_frame.height
    return Video(
        path,
        size[::-1] if quarter_turns % 2 else size,
        quarter_turns,
        compute_frame_seconds(timestamps, packet, path),
        packet,
        keyframe,
        is_intact=bool(len(packet) == np.count_nonzero(~is_hidden)),
        is_truncated=is_truncated,
        corrupt_packets=frozenset(np.flatnonzero(is_corrupt).tolist()),
    )


def _scan_packets(stream: Any, path: str) -> tuple[Any, np.ndarray]:
    """Return the first frame, and each packet's timestamp, duration and three flags [P, 5]."""
    decoder, records, first_frame = stream.codec_context, array("d"), None
    if stream.frames > MAX_FRAMES or decoder.width * decoder.height > MAX_PIXELS:
        raise _make_size_error(path)
    has_pts = stream.container.format.name not in _FORMATS_WITHOUT_PTS
    for count, packet in enumerate(read_packets(stream), 1):
        timestamp = packet.pts if has_pts else packet.dts
        flags = packet.is_keyframe, packet.is_discard, packet.is_corrupt
        records.extend((np.nan if timestamp is None else timestamp, packet.duration or 0, *flags))
        if first_frame is None:
            first_frame = next(filter(None, decode_packet(decoder, packet)), None)
        if count > MAX_FRAMES:
            raise _make_size_error(path)
    first_frame = first_frame or next(filter(None, decode_packet(decoder, None)), None)
    if first_frame is None:
        raise _make_undecodable_error(path)
    return first_frame, np.reshape(records, (-1, 5))


def _estimate_timestamps(stream: Any, durations: np.ndarray, path: str) -> np.ndarray:
    """Add up the packets' durations. FFmpeg's `guessed_rate` can be a raw stream's field rate."""
    frame_rate = stream.codec_context.framerate
    if not frame_rate and stream.container.format.name in _RAW_FORMATS:
        raise InputError(
            f"{path} stores neither timestamps nor a frame rate. Add the camera's rate, as in: "
            f"ffmpeg -r 25 -i {os.path.basename(path)} -c copy video.mp4"
        )
    durations = np.where(
        durations > 0, durations, 1 / float(frame_rate or stream.guessed_rate or 25)
    )
    return durations.cumsum() - durations


def _is_truncated(stream: Any, timestamps: np.ndarray) -> bool:
    """Return whether the header's duration exceeds the packets' by more than a second."""
    # The frame count alone is not enough, because an edit list also hides frames.
    if stream.container.format.name in _FORMATS_WITHOUT_PTS or len(timestamps) >= stream.frames:
        return False
    return bool(np.ptp(timestamps) + 1 < float((stream.duration or 0) * stream.time_base))


def _make_undecodable_error(path: str) -> InputError:
    return InputError(f"{path} has no frame that can be decoded. Copy or export it again.")


def _make_size_error(path: str) -> InputError:
    return InputError(
        f"{path} exceeds the limit of {MAX_FRAMES:,} frames of {MAX_PIXELS:,} pixels. "
        "Split it, or scale it down."
    )
