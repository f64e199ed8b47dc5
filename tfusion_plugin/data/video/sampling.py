"""Sampling the best frames of each track from its boxes, without decoding the video."""

import numpy as np
import pandas as pd

from tfusion_plugin.arrays import argmax_by_group
from tfusion_plugin.data.boxes import (
    Size,
    clip_boxes,
    compute_area,
    compute_intersection_area,
    to_corners,
)
from tfusion_plugin.data.video.alignment import Alignment, select_boxes
from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.track_files import TrackFile
from tfusion_plugin.data.video.validation import validate_boxes
from tfusion_plugin.geometry.trajectories import compute_max_iou, select_knots
from tfusion_plugin.tracklets.detections import Runs
from tfusion_plugin.tracklets.stretches import split_into_stretches

MAX_ABSENCE_SECONDS = 10.0
"""An id that reappears after longer may have been reused, so it starts a new track."""
MIN_SAMPLES_PER_TRACK = 3
"""With fewer, an outlier cannot be told from the other samples."""
BORDER_VISIBILITY = 0.5
"""The mean visible fraction of a person whose box touches the border of the frame."""
REAR_OVERLAP_WEIGHT = 0.5
"""The weight of an overlap with a person behind, relative to one with a person in front."""
MIN_QUALITY = 0.01
TIE_BREAK_WEIGHT = 0.15
"""The largest relative penalty for a box's decoding cost, and for its distance from the centre."""


def sample_tracks(
    tracks: TrackFile, camera: str, video: Video, alignment: Alignment | None = None
) -> dict[str, np.ndarray]:
    """Split each track into stretches of about a second, and select the best box of each.

    Args:
        tracks: The tracker's output, which may hold other videos too.
        camera: The manifest's name of the video's camera.
        video: The video that was tracked.
        alignment: The mapping from the tracker's frames and coordinates to the video's.

    Returns:
        Columns of `Sightings`, with one row for each selected box, sorted by frame. `time` and
        `span` are seconds from the first frame of the video.

    Raises:
        InputError: The boxes cannot belong to `video`.
    """
    alignment = alignment or Alignment()
    table = load_boxes(tracks, camera, video, alignment)
    return sample_video_boxes(table, video, alignment.stride)


def load_boxes(tracks: TrackFile, camera: str, video: Video, alignment: Alignment) -> pd.DataFrame:
    """Return the valid lines of one video, in its pixels and with its frames counted from 0."""
    table = alignment.convert_table(select_boxes(tracks, camera, video))
    return table[validate_boxes(table, tracks.path, video)]


def sample_video_boxes(
    table: pd.DataFrame, video: Video, stride: float = 1
) -> dict[str, np.ndarray]:
    """Sample a result of `load_boxes`, whose tracker read every `stride`-th frame of `video`."""
    frame = table["frame"].to_numpy(int)
    table = table.assign(time=video.seconds[frame], cost=video.get_decoding_cost(frame))
    frame_interval = stride * np.median(np.diff(video.seconds, prepend=0))
    max_absence = max(MAX_ABSENCE_SECONDS, 3 * frame_interval)  # for a time-lapse video
    return sample_boxes(table, video.size, max_absence)


def sample_boxes(
    table: pd.DataFrame,
    size: Size,
    max_absence: float = MAX_ABSENCE_SECONDS,
    min_count: int = MIN_SAMPLES_PER_TRACK,
) -> dict[str, np.ndarray]:
    """Select the best box of each stretch, and return the columns that `sample_tracks` describes.

    Args:
        table: One camera's boxes, with `frame`, `tracker_frame`, `id`, `time` in seconds, and the
            `cost` of decoding the frame.
        size: The width and height of the frames.
        max_absence: An id that is absent for more seconds starts a new track.
        min_count: The minimum number of samples of a track with enough boxes.
    """
    frame = table["frame"].to_numpy()
    max_iou = compute_max_iou(table[BOX].to_numpy(), np.zeros(len(frame)), frame)
    table = table.assign(quality=_compute_box_quality(table, size), max_iou=max_iou)
    table = table[table["id"] >= 0].sort_values(["id", "frame"])

    frame, tracker_id, tracker_frame = table[["frame", "id", "tracker_frame"]].to_numpy(int).T
    box, time = table[BOX].to_numpy(), table["time"].to_numpy()
    is_new_id = np.diff(tracker_id, prepend=-1) != 0
    starts_track = is_new_id | (np.diff(time, prepend=0) > max_absence)
    track, ends_track = starts_track.cumsum() - 1, np.roll(starts_track, -1)
    track_bounds = np.column_stack([np.flatnonzero(starts_track), np.flatnonzero(ends_track)])

    box_size = pd.Series(np.sqrt(compute_area(clip_boxes(box, size))))
    relative_size = (box_size / box_size.groupby(track).transform("max")).to_numpy()
    quality = (table["quality"].to_numpy() * relative_size).clip(MIN_QUALITY, 1)
    starts_stretch = split_into_stretches(
        starts_track, time, table["max_iou"].to_numpy(), min_count
    )
    stretches = Runs(np.arange(len(frame)), starts_stretch)
    rows = _select_best_boxes(stretches, quality, table["cost"].to_numpy())
    knots = select_knots(stretches.first_position, stretches.last_position)
    trajectory = np.dstack([time[knots] - time[rows, None], box[knots]])
    order = frame[rows].argsort(kind="stable")
    rows = rows[order]
    columns = {"frame": frame, "time": time, "box": box, "quality": quality, "track": track}
    columns |= {"tracker_id": tracker_id, "tracker_frame": tracker_frame}
    return {name: column[rows] for name, column in columns.items()} | {
        "span": time[track_bounds[track[rows]]],
        "trajectory": trajectory[order],
        "frame_span": tracker_frame[track_bounds[track[rows]]],
    }


def _select_best_boxes(stretches: Runs, quality: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """Return the index of each stretch's box of highest `quality`, preferring a low `cost`."""
    stretch = stretches.label
    position = np.arange(len(stretch)) - stretches.first_position[stretch]
    centre_distance = np.abs((position + 0.5) / np.bincount(stretch)[stretch] - 0.5)
    relative_cost = np.sqrt(cost / max(cost.max(initial=0), 1))
    penalty = TIE_BREAK_WEIGHT * (relative_cost + centre_distance)
    return argmax_by_group(stretch, quality * (1 - penalty))


def _compute_box_quality(table: pd.DataFrame, size: Size) -> np.ndarray:
    """Multiply each box's fraction inside the frame, unoccluded fraction and confidence."""
    box = table[BOX].to_numpy()
    clipped_box, corners = clip_boxes(box, size), to_corners(box)
    is_at_border = (corners[:, :2] <= 1).any(1) | (corners[:, 2:] >= np.array(size) - 1).any(1)
    inside_fraction = compute_area(clipped_box) / compute_area(box)
    inside_fraction *= np.where(is_at_border, BORDER_VISIBILITY, 1)
    quality = 1 - compute_occlusion(clipped_box, table["frame"].to_numpy())
    if "visibility" in table:
        quality = np.fmin(quality, table["visibility"].to_numpy())
    if "confidence" in table and (max_confidence := table["confidence"].max()) > 0:
        confidence = table["confidence"].where(table["confidence"] >= 0)
        quality *= (confidence / max(max_confidence, 1)).fillna(1).to_numpy()
    return inside_fraction * quality


def compute_occlusion(box: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Compute the largest fraction of each box that another box of its frame overlaps, shape [N].

    The box with the lower bottom edge is in front. An overlap with a box behind is weighted by
    `REAR_OVERLAP_WEIGHT`.

    Args:
        box: Left, top, width and height, shape [N, 4].
        frame: Each box's frame, shape [N].
    """
    order = np.lexsort((box[:, 1] + box[:, 3], frame))
    box, frame, occluded_area = box[order], frame[order], np.zeros(len(box))
    rear, offset = np.arange(len(box)), 0
    while len(rear):
        offset += 1
        rear = rear[rear + offset < len(box)]
        rear = rear[frame[rear + offset] == frame[rear]]
        front = rear + offset
        intersection = compute_intersection_area(box[rear], box[front])
        occluded_area[rear] = np.maximum(occluded_area[rear], intersection)
        occluded_area[front] = np.maximum(occluded_area[front], REAR_OVERLAP_WEIGHT * intersection)
    return (occluded_area / compute_area(box))[order.argsort()]
