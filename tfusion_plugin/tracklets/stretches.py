"""Stretches: the parts of a track, about a second long, that are assigned separately."""

import numpy as np
import pandas as pd

from tfusion_plugin.tracklets.settings import DEFAULT_STRETCHES, StretchSettings


def count_stretches(seconds: np.ndarray) -> np.ndarray:
    """Compute the number of stretches for a duration: one per second, and fewer past 6 s."""
    return np.minimum(seconds, 2.5 * np.sqrt(seconds))


def split_into_stretches(
    is_first: np.ndarray,
    seconds: np.ndarray,
    max_iou: np.ndarray,
    min_count: int = 1,
    settings: StretchSettings = DEFAULT_STRETCHES,
) -> np.ndarray:
    """Split tracks where a crossing begins or ends, after missed detections, and at intervals.

    Args:
        is_first: Whether a box begins a track, shape [N]. Boxes are sorted by track and time.
        seconds: Each box's time, shape [N].
        max_iou: Each box's largest intersection over union with another of its frame, shape [N].
        min_count: The minimum number of stretches of a track with enough boxes.
        settings: The hyperparameters.

    Returns:
        Whether a box begins a stretch, shape [N].
    """
    step = np.where(is_first, 0, np.diff(seconds, prepend=0))
    median_step = np.median(step[step > 0]) if (step > 0).any() else 0
    follows_pause = is_first | (step > max(settings.min_segment_seconds, 1.5 * median_step))
    is_crossing = max_iou > settings.crossing_iou
    run = (follows_pause | np.diff(is_crossing, prepend=False)).cumsum() - 1
    is_lasting = (np.bincount(run) * median_step >= settings.min_segment_seconds)[
        run
    ] | follows_pause
    is_crossing = pd.Series(is_crossing.astype(float)).where(is_lasting).ffill().to_numpy() > 0

    segment = (follows_pause | np.diff(is_crossing, prepend=False)).cumsum() - 1
    track = is_first.cumsum() - 1
    box_count = np.bincount(segment)[segment]
    rate = np.where(is_crossing, settings.crossing_rate, 1)
    count = count_stretches(box_count * median_step) * rate
    count = np.maximum(count.round(), np.ceil(min_count * box_count / np.bincount(track)[track]))
    position = np.arange(len(segment)) - segment.searchsorted(segment)
    return (position == 0) | (np.diff(position * count // box_count, prepend=0) != 0)
