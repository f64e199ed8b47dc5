"""Which packets of a video a decoder turns into frames, and in which order.

A tracker numbers the frames that its decoder delivers. After a lost reference frame a decoder
withholds some, so counting packets would shift every later box. For H.264 and H.265 that decision
depends on the slice headers alone, so the decoder is given only those, and skips the pixel work.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from tfusion_plugin.data.video.packets import decode_packet, open_stream, read_packets

SLICE_HEADER_BYTES = 64
"""A longer header only costs time: whatever is not delivered is decoded again in full."""
_START_CODE = b"\0\0\1"
_SLICE_FIRST_BYTES = {
    "h264": frozenset(byte for byte in range(128) if 1 <= byte & 31 <= 5),
    "hevc": frozenset(range(64)),
}
"""By codec, the first bytes of the NAL units that hold slices."""
_FAST_OPTIONS = {"skip_loop_filter": "all", "skip_idct": "all", "ec": "0"}


@dataclass(frozen=True, eq=False)
class Delivery:
    """The frames that a decoder delivers, in its order.

    Attributes:
        packet_index: Index of each frame's packet in the file, shape [frame_count].
        is_entry_point: Whether decoding can start at the frame, shape [frame_count]. A recovery
            point of intra refresh is flagged as a keyframe, but is not an entry point.
    """

    packet_index: np.ndarray
    is_entry_point: np.ndarray


def find_delivered_frames(path: str, codec: str, is_keyframe: np.ndarray) -> Delivery:
    """Find the packets that yield a frame, and the order of those frames.

    Args:
        path: The video file.
        codec: FFmpeg's name of its decoder.
        is_keyframe: The container's keyframe flag of each packet, shape [packet_count].
    """
    needs_pixels = np.full(len(is_keyframe), codec not in _SLICE_FIRST_BYTES)
    delivery = _run_decoder(path, needs_pixels)
    is_missing = ~np.isin(np.arange(len(is_keyframe)), delivery.packet_index)
    if (is_missing & ~needs_pixels).any():
        keyframe_group = is_keyframe.cumsum()
        delivery = _run_decoder(path, np.isin(keyframe_group, keyframe_group[is_missing]))
    is_entry_point = delivery.is_entry_point & is_keyframe[delivery.packet_index]
    return Delivery(delivery.packet_index, is_entry_point)


def _run_decoder(path: str, needs_pixels: np.ndarray) -> Delivery:
    """Decode the file, giving the decoder only slice headers where `needs_pixels` is false."""
    records = array("q")
    with open_stream(path) as stream:
        decoder = stream.codec_context
        decoder.options = dict(_FAST_OPTIONS)
        decoder.thread_type = "AUTO" if needs_pixels.all() else "NONE"
        for packet in _prepare_packets(stream, needs_pixels):
            for frame in decode_packet(decoder, packet):
                if frame is not None and frame.pts is not None:
                    records.extend((frame.pts, frame.pict_type == PictureType.I))
    packet_index, is_intra = np.array(records, int).reshape(-1, 2).T
    return Delivery(packet_index, is_intra > 0)


def _prepare_packets(stream: Any, needs_pixels: np.ndarray) -> Iterator[Any]:
    """Yield each packet with its index as `pts`, and then None, which drains the decoder."""
    decoder = stream.codec_context
    length_size = _get_length_size(decoder)
    for index, (keeps_slice_data, packet) in enumerate(
        zip(needs_pixels, read_packets(stream), strict=False)
    ):
        if not keeps_slice_data:
            packet = _drop_slice_data(packet, decoder.name, length_size)
        packet.pts, packet.dts = index, None
        yield packet
    yield None


def _get_length_size(decoder: Any) -> int:
    """Return the size in bytes of a NAL unit's length prefix, or 0 if start codes separate them."""
    extradata, offset = decoder.extradata or b"", 4 if decoder.name == "h264" else 21
    return (extradata[offset] & 3) + 1 if extradata[:1] == b"\1" and extradata[offset:] else 0


def _drop_slice_data(packet: Any, codec: str, length_size: int) -> Any:
    """Return a copy of `packet` whose slices are cut to `SLICE_HEADER_BYTES`."""
    content, units = bytes(packet), []
    if length_size:
        offset = 0
        while offset < len(content):
            start = offset + length_size
            offset = start + int.from_bytes(content[offset:start])
            units.append(content[start:offset])
        if offset > len(content):  # corrupt, so the decoder must see it as it is
            return packet
    else:
        units = content.split(_START_CODE)[1:]
    units = [
        unit[:SLICE_HEADER_BYTES] if unit[0] in _SLICE_FIRST_BYTES[codec] else unit
        for unit in filter(None, units)
    ]
    if not units or packet.has_sidedata("new_extradata"):
        return packet
    prefixes = (len(unit).to_bytes(length_size) if length_size else _START_CODE for unit in units)
    return av.Packet(b"".join(map(bytes.__add__, prefixes, units, strict=True)))
