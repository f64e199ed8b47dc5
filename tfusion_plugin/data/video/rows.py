"""Expansion of a manifest's video rows into one row for each sampled box."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tfusion_plugin.data.images import ListedPath
from tfusion_plugin.data.video.content import find_alignment
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.data.video.sampling import sample_tracks
from tfusion_plugin.data.video.track_files import read_tracks
from tfusion_plugin.errors import InputError, format_error_list

MAX_TIMESTAMP = 1e11
"""A larger timestamp has a finer unit than seconds, in which it would be past the year 5000."""

Columns = dict[str, np.ndarray]


def expand_video_rows(
    columns: Columns, paths: Sequence[ListedPath], source: str | Path
) -> tuple[Columns, np.ndarray]:
    """Replace each video's row by the boxes sampled from its tracks, and keep the images' rows.

    Args:
        columns: The manifest's columns, each with N rows. A video's row has a `tracks` cell.
        paths: The image or video of each of the N rows.
        source: The manifest, for messages.

    Returns:
        The expanded columns, each with M rows, and the manifest row of each, shape [M].

    Raises:
        InputError: A video or its tracks file is invalid, or no row remains.
    """
    samples_by_row = _sample_videos(columns, paths, source)
    row_counts = np.ones(len(paths), int)
    row_counts[[*samples_by_row]] = [len(samples["frame"]) for samples in samples_by_row.values()]
    if not row_counts.any():
        raise InputError(f"{source}: the tracks files hold no track. Check the tracker's output.")
    source_row = np.repeat(np.arange(len(paths)), row_counts)
    columns = {name: column[source_row] for name, column in columns.items() if name != "stride"}
    is_video, start_time = columns["tracks"] != "", columns["time"]

    def gather_column(name: str, image_value: float) -> np.ndarray:
        values = np.concatenate([samples[name] for samples in samples_by_row.values()])
        column = np.full((len(source_row), *values.shape[1:]), image_value, values.dtype)
        column[is_video] = values
        return column

    for name in ("frame", "tracker_id", "tracker_frame", "frame_span"):
        columns[name] = gather_column(name, -1)
    video_track = gather_column("track", -1)
    return columns | {
        "box": gather_column("box", 0) + columns.get("box", 0),
        "quality": gather_column("quality", 1),
        "trajectory": gather_column("trajectory", 0),
        "time": add_seconds(start_time, gather_column("time", 0)),
        "span": add_seconds(start_time[:, None], gather_column("span", np.nan)),
        "track": _assign_track_ids(columns.get("track"), video_track, is_video, source_row),
    }, source_row


def _sample_videos(
    columns: Columns, paths: Sequence[ListedPath], source: str | Path
) -> dict[int, Columns]:
    """Return the sampled boxes by manifest row, or raise one error for all invalid videos."""
    samples_by_row, errors, first_lines = {}, [], dict[tuple[str, ...], int]()
    read_cached_tracks = lru_cache(1)(read_tracks)  # AI City has one file for all cameras
    video_rows = np.flatnonzero(columns["tracks"] != "").tolist()
    for row in tqdm(video_rows, "Checking videos", leave=False, disable=None):
        path, line = paths[row], paths[row].line
        tracks_path, camera, time = (columns[name][row] for name in ("tracks", "camera", "time"))
        try:
            first_line = first_lines.setdefault((path, tracks_path, camera, str(time)), line)
            if first_line != line:
                raise InputError(f"it repeats line {first_line}. Remove it.")
            check_start_time(time)
            classes = str(columns["classes"][row]) if "classes" in columns else ""
            inputs = read_cached_tracks(Path(tracks_path), classes), str(camera), open_video(path)
            stride = float(columns["stride"][row]) or None
            samples_by_row[row] = sample_tracks(*inputs, find_alignment(*inputs, stride))
        except InputError as error:
            errors.append(f"line {line}: {error}".replace("\n", "\n  "))
    if errors:
        raise InputError(f"{source} has invalid video rows:{format_error_list(errors)}")
    return samples_by_row


def check_start_time(time: float | np.datetime64) -> None:
    """Raise an InputError if a video's start `time` is a number in a finer unit than seconds."""
    if isinstance(time, float) and abs(time) > MAX_TIMESTAMP:
        raise InputError(f"the time {time:.0f} is not in seconds. Give seconds or a date.")


def add_seconds(timestamp: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Add `seconds` to a `timestamp` that is a date-time or a number of seconds."""
    if timestamp.dtype.kind == "M":
        seconds = np.round(seconds * 1e6).astype("timedelta64[us]")
    return timestamp + seconds


def _assign_track_ids(
    image_track: np.ndarray | None,
    video_track: np.ndarray,
    is_video: np.ndarray,
    source_row: np.ndarray,
) -> np.ndarray:
    """Give each video's tracks ids that neither another video nor an image's row has."""
    keys = source_row * (video_track.max() + 2) + video_track
    unique_id = np.unique(keys, return_inverse=True)[1]
    if image_track is None:
        return np.where(is_video, unique_id, -1)
    if image_track.dtype.kind == "i":
        return np.where(is_video, unique_id + image_track.max(initial=-1) + 1, image_track)
    return np.where(is_video, np.char.add("video track ", unique_id.astype(str)), image_track)
