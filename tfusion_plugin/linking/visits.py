"""Groups a person's tracks into visits, and into stops that one or several cameras see."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfusion_plugin.sightings import Sightings

MAX_ABSENCE_SECONDS = 10 * 3600
"""A longer absence ends a visit. It exceeds a 9 h shift, and is less than 11 h between two."""
MIN_SIMULTANEOUS_FRACTION = 0.5
"""Tracks that overlap for less of the shorter one are a move from one view into the next."""
STOP_SEPARATOR, CAMERA_SEPARATOR = " > ", " + "


@dataclass
class Stop:
    """Consecutive tracks of one person in one camera, or in cameras that see them at once.

    Attributes:
        group: The visit or identity that the tracks belong to.
        cameras: The names of their cameras.
        first_track: The index of the track that begins first.
        last_track: The index of the track that ends last.
    """

    group: int
    cameras: set[str]
    first_track: int
    last_track: int


def has_times_in_seconds(sightings: Sightings) -> bool:
    """Return whether the times are date-times or positions in videos, rather than any numbers."""
    is_datetime = sightings.time is not None and sightings.time.dtype.kind == "M"
    return is_datetime or (sightings.frame is not None and bool((sightings.frame >= 0).all()))


def assign_visits(tracks: pd.DataFrame, is_seconds: bool) -> np.ndarray:
    """Number the visit [T] of each of `tracks`, in order of identity and then of time.

    A visit ends with its timeline or, if times count seconds, after `MAX_ABSENCE_SECONDS` unseen.
    A track without a time joins its person's last visit.
    """
    tracks = tracks.reset_index(drop=True).sort_values(["identity", "start"])
    absence = tracks["start"] - tracks.groupby("identity")["end"].cummax().shift()
    is_return = (tracks["timeline"].diff() != 0) | (is_seconds & (absence > MAX_ABSENCE_SECONDS))
    is_first = (tracks["identity"].diff() != 0) | (is_return & tracks["start"].notna())
    return is_first.cumsum().sort_index().to_numpy(int) - 1


def find_stops(tracks: pd.DataFrame, group: np.ndarray) -> list[Stop]:
    """List the stops of each `group` [T] of `tracks`, in order of group and then of time."""
    start, end = tracks["start"].tolist(), tracks["end"].tolist()
    cameras, groups = tracks["camera"].astype(str).tolist(), group.tolist()

    def append_stop(stops: list[Stop], stop: Stop, is_continuation: bool) -> None:
        if not (is_continuation and stops[-1].group == stop.group):
            stops.append(stop)
            return
        stops[-1].cameras |= stop.cameras
        stops[-1].last_track = max(stops[-1].last_track, stop.last_track, key=end.__getitem__)

    def is_simultaneous(earlier: int, later: int) -> bool:
        shorter = min(end[earlier] - start[earlier], end[later] - start[later])
        return end[earlier] - start[later] >= MIN_SIMULTANEOUS_FRACTION * shorter

    simultaneous: list[Stop] = []
    for track in np.lexsort((start, group)).tolist():
        is_joined = bool(simultaneous) and is_simultaneous(simultaneous[-1].last_track, track)
        append_stop(simultaneous, Stop(groups[track], {cameras[track]}, track, track), is_joined)
    # Someone whom some of a stop's cameras see before or after the others has not moved on.
    stops: list[Stop] = []
    for stop in simultaneous:
        previous = stops[-1].cameras if stops else None
        is_nested = previous is not None and (previous <= stop.cameras or previous >= stop.cameras)
        append_stop(stops, stop, is_nested)
    return stops


def format_routes(stops: Sequence[Stop]) -> pd.Series:
    """Format the stops of each group as in `door > hall + stairs`, indexed by group."""
    labels: dict[int, list[str]] = {}
    for stop in stops:
        labels.setdefault(stop.group, []).append(CAMERA_SEPARATOR.join(sorted(stop.cameras)))
    return pd.Series({key: STOP_SEPARATOR.join(route) for key, route in labels.items()}, dtype=str)
