"""Follows each visit from camera to camera: single transitions, whole routes and overlaps."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfusion_plugin.linking.visits import Stop, format_routes
from tfusion_plugin.report.routes import Route

MAX_ROUTE_STOP_COUNT = 8
"""A visit of more stops is somebody's working day, whose route nobody else repeats."""


def list_transitions(tracks: pd.DataFrame, stops: Sequence[Stop]) -> pd.DataFrame:
    """List the moves between the consecutive `stops` of a visit.

    Returns:
        The columns `identity`, `from`, `to` and `gap`, which is the time from exit to entry.
        The index is that of the track which each move leaves.
    """
    visit = np.array([stop.group for stop in stops], int)
    is_move = visit[:-1] == visit[1:]
    earlier = tracks.iloc[np.array([stop.last_track for stop in stops[:-1]], int)[is_move]]
    later = tracks.iloc[np.array([stop.first_track for stop in stops[1:]], int)[is_move]]
    columns = {
        "identity": later["identity"].to_numpy(),
        "from": earlier["camera"].to_numpy(),
        "to": later["camera"].to_numpy(),
        "gap": later["start"].to_numpy() - earlier["end"].to_numpy(),
    }
    return pd.DataFrame(columns, earlier.index).dropna(subset="gap")


def tabulate_routes(routes: Sequence[Route]) -> pd.DataFrame:
    """Tabulate the count and the transit-time quartiles of `routes`.

    Where the views overlap, the quartiles are 0, and `seen_by_both` is true for a median.
    """
    lines = [
        (
            route.source,
            route.target,
            round(route.count),
            *(round(max(route.compute_quantile(quantile), 0), 6) for quantile in (0.5, 0.25, 0.75)),
            route.compute_quantile() < 0,
        )
        for route in routes
    ]
    columns = ["from", "to", "walks", "median", "lower_quartile", "upper_quartile", "seen_by_both"]
    return pd.DataFrame(lines, columns=columns)


def tabulate_whole_routes(stops: Sequence[Stop], visits: pd.DataFrame) -> pd.DataFrame:
    """Count the `visits` of each whole `route`, the commonest first, with their `median_stay`.

    The column `stops` holds each route as a list of its stops' sorted cameras.
    """
    stops_by_visit: dict[int, list[list[str]]] = {}
    for stop in stops:
        stops_by_visit.setdefault(stop.group, []).append(sorted(stop.cameras))
    visits = visits.assign(route=format_routes(stops), stops=pd.Series(stops_by_visit))
    visits = visits[visits["stops"].map(len) <= MAX_ROUTE_STOP_COUNT].dropna(subset="duration")
    by_route = visits.groupby("route")
    columns = {
        "visits": by_route.size(),
        "median_stay": by_route["duration"].median().round(6),
        "stops": by_route["stops"].first(),
    }
    return pd.DataFrame(columns).sort_values("visits", ascending=False, kind="stable").reset_index()


def tabulate_overlaps(tracks: pd.DataFrame) -> pd.DataFrame:
    """Count the `people` whom a `camera` and an `other_camera` see at once, the most first."""
    tracks = tracks.dropna(subset="start").sort_values(["visit", "start"])
    identity, visit, camera, start, end = (
        tracks[column].to_numpy() for column in ("identity", "visit", "camera", "start", "end")
    )
    lines: set[tuple[str, str, int]] = set()
    earlier = np.arange(len(tracks))
    for lag in range(1, len(tracks)):
        earlier = earlier[earlier + lag < len(tracks)]
        later = earlier + lag
        earlier = earlier[(visit[later] == visit[earlier]) & (start[later] < end[earlier])]
        if not len(earlier):
            break
        cameras = np.sort([camera[earlier], camera[earlier + lag]], axis=0)
        lines.update(zip(*cameras, identity[earlier], strict=True))
    pairs = pd.DataFrame(sorted(lines), columns=["camera", "other_camera", "identity"])
    pairs = pairs[pairs["camera"] != pairs["other_camera"]]
    counts = pairs.groupby(["camera", "other_camera"]).size().rename("people")
    return counts.sort_values(ascending=False, kind="stable").reset_index()
