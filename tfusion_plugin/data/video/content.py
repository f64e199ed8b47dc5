"""Finding the alignment under which a tracker's boxes fit the content of their video."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from tfusion_plugin.data.boxes import are_centers, are_corners, to_corners
from tfusion_plugin.data.foreground import (
    MIN_SAMPLE_COUNT,
    SAMPLE_COUNT,
    Background,
    is_significantly_higher,
    make_thumbnail,
)
from tfusion_plugin.data.video.alignment import Alignment, select_boxes
from tfusion_plugin.data.video.decoding import Video
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.data.video.track_files import TrackFile
from tfusion_plugin.data.video.validation import MIN_RELATIVE_EXTENT, validate_boxes
from tfusion_plugin.errors import InputError

BACKGROUND_FRAME_COUNT = 15
MAX_STRIDE = 60
"""One frame a second, of the fastest common cameras."""
RESAMPLED_RATES = 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 24, 25, 30
"""Frames per second to which a video is commonly resampled, which gives a fractional stride."""
COMMON_WIDTHS = 320, 416, 480, 640, 854, 960, 1280, 1920
FAST_FRACTION = 0.25
"""The fraction of frames, by box speed, to sample from: a static person fits every stride."""
MIN_FOREGROUND_FRACTION = 0.05
"""A box counts as background if a smaller fraction of its pixels differs from it."""

_log = logging.getLogger(__name__)


def find_alignment(
    tracks: TrackFile, camera: str, video: Video, stride: float | None = None
) -> Alignment:
    """Return the declared alignment, unless another fits the video significantly better.

    Args:
        tracks: The tracker's output.
        camera: The manifest's name of the video's camera.
        video: The video that was tracked.
        stride: The manifest's `stride`, if it has one.

    Raises:
        InputError: The boxes contradict `stride`, belong to another frame size, or show only
            background.
    """
    all_boxes = select_boxes(tracks, camera, video)
    table = all_boxes[all_boxes["id"] >= 0]
    declared = _get_declared_alignment(tracks, all_boxes, video, stride)
    box = table[BOX].to_numpy()
    if table.empty or not _is_within(declared, table, video) or are_corners(box, video.size):
        return declared  # `validate_boxes` reports the cause
    contrasts, is_background = _compare_alignments(tracks, table, video, declared)
    best = _choose_alignment(contrasts, declared, table["frame"].max())
    if best == declared and tracks.may_hold_centers and are_centers(box, video.size):
        best, is_background = replace(declared, has_centers=True), False
    if best == declared and is_background and stride is None:
        validate_boxes(
            declared.convert_table(all_boxes), tracks.path, video
        )  # a more specific error
        raise InputError(
            f"{tracks.path}: its boxes show only the background of {video.path}. Check that this "
            "file was tracked from its first frame and at its original size. If the tracker read "
            "every n-th frame, give n in the manifest's column `stride`; 1 skips this check."
        )
    _report_alignment(best, declared, tracks, video, stride)
    return best


def _get_declared_alignment(
    tracks: TrackFile, table: pd.DataFrame, video: Video, stride: float | None
) -> Alignment:
    steps = np.diff(np.unique(table["frame"]))
    # Frame numbers such as 1, 3, 5 already include the stride.
    if stride is None or (len(steps) and steps.min() >= max(int(stride), 2)):
        return Alignment()
    alignment = _list_phases(stride, tracks)[0]
    if len(table) and not _is_within(alignment, table, video):
        raise InputError(
            f"With the `stride` {stride:g}, frame {table['tracker_frame'].max()} of {tracks.path} "
            f"lies past the end of {video.path}, which has {len(video):,} frames. Correct the cell."
        )
    return alignment


def _list_phases(stride: float, tracks: TrackFile) -> list[Alignment]:
    """List the alignments that take the first or last of every `stride` frames, likelier first."""
    # Ultralytics' `vid_stride` takes the last frame, and most other loops the first.
    offsets = [0, int(stride) - 1][:: -1 if tracks.is_ultralytics else 1]
    return [Alignment(stride, offset) for offset in dict.fromkeys(offsets)]


def _is_within(alignment: Alignment, table: pd.DataFrame, video: Video) -> bool:
    return bool(alignment.convert_frames(table["frame"].max()) < len(video))


def _compare_alignments(
    tracks: TrackFile, table: pd.DataFrame, video: Video, declared: Alignment
) -> tuple[dict[Alignment, np.ndarray], bool]:
    """Return each candidate's contrasts [S], and whether the declared boxes are background."""
    frames = _sample_frames(table, video, declared)
    background = _estimate_background(video) if len(frames) >= MIN_SAMPLE_COUNT else None
    if background is None or not background.has_motion:
        return {}, False
    samples = {frame: table.loc[table["frame"] == frame, BOX].to_numpy() for frame in frames}
    strides = dict.fromkeys([declared.stride, *_list_strides(video)])
    timings = [phase for stride in strides for phase in _list_phases(stride, tracks)]
    scaled = [replace(declared, scale=scale) for scale in _list_scales(table, video)]
    candidates = [
        replace(alignment, has_centers=has_centers)
        for alignment in (*timings, *scaled)
        if _is_within(alignment, table, video)
        for has_centers in [False, True][: 1 + tracks.may_hold_centers]
    ]
    measurements = _measure_fit(candidates, samples, video, background)
    is_background = np.mean(measurements[declared][1] < MIN_FOREGROUND_FRACTION) > 0.5
    return {alignment: values[0] for alignment, values in measurements.items()}, bool(is_background)


def _sample_frames(table: pd.DataFrame, video: Video, declared: Alignment) -> np.ndarray:
    """Sample tracker frames with fast boxes, since a static person is part of the background."""
    by_track = table.groupby("id")[BOX]
    extent = by_track.transform("max") - by_track.transform("min")
    is_moving = extent.max(axis=1) > by_track.transform("median")["width"] / 2
    moving = table[is_moving].sort_values("frame")
    speed = moving.groupby("id")[BOX].diff(3).abs().max(axis=1).fillna(0) / moving["width"]
    frame_speed = speed.groupby(moving["frame"]).mean()
    count = max(SAMPLE_COUNT, round(FAST_FRACTION * len(frame_speed)))
    frames = np.sort(frame_speed.nlargest(count).index.to_numpy(int))
    return frames[_choose_cheapest(video, declared.convert_frames(frames), SAMPLE_COUNT)]


def _choose_cheapest(video: Video, frames: np.ndarray, count: int) -> np.ndarray:
    """Return the index of the frame nearest to a keyframe in each of `count` parts of `frames`."""
    cost = video.get_decoding_cost(frames)
    parts = np.array_split(np.arange(len(frames)), count)
    return np.array([part[cost[part].argmin()] for part in parts if len(part)], int)


def _estimate_background(video: Video) -> Background | None:
    frames = _choose_cheapest(video, np.arange(len(video)), BACKGROUND_FRAME_COUNT)
    thumbnails = [make_thumbnail(pixels) for _, pixels in video.read_frames(frames)]
    if len(thumbnails) < MIN_SAMPLE_COUNT:
        return None
    return Background.from_thumbnails(thumbnails, video.size)


def _list_strides(video: Video) -> list[float]:
    frame_rate = (len(video) - 1) / (video.seconds[-1] or np.inf)
    fractional = (round(float(frame_rate) / rate, 6) for rate in RESAMPLED_RATES)
    return [*range(1, MAX_STRIDE + 1), *(s for s in fractional if 1.1 < s < MAX_STRIDE)]


def _list_scales(table: pd.DataFrame, video: Video) -> list[float]:
    """List the factors by which the boxes could be enlarged and mostly stay within the frame."""
    median_extent = np.quantile(
        to_corners(table[BOX].to_numpy())[:, 2:] / video.size, 0.5, axis=0
    ).max()
    scales = {2.0, 3.0, 4.0, *(video.size[0] / width for width in COMMON_WIDTHS)}
    return sorted(
        scale
        for scale in scales
        if scale * MIN_RELATIVE_EXTENT > 1 and scale * median_extent <= 1.1
    )


def _measure_fit(
    candidates: list[Alignment],
    samples: dict[int, np.ndarray],
    video: Video,
    background: Background,
) -> dict[Alignment, np.ndarray]:
    """Return each sample's contrast and the changed fraction of its boxes, shape [2, S]."""
    measurements = {alignment: np.full((2, len(samples)), np.nan) for alignment in candidates}
    requests = defaultdict(list)
    for alignment in candidates:
        frames = alignment.convert_frames(np.array(list(samples)))
        for index, (frame, box) in enumerate(zip(frames.tolist(), samples.values(), strict=True)):
            requests[frame].append((alignment, index, alignment.convert_boxes(box)))
    for frame, pixels in video.read_frames(np.array(list(requests), int)):
        is_changed, is_foreground = background.compute_masks(make_thumbnail(pixels))
        for alignment, index, box in requests[frame]:
            box_pixels = is_changed[background.rasterize_boxes(box)]
            changed_fraction = box_pixels.mean() if box_pixels.size else np.nan
            contrast = background.measure_contrast(is_foreground, box)
            measurements[alignment][:, index] = contrast, changed_fraction
    return measurements


def _choose_alignment(
    contrasts: dict[Alignment, np.ndarray], declared: Alignment, last_frame: int
) -> Alignment:
    best = max(contrasts, key=lambda key: np.nan_to_num(contrasts[key]).mean(), default=declared)
    if best == declared or not is_significantly_higher(contrasts[best], contrasts[declared]):
        return declared
    # Of the candidates that give nearly the same frames, the most common comes first.
    return next(
        candidate
        for candidate, contrast in contrasts.items()
        if (candidate.has_centers, candidate.scale) == (best.has_centers, best.scale)
        and abs(candidate.stride - best.stride) * last_frame < best.stride
        and not is_significantly_higher(contrasts[best], contrast)
    )


def _report_alignment(
    best: Alignment,
    declared: Alignment,
    tracks: TrackFile,
    video: Video,
    stride: float | None,
) -> None:
    if best.scale != 1:
        raise InputError(
            f"{tracks.path}: its boxes fit {video.path} only when they are about {best.scale:.2g} "
            "times as large, so a smaller copy was tracked. Scale them to "
            f"{video.size[0]} x {video.size[1]}, or track the video at that size."
        )
    if best.stride != declared.stride:
        message = f"{tracks.path}: its boxes fit {video.path} with a `stride` of {best.stride:.4g}"
        if stride is not None:
            raise InputError(f"{message}, but the manifest gives {stride:g}. Correct the cell.")
        _log.warning("%s, so that stride is used.", message)
    if best.has_centers:
        _log.warning("%s: x and y are the centres of its boxes, and are converted.", tracks.path)
