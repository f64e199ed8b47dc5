"""The time of each delivered frame, from packet timestamps that may be out of order."""

import numpy as np

from tfusion_plugin.errors import InputError

MAX_STEP_FRAMES = 64
"""A clock that steps back by more frames has restarted, so the elapsed time is unknown."""
WINDOW_FRAMES = 8
"""More than encoders reorder. A clock step lasts for this many frames, and jitter does not."""


def compute_frame_seconds(
    timestamps: np.ndarray, packet_index: np.ndarray, path: str
) -> np.ndarray:
    """Compute the non-decreasing seconds from the first frame to each, shape [frame_count].

    Args:
        timestamps: Seconds of each packet in the file, shape [packet_count].
        packet_index: Each frame's packet, in display order, shape [frame_count].
        path: The video, for the error message.
    """
    # AVI files, raw streams and their remuxed copies have timestamps in decoding order.
    seconds = min(
        (timestamps[packet_index], timestamps[np.sort(packet_index)]),
        key=lambda candidate: np.count_nonzero(np.diff(candidate) < 0),
    )
    if (np.diff(seconds) < 0).any():
        seconds = _remove_backward_steps(seconds, path)
    return seconds - seconds[0]


def _remove_backward_steps(seconds: np.ndarray, path: str) -> np.ndarray:
    """Shift the frames after each lasting step, and interpolate those around it."""
    frame_index, deltas = np.arange(len(seconds)), np.diff(seconds)
    interval = np.median(deltas[deltas > 0]) if (deltas > 0).any() else 0.0
    offset = seconds - interval * frame_index
    steps = np.flatnonzero(deltas < 0) + 1
    correction, is_reliable = np.zeros(len(seconds)), np.ones(len(seconds), bool)
    for cluster in np.split(steps, np.flatnonzero(np.diff(steps) > WINDOW_FRAMES) + 1):
        first, last = cluster[0], cluster[-1]
        previous_offset = np.median(offset[max(first - WINDOW_FRAMES, 0) : first])
        step_seconds = previous_offset - np.median(offset[last : last + WINDOW_FRAMES])
        if step_seconds > MAX_STEP_FRAMES * interval:
            raise InputError(
                f"{path}: its clock runs backwards at frame {first}. Split the file there."
            )
        correction[last] = max(step_seconds, 0)
        is_reliable[first - 1 : last + 1] = False
    seconds = seconds + correction.cumsum()
    is_reliable[[0, -1]] = True
    interpolated = np.interp(frame_index, frame_index[is_reliable], seconds[is_reliable])
    return np.maximum.accumulate(interpolated)
