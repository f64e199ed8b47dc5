"""Validation of a tracker's boxes against the frame count and frame size of their video."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.boxes import are_corners, clip_boxes, compute_area, is_empty, to_corners
from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.errors import InputError, format_error_list

MAX_BOXES_PER_FRAME = 2000
MAX_OUTSIDE_FRACTION = 0.2
"""The fraction of boxes that may be mostly outside the frame, as trackers extrapolate past it."""
MIN_RELATIVE_EXTENT = 0.7
"""Boxes within this fraction of the frame may be from a smaller copy: 720p is 0.67 of 1080p."""

_log = logging.getLogger(__name__)


def validate_boxes(table: pd.DataFrame, path: Path, video: Video) -> np.ndarray:
    """Return which boxes can be cropped from the video, shape [box_count].

    Repeated lines are dropped. A few empty or outside boxes are dropped with a warning.

    Args:
        table: The boxes in pixels, indexed by line, with `frame` counted from 0.
        path: The tracks file, for messages.
        video: The video that was tracked.

    Raises:
        InputError: A track would lose every box, or the boxes cannot belong to `video`.
    """
    _check_frame_range(table, path, video)
    if (box_counts := table["frame"].value_counts()).max() > MAX_BOXES_PER_FRAME:
        line = (table["frame"] == box_counts.idxmax()).idxmax()
        raise InputError(
            f"{path}, line {line}: the frame has {box_counts.max():,} boxes, more than the limit "
            f"of {MAX_BOXES_PER_FRAME:,}. Check that the first column is the frame."
        )
    is_repeated = table.duplicated(["frame", "id", *BOX])
    is_conflicting = table.duplicated(["frame", "id"]) & ~is_repeated & (table["id"] >= 0)
    if is_conflicting.any():
        raise InputError(
            f"{path}, line {is_conflicting.idxmax()}: the id has another box in this frame. "
            "If the file holds several runs or cameras, write one file for each."
        )
    return _validate_coordinates(table, path, video) & ~is_repeated.to_numpy()


def _check_frame_range(table: pd.DataFrame, path: Path, video: Video) -> None:
    if len(lines := table.index[table["frame"] >= len(video)]):
        cause = "is truncated" + ("" if video.is_truncated else ", or these are not its tracks")
        raise InputError(
            f"{path}, line {lines[0]}: this box and {len(lines) - 1:,} more lie past the end of "
            f"{video.path}, which has {len(video):,} frames. The video {cause}."
        )
    if video.is_truncated:
        _log.warning("%s is truncated after %d frames.", video.path, len(video))


def _validate_coordinates(table: pd.DataFrame, path: Path, video: Video) -> np.ndarray:
    """Return which boxes intersect the frame, or raise if too many tracked boxes do not."""
    box, is_tracked = table[BOX].to_numpy(), table["id"].to_numpy() >= 0
    if not is_tracked.any():
        _log.warning("%s has no track in %s.", path, video.path)
        return is_tracked
    frame_text = "the {} x {} frame of {}".format(*video.size, video.path)
    if are_corners(box[is_tracked], video.size):
        raise InputError(
            f"{path}, line {table.index[0]} and all others: the boxes seem to be two corners. "
            "Give left, top, width and height, or a header that names x1, y1, x2 and y2."
        )
    clipped_box, extent = clip_boxes(box, video.size), to_corners(box[is_tracked])[:, 2:].max(0)
    max_outside_count = MAX_OUTSIDE_FRACTION * is_tracked.sum()
    is_outside = is_tracked & (compute_area(clipped_box) < compute_area(box) / 2)
    if is_outside.sum() > max_outside_count:
        raise InputError(
            f"{path}, line {table.index[is_outside.argmax()]}: this box and "
            f"{is_outside.sum() - 1:,} more lie mostly outside {frame_text}, and extend to "
            f"{extent[0]:.0f} x {extent[1]:.0f}. "
            "Track the video upright and at its original size, or scale the boxes to it."
        )
    is_invalid = is_empty(clipped_box) & is_tracked
    errors = format_error_list(
        [
            f"line {line}: the box is {'empty' if has_no_area else 'outside'}"
            for line, has_no_area in zip(
                table.index[is_invalid], is_empty(box[is_invalid]), strict=True
            )
        ]
    )
    lost_ids = np.setdiff1d(table["id"][is_invalid], table["id"][~is_invalid])
    if lost_ids.size or is_invalid.sum() > max_outside_count:
        raise InputError(
            f"{path} has tracks with few or no boxes in {frame_text}. Give left, top, width and "
            f"height in pixels, or remove:{errors}"
        )
    if is_invalid.any():
        _log.warning("%s: boxes with no area in %s are dropped:%s", path, frame_text, errors)
    if (extent < MIN_RELATIVE_EXTENT * np.array(video.size)).all():
        _log.warning(
            "%s: no box extends past %.0f x %.0f in %s. If a smaller copy was tracked, scale them.",
            *(path, *extent, frame_text),
        )
    return ~is_empty(clipped_box)
