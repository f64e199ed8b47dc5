"""Describes the visits: how long they last, which the footage cuts short, and who came back."""

from itertools import pairwise

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.visits import MAX_ABSENCE_SECONDS
from tfusion_plugin.report.units import DAY, TimeUnit
from tfusion_plugin.sightings import Sightings, convert_to_timestamps

MAX_BIN_COUNT = 10
BOUNDARY_TOLERANCE_SECONDS = 2.0
"""A track that ends this close to the end of the footage was still in view then."""
BOUNDARY_TOLERANCE_FRACTION = 0.02
"""The same tolerance as a fraction of the median track, for times in an unknown unit."""
MAX_INDEXED_VIDEO_COUNT = 100
"""Finding a video's length reads the whole file, so a site of more videos goes without."""


def build_visit_table(sightings: Sightings, tracks: pd.DataFrame, unit: TimeUnit) -> pd.DataFrame:
    """Tabulate each visit's `identity`, `entry`, `exit`, `duration` and `is_cut_short`.

    A visit is cut short if the person is in view when the footage begins or ends. That is assumed
    at the ends of a video, and where several people appear first or disappear last together.
    """
    durations = tracks["end"] - tracks["start"]
    tolerance = BOUNDARY_TOLERANCE_FRACTION * durations.median()
    tolerance = BOUNDARY_TOLERANCE_SECONDS if unit.is_seconds else tolerance
    sources = [_number_sessions(tracks, unit)]
    if sightings.frame is not None and sightings.path is not None:
        sources.append(pd.Series(sightings.path[tracks["first_row"]]))
    is_cut_short = pd.Series(False, tracks.index)
    margins = _measure_video_margins(sightings, tracks)
    for outward_time, margin in zip((-tracks["start"], tracks["end"]), margins, strict=True):
        is_at_boundary = margin <= tolerance
        for source in sources:
            is_extreme = outward_time >= outward_time.groupby(source).transform("max") - tolerance
            people = tracks["identity"].where(is_extreme & (durations > 0))
            is_at_boundary |= people.notna() & (people.groupby(source).transform("nunique") > 1)
        visit_extreme = outward_time.groupby(tracks["visit"]).transform("max")
        is_cut_short |= is_at_boundary & (outward_time >= visit_extreme - tolerance)
    visits = tracks.groupby("visit")
    columns = {
        "identity": visits["identity"].first(),
        "entry": visits["entry"].min(),
        "exit": visits["exit"].max(),
        "duration": visits["end"].max() - visits["start"].min(),
        "is_cut_short": is_cut_short.groupby(tracks["visit"]).any(),
    }
    return pd.DataFrame(columns)


def tabulate_stays(visits: pd.DataFrame, unit: TimeUnit) -> pd.DataFrame:
    """Count the `visits`, and those `cut_short`, in ranges of `stay` that grow geometrically.

    The table is empty if all durations fall into one range.
    """
    visits = visits.dropna(subset="duration")
    durations, edges = visits["duration"].to_numpy(), unit.round_durations
    low, high = np.quantile(durations[durations > 0], [0.02, 0.995]) if durations.any() else (0, 0)
    edges = edges[(edges > low) & (edges <= high)]
    edges = edges[:: len(edges) // MAX_BIN_COUNT + 1]
    if not (names := [*map(unit.format_duration, edges)]):
        return pd.DataFrame(columns=["stay", "visits", "cut_short"])
    labels = [f"under {names[0]}", *map(" to ".join, pairwise(names)), f"{names[-1]} or more"]
    bins = edges.searchsorted(durations, "right")
    columns = {
        "stay": labels,
        "visits": np.bincount(bins, minlength=len(labels)),
        "cut_short": np.bincount(bins[visits["is_cut_short"]], minlength=len(labels)),
    }
    return pd.DataFrame(columns)


def tabulate_days(tracks: pd.DataFrame) -> pd.DataFrame:
    """Count the `people` of each local `day`: `new`, and `returning` from an earlier day.

    A first visit that merely crosses midnight counts on its first day only.
    """
    tracks = tracks.dropna(subset="entry")
    by_person = tracks.groupby("identity")
    day, first_entry = tracks["entry"] // DAY, by_person["entry"].transform("min")
    is_new = day == first_entry // DAY
    is_returning = ~is_new & (tracks["entry"] - first_entry > MAX_ABSENCE_SECONDS)
    new, returning = (
        tracks["identity"].where(mask).groupby(day).nunique() for mask in (is_new, is_returning)
    )
    table = pd.DataFrame({"people": new + returning, "new": new, "returning": returning})
    table = table[table["people"] > 0]
    dates = pd.to_datetime(table.index, unit="D").strftime("%Y-%m-%d")
    return table.set_axis(dates.rename("day")).reset_index()


def _number_sessions(tracks: pd.DataFrame, unit: TimeUnit) -> pd.Series:
    """Number the stretches of footage, which a new timeline or a night without tracks separates."""
    tracks = tracks.sort_values("start")
    pause = tracks["start"] - tracks["end"].cummax().shift()
    is_first = (tracks["timeline"].diff() != 0) | (unit.is_seconds & (pause > MAX_ABSENCE_SECONDS))
    return is_first.cumsum().sort_index()


def _measure_video_margins(sightings: Sightings, tracks: pd.DataFrame) -> np.ndarray:
    """Measure the seconds [2, T] of each track's video before and after it; NaN if unknown."""
    margins = np.full((2, len(tracks)), np.nan)
    if sightings.frame_span is None or sightings.frame is None or sightings.path is None:
        return margins
    rows = tracks["first_row"].to_numpy()
    indices_by_path = tracks.groupby(sightings.path[rows]).indices
    if len(indices_by_path) > MAX_INDEXED_VIDEO_COUNT:
        return margins

    from tfusion_plugin.data.video.decoding import open_video  # imports PyAV, which is slow

    timestamps, frames = sightings.get_timestamps()[rows], sightings.frame[rows]
    first, last = (convert_to_timestamps(tracks[c].to_numpy()) for c in ("first_seen", "last_seen"))
    for path, indices in indices_by_path.items():
        try:
            seconds = open_video(str(path)).seconds if frames[indices].min() >= 0 else np.empty(0)
        except InputError:  # the page reports unreadable videos along with its thumbnails
            continue
        if frames[indices].max() < len(seconds) > 0:
            video_start = timestamps[indices] - seconds[frames[indices]]
            margins[0, indices] = first[indices] - video_start
            margins[1, indices] = video_start + seconds[-1] - last[indices]
    return margins
