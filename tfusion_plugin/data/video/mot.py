"""Writing copies of tracks files in which identities replace the tracker's ids."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.table import read_text
from tfusion_plugin.data.video.alignment import select_boxes
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.data.video.layouts import MOT
from tfusion_plugin.data.video.track_files import TrackFile, read_tracks
from tfusion_plugin.errors import InputError
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.atomic import write_text
from tfusion_plugin.storage.outputs import OutputType, check_output

MAX_CAMERA_PREFIX_BYTES = 100
"""The limit for the camera names that start a file name. File systems allow 255 bytes in total."""
_REQUIRED_COLUMNS = "tracks", "camera", "path", "frame", "tracker_id", "frame_span"


@dataclass(frozen=True, eq=False)
class _Copy:
    """One output file.

    Attributes:
        source: The tracks file or label directory that it copies.
        videos: For each video in `source`, its sampled boxes, indexed by row of the sightings.
    """

    source: Path
    videos: list[pd.DataFrame]


def check_mot_outputs(sightings: Sightings, output_directory: Path) -> None:
    """Raise the errors of `write_mot` before the identities are computed."""
    _plan_copies(sightings, output_directory)


def write_mot(sightings: Sightings, identity: np.ndarray, output_directory: Path) -> list[Path]:
    """Copy each tracks file of `sightings` line for line, with identities as the ids.

    A box gets the identity of the row whose stretch of the track contains it, or -1 if it is in no
    track of a person. Without a `trajectory` or a time, the nearest row of its track is used.

    Args:
        sightings: N rows that were extracted from videos.
        identity: Each row's identity, shape [N].
        output_directory: The directory for the copies.

    Returns:
        The paths of the copies.

    Raises:
        InputError: `sightings` are not from videos, a tracks file has changed since extraction, or
            a copy would replace an input or a file of another type.
    """
    copies = _plan_copies(sightings, output_directory)
    for path, copy in copies.items():
        tracks = read_tracks(copy.source, copy.videos[0]["classes"].iloc[0])
        line_identity = pd.Series(-1, tracks.table.index)
        for samples in copy.videos:
            # Older feature files lack `tracker_frame`, and had no stride.
            frame = samples.get("tracker_frame", samples["frame"] + tracks.first_frame)
            rows = _assign_rows(_select_lines(tracks, samples), samples.assign(frame=frame))
            line_identity[rows.index] = identity[rows]
        if copy.source.is_dir():
            write_text(_format_as_mot(tracks, copy.videos[0], line_identity), path)
        else:
            write_text(_replace_ids(tracks, line_identity), path)
    return list(copies)


def label_boxes(boxes: pd.DataFrame, sightings: Sightings, identity: np.ndarray) -> pd.DataFrame:
    """Replace the `id` of one video's `boxes` by the `identity` [N] of its `sightings`."""
    line_identity = pd.Series(-1, boxes.index)
    if len(sightings):
        lines = boxes[["id", "tracker_frame"]].set_axis(["id", "frame"], axis=1)
        samples = _tabulate_samples(sightings)
        rows = _assign_rows(lines, samples.assign(frame=samples["tracker_frame"]))
        line_identity[rows.index] = identity[rows]
    return boxes.assign(id=line_identity)


def format_mot(boxes: pd.DataFrame) -> str:
    """Format `boxes` in pixels, whose `frame` counts from 0, as MOTChallenge's lines."""
    table = boxes.assign(frame=boxes["frame"] + 1, x=-1, y=-1, z=-1)
    table = table.fillna({"confidence": 1}).sort_values("frame", kind="stable")
    return table[[*MOT[:7], "x", "y", "z"]].round(3).to_csv(header=False, index=False)


def _plan_copies(sightings: Sightings, output_directory: Path) -> dict[Path, _Copy]:
    """Group the rows by output path, and validate the tracks files and those paths."""
    copies: dict[object, _Copy] = {}
    read_cached_tracks = lru_cache(1)(read_tracks)
    samples_by_video = _tabulate_samples(sightings).groupby(["tracks", "camera", "path"])
    for (tracks_path, *video), samples in samples_by_video:
        tracks = read_cached_tracks(Path(tracks_path), samples["classes"].iloc[0])
        _check_unchanged(tracks, samples)
        is_shared = tracks.has_several_cameras and tracks.path.is_file()
        key = tracks_path if is_shared else (tracks_path, *video)
        copies.setdefault(key, _Copy(tracks.path, [])).videos.append(samples)
    paths = [output_directory / name for name in _choose_file_names([*copies.values()])]
    sources = {copy.source for copy in copies.values()}
    for path in paths:
        output_type = OutputType("copy with identities", (path.suffix.lower(),), is_tracks_file)
        check_output(path, output_type, *sources)
    return dict(zip(paths, copies.values(), strict=True))


def _tabulate_samples(sightings: Sightings) -> pd.DataFrame:
    """Return the rows that are from videos, with the columns that locate them in a tracks file."""
    columns = sightings.get_columns()
    if missing := [name for name in _REQUIRED_COLUMNS if name not in columns]:
        raise InputError(
            f"--mot needs features of videos, but these have no `{missing[0]}` column. "
            "Extract a manifest with `tracks`."
        )
    samples = pd.DataFrame({name: columns[name] for name in _REQUIRED_COLUMNS[:-1]})
    samples[["first", "last"]] = columns["frame_span"].astype(np.int64)
    samples["classes"] = columns.get("classes", "")
    if "tracker_frame" in columns:
        samples["tracker_frame"] = columns["tracker_frame"]
    samples["timestamp"] = sightings.get_timestamps()
    trajectory = columns.get("trajectory", np.zeros((len(samples), 1, 5)))
    samples[["stretch_start", "stretch_end"]] = trajectory[:, [0, -1], 0]
    return samples[samples["frame"] >= 0].astype({"camera": str})


def _choose_file_names(copies: list[_Copy]) -> list[str]:
    """Name copies `<camera>_<file>`, adding the parent directory and then a number if needed."""
    names = [_format_file_name(copy) for copy in copies]
    for is_numbered in (False, True):
        name_counts = Counter(map(str.casefold, names))
        names = [
            _format_file_name(copy, copy.source.parent.name, *[str(number)] * is_numbered)
            if name_counts[name.casefold()] > 1
            else name
            for number, (name, copy) in enumerate(zip(names, copies, strict=True), 1)
        ]
    return names


def _format_file_name(copy: _Copy, *infixes: str) -> str:
    prefix = "+".join(dict.fromkeys(samples["camera"].iloc[0] for samples in copy.videos))
    source_name = copy.source.name + ".txt" * copy.source.is_dir()
    return sanitize_file_name("_".join([shorten_name(prefix), *infixes, source_name]))


def shorten_name(text: str) -> str:
    """Cut `text` to a length at which two such parts and a suffix make a valid file name."""
    return text.encode(errors="replace")[:MAX_CAMERA_PREFIX_BYTES].decode(errors="ignore")


def sanitize_file_name(text: str) -> str:
    """Replace the characters that would hide a file, or that some file system rejects."""
    return re.sub(r'^\.|[\0-\x1f/\\:*?"<>|]', "_", text)


def is_tracks_file(path: Path) -> bool:
    """Return whether `path` holds a tracker's boxes, so that other boxes may replace it."""
    try:
        read_tracks(path)
    except InputError as error:  # a copy may have only the id -1, or need the manifest's `classes`
        return "have no ids" in str(error) or "`classes`" in str(error)
    return True


def _select_lines(tracks: TrackFile, samples: pd.DataFrame) -> pd.DataFrame:
    """Return the `id` and `frame` of each line of the video that `samples` are from."""
    return tracks.select_video(*samples[["camera", "path"]].iloc[0])[["id", "frame"]]


def _check_unchanged(tracks: TrackFile, samples: pd.DataFrame) -> None:
    """Raise unless the first and last box of each sampled track are still in the file."""
    lines = pd.MultiIndex.from_frame(_select_lines(tracks, samples))
    for bound in ("first", "last"):
        if not pd.MultiIndex.from_frame(samples[["tracker_id", bound]]).isin(lines).all():
            raise InputError(f"{tracks.path} has changed since it was extracted. Extract it again.")


def _assign_rows(lines: pd.DataFrame, samples: pd.DataFrame) -> pd.Series:
    """Map each line of a sampled track to the row of the sightings whose stretch contains it.

    `frame` is the tracker's own number in both tables.
    """
    lines = lines.rename_axis("line").reset_index().sort_values("frame")
    samples = samples.rename(columns={"tracker_id": "id"}).rename_axis("row").reset_index()
    samples = samples.astype({"id": np.int64, "frame": np.int64})
    spans = samples[["id", "first", "last"]].drop_duplicates().sort_values("first")
    lines = pd.merge_asof(lines, spans, left_on="frame", right_on="first", by="id")
    lines = lines[lines["frame"] <= lines["last"]].astype({"first": np.int64})
    samples = samples.sort_values("frame")
    samples = samples.assign(frame=_find_first_frames(samples)).sort_values("frame", kind="stable")
    return pd.merge_asof(lines, samples, on="frame", by=["id", "first"]).set_index("line")["row"]


def _find_first_frames(samples: pd.DataFrame) -> pd.Series:
    """Find the first tracker frame of the stretch of each of `samples`, which are sorted by frame.

    The boundary lies midway between two stretches. Its frame is interpolated between those of the
    two samples, so that neither the frame rate nor the stride needs to be known.
    """
    previous = samples.groupby(["id", "first"])[["frame", "timestamp", "stretch_end"]].shift()
    interval = samples["timestamp"] - previous["timestamp"]
    shift = (previous["stretch_end"] + samples["stretch_start"]) / interval
    fraction = (1 + shift.fillna(0).clip(-1, 1)) / 2
    boundary = previous["frame"] + fraction * (samples["frame"] - previous["frame"])
    first_frame = np.minimum(np.floor(boundary) + 1, samples["frame"])
    return first_frame.fillna(samples["first"]).astype(np.int64)


def _format_as_mot(tracks: TrackFile, samples: pd.DataFrame, line_identity: pd.Series) -> str:
    """Format one video's part of a label directory as MOTChallenge's lines, in pixels."""
    camera, path = samples[["camera", "path"]].iloc[0]
    return format_mot(select_boxes(tracks, camera, open_video(path)).assign(id=line_identity))


def _replace_ids(tracks: TrackFile, line_identity: pd.Series) -> str:
    """Return the text of the tracks file with new ids, and every other character unchanged."""
    separator = "[ \t]+" if tracks.separator == " " else re.escape(tracks.separator)
    cell = rf'(?:"[^"]*")+|[^{tracks.separator}\r\n]*'
    id_pattern = re.compile(rf"( *(?:(?:{cell}){separator} *){{{tracks.id_column}}})(?:{cell})")
    lines = io.StringIO(read_text(tracks.path)[0], newline="").readlines()
    if len(lines) > sum(1 for _ in csv.reader(lines, delimiter=tracks.separator)):
        raise InputError(f"{tracks.path} has line breaks within cells. Remove those columns.")
    for line, identity in line_identity.items():
        lines[line - 1] = id_pattern.sub(rf"\g<1>{identity}", lines[line - 1], count=1)
    return "".join(lines)
