"""The videos of a run, with their cameras and start times, from paths or a manifest."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.manifest import VIDEO_SUFFIXES, parse_strides, resolve_path
from tfusion_plugin.data.table import read_table
from tfusion_plugin.data.timestamps import UNKNOWN, has_zones, infer_time_zone, parse_timestamps
from tfusion_plugin.data.video.decoding import Video, open_video
from tfusion_plugin.data.video.mot import sanitize_file_name, shorten_name
from tfusion_plugin.data.video.packets import open_stream
from tfusion_plugin.data.video.rows import check_start_time
from tfusion_plugin.data.video.sequences import find_sequence_info
from tfusion_plugin.errors import InputError, format_error_list
from tfusion_plugin.pipeline.streams import contains_url
from tfusion_plugin.sightings import check_cameras
from tfusion_plugin.storage.atomic import TABLE_SUFFIXES

OPTIONAL_COLUMNS = "time", "recording", "tracks", "stride", "classes"
MIN_CREATION_YEAR = 1990
"""Encoders without a clock write the start of their epoch: 1904 or 1970."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VideoSource:
    """One video of a run.

    Attributes:
        video: Its index of frames.
        camera: Its camera's name.
        name: The stem of its output files, which no other video of the run has.
        start: The time of its first frame, as a date-time or in seconds.
        zoned: Whether `start` had a time zone.
        time_zone: The UTC offset of the manifest's times, or None.
        recording: The name of its clock, or "" for the camera's own.
        tracks: The path of a tracker's file, or "" to detect and track.
        stride: The manifest's `stride`, or None.
        classes: The manifest's `classes`, separated by `;`.
    """

    video: Video
    camera: str
    name: str
    start: np.ndarray
    zoned: bool
    time_zone: str | None
    recording: str
    tracks: str
    stride: float | None
    classes: str


def list_sources(paths: Sequence[str | Path], date_format: str = "") -> list[VideoSource]:
    """Open and validate videos, directories of videos, or one manifest.

    Raises:
        InputError: One error that lists every invalid video.
    """
    table = _tabulate_inputs([Path(path).expanduser() for path in paths])
    table = table.reindex(columns=["path", "camera", *OPTIONAL_COLUMNS], fill_value="")
    start, zoned = _parse_start_times(table["time"], date_format)
    listed_times = table["time"][~np.isnan(start)]
    time_zone = infer_time_zone(listed_times, date_format) if zoned and len(listed_times) else None
    strides = parse_strides(table)
    videos = _open_videos(table, start, strides)
    check_cameras(table["camera"].to_numpy(str))
    start, zoned, is_unknown = _complete_start_times(videos, start, zoned)
    names = _name_outputs(table)
    return [
        VideoSource(
            video,
            row.camera,
            names[index],
            start[index],
            zoned,
            time_zone,
            _name_clock(video) if is_unknown[index] and not row.recording else row.recording,
            row.tracks,
            None if np.isnan(strides.iloc[index]) else strides.iloc[index],
            row.classes,
        )
        for index, (video, row) in enumerate(zip(videos, table.itertuples(), strict=True))
    ]


def _tabulate_inputs(paths: list[Path]) -> pd.DataFrame:
    """Return text cells with absolute paths. A manifest's rows are indexed by line, others by 0."""
    _reject_urls(*paths)
    if any(path.suffix.lower() in TABLE_SUFFIXES for path in paths):
        if len(paths) > 1:
            raise InputError("Give either videos or one manifest, which lists them all.")
        table = read_table(paths[0], ("path", "camera"), OPTIONAL_COLUMNS)
        directory = str(paths[0].absolute().parent)
        for name in {"path", "tracks"} & {*table}:
            table[name] = [cell and resolve_path(directory, cell) for cell in table[name]]
        return table.assign(camera=table["camera"].str.replace("\xa0", " "))
    files = [file for path in paths for file in _expand_directory(path)]
    if not files:
        raise InputError(f"There is no video in {', '.join(map(str, paths)) or 'the arguments'}.")
    stem, count = Counter(file.stem for file in files).most_common(1)[0]
    if count > 1:
        raise InputError(
            f'{count} videos are named "{stem}", so their cameras cannot be told apart. List them '
            "in a CSV manifest with the columns path and camera."
        )
    rows = [(str(file.absolute()), file.stem) for file in files]
    return pd.DataFrame(rows, [0] * len(rows), ["path", "camera"], dtype=object)


def _reject_urls(*paths: str | Path) -> None:
    """Raise an InputError if one of `paths` is a URL, without quoting its password."""
    if any(map(contains_url, paths)):
        raise InputError("A path is a URL. Give streams to `tfusion live --stream`.")


def _expand_directory(path: Path) -> list[Path]:
    if not os.path.isdir(path) or find_sequence_info(path):
        return [path]
    return [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in VIDEO_SUFFIXES]


def _parse_start_times(cells: pd.Series, date_format: str) -> tuple[np.ndarray, bool]:
    """Parse `time`. Where no cell has one, the result is all NaT and counts as zoned."""
    if _is_blank(cells).all():
        return np.full(len(cells), np.datetime64("NaT", "us")), True
    cells = cells.mask(_is_blank(cells), UNKNOWN)
    return parse_timestamps(cells, date_format), has_zones(cells, date_format)


def _is_blank(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(["", UNKNOWN])


def _open_videos(table: pd.DataFrame, start: np.ndarray, strides: pd.Series) -> list[Video]:
    checks = {
        "camera": (table["camera"] == "", "is empty"),
        "time": (np.isnan(start) & ~_is_blank(table["time"]), "is no time like the others"),
        "stride": (strides.isna() & (table["stride"] != ""), "is no number of 1 or more"),
        "path": (table.duplicated(["path", "camera"]), "is listed twice"),
    }
    videos, errors = [], []
    for index, (line, row) in enumerate(table.iterrows()):
        try:
            _reject_urls(row["path"], row["tracks"])
            for name, (is_invalid, message) in checks.items():
                if np.asarray(is_invalid)[index]:
                    raise InputError(f'the {name} "{row[name][:200]}" {message}.')
            check_start_time(start[index])
            videos.append(open_video(row["path"]))
        except InputError as error:
            errors.append(f"line {line}: {error}" if line else str(error))
    if errors:
        raise InputError(f"Correct or remove these videos:{format_error_list(errors)}")
    return videos


def _complete_start_times(
    videos: list[Video], start: np.ndarray, zoned: bool
) -> tuple[np.ndarray, bool, np.ndarray]:
    """Fill in missing starts. Returns them, whether they are zoned, and which remain unknown."""
    start = start.copy()
    if zoned:  # a container's time is in UTC, which cannot be compared with a local time
        for index in np.flatnonzero(np.isnan(start)):
            start[index] = _read_creation_time(videos[index])
    is_unknown = np.isnan(start)
    if is_unknown.any():
        names = [Path(video.path).name for video in np.array(videos, object)[is_unknown]]
        _log.warning(
            "The start time is unknown for %s. Offsets between the cameras are estimated from the "
            "people in them. To give the starts, list path, camera and time in a CSV manifest.",
            ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5),
        )
    if is_unknown.all():
        return np.zeros(len(start)), False, is_unknown
    start[is_unknown] = start[~is_unknown].min()
    return start, zoned, is_unknown


def _read_creation_time(video: Video) -> np.datetime64:
    if not find_sequence_info(video.path):
        with open_stream(video.path) as stream:
            text = stream.container.metadata.get("creation_time", "")
        time = pd.to_datetime(text, utc=True, errors="coerce")
        if time.year >= MIN_CREATION_YEAR:
            return time.tz_localize(None).to_datetime64()
    return np.datetime64("NaT", "us")


def _name_clock(video: Video) -> str:
    """Name the clock of a video without a start. A registry must tell it from tomorrow's."""
    return f"{Path(video.path).name} ({os.path.getsize(video.path)} bytes)"


def _name_outputs(table: pd.DataFrame) -> list[str]:
    """Return `<camera>_<stem>` for each video, followed by a number where that repeats."""
    names, taken = [], set[str]()
    for camera, path in zip(table["camera"], table["path"], strict=True):
        name = base = sanitize_file_name(f"{shorten_name(camera)}_{shorten_name(Path(path).stem)}")
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{base}_{number}"
        taken.add(name.casefold())
        names.append(name)
    return names
