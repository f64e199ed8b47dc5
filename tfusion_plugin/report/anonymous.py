"""The figures of an anonymous report. Each describes at least `MIN_GROUP_SIZE` people.

Counts are rounded down to multiples of that size, so that a small group reads like an empty one
and no difference between two cells gives one person. Axes and labels come from such groups too.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfusion_plugin.linking.visits import find_stops
from tfusion_plugin.report.flows import list_transitions, tabulate_overlaps
from tfusion_plugin.report.periods import Periods
from tfusion_plugin.report.routes import Route
from tfusion_plugin.report.stays import tabulate_stays
from tfusion_plugin.report.traffic import Traffic
from tfusion_plugin.report.units import DAY, UNITS, TimeUnit

MIN_GROUP_SIZE = 5


@dataclass(frozen=True, eq=False)
class AnonymousSummary:
    """All that the anonymous page may show, apart from the total.

    Attributes:
        cameras: The cameras that saw a group.
        crossing_count: The people who passed several cameras.
        cut_short_count: The people with a visit that the footage cuts short.
        days: The days on which a group came, in order.
        traffic: People by camera and period.
        typical_stay: The median of the people's median stays, or NaN.
        stays: The number of `people` in each range of `stay`.
        routes: The routes that a group took. Their weights count people.
        overlaps: The pairs of cameras that saw a group at once, as from `tabulate_overlaps`.
    """

    cameras: list[str] = field(default_factory=list)
    crossing_count: int = 0
    cut_short_count: int = 0
    days: list[str] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    typical_stay: float = np.nan
    stays: pd.DataFrame = field(default_factory=pd.DataFrame)
    routes: list[Route] = field(default_factory=list)
    overlaps: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def from_tracks(cls, tracks: pd.DataFrame, visits: pd.DataFrame, unit: TimeUnit) -> Self:
        """Aggregate the tables from `build_track_table` and `build_visit_table`."""
        if tracks["identity"].nunique() < MIN_GROUP_SIZE:
            return cls()
        days = _list_busy_days(tracks, unit)
        divisions = [Periods.from_tracks(tracks, unit, MIN_GROUP_SIZE)]
        divisions += [Periods.from_hours_of_day()] * (len(days) > 1)
        traffic = [_round_traffic(Traffic.from_tracks(tracks, periods)) for periods in divisions]
        # One value for each person, so that a resident's many visits are no group.
        durations = np.sort(visits.groupby("identity")["duration"].median().dropna())
        overlaps = tabulate_overlaps(tracks).sort_values(["camera", "other_camera"])
        overlaps["people"] = round_counts(overlaps["people"])
        return cls(
            traffic[0].camera_totals.index.tolist(),
            int(round_counts((tracks.groupby("identity")["camera"].nunique() > 1).sum())),
            int(round_counts(visits["identity"][visits["is_cut_short"]].nunique())),
            days,
            traffic,
            _round_median(durations, unit),
            _count_stays(durations, unit),
            _list_routes(tracks, unit),
            overlaps[overlaps["people"] > 0],
        )


def round_counts(counts: ArrayLike) -> np.ndarray:
    """Round `counts` of people, of any shape, down to multiples of `MIN_GROUP_SIZE`."""
    return np.asarray(counts) // MIN_GROUP_SIZE * MIN_GROUP_SIZE


def _list_busy_days(tracks: pd.DataFrame, unit: TimeUnit) -> list[str]:
    if not unit.is_datetime:
        return []
    counts = tracks["identity"].groupby(tracks["entry"] // DAY).nunique()
    return unit.format_timestamps(counts.index[counts >= MIN_GROUP_SIZE] * DAY, "%Y-%m-%d")


def _round_traffic(traffic: Traffic) -> Traffic:
    """Drop the cameras without a group, and the periods before the first and after the last."""
    totals = traffic.camera_totals.sort_index().transform(round_counts)
    totals = totals[totals > 0].sort_values(ascending=False, kind="stable")
    by_camera = traffic.by_camera.loc[totals.index] // MIN_GROUP_SIZE * MIN_GROUP_SIZE
    any_camera = round_counts(traffic.any_camera)
    return Traffic(traffic.periods, any_camera, by_camera, totals).trim_periods()


def _round_median(durations: np.ndarray, unit: TimeUnit) -> float:
    """Keep one significant digit, since an exact median is the value of one person."""
    if len(durations) < MIN_GROUP_SIZE:
        return np.nan
    median = float(np.median(durations))
    base = max(size for _, size in UNITS if size == 1 or (unit.is_seconds and size <= abs(median)))
    return float(f"{median / base:.1g}") * base


def _count_stays(sorted_durations: np.ndarray, unit: TimeUnit) -> pd.DataFrame:
    """Count the people by stay, with the extremes clipped so that they name no range."""
    if len(sorted_durations) < 2 * MIN_GROUP_SIZE:
        return pd.DataFrame()
    clipped = sorted_durations.clip(*sorted_durations[[MIN_GROUP_SIZE - 1, -MIN_GROUP_SIZE]])
    stays = tabulate_stays(pd.DataFrame({"duration": clipped, "is_cut_short": False}), unit)
    return stays[["stay"]].assign(people=round_counts(stays["visits"]))


def _list_routes(tracks: pd.DataFrame, unit: TimeUnit) -> list[Route]:
    transitions = list_transitions(tracks, find_stops(tracks, tracks["visit"].to_numpy()))
    transitions = transitions[transitions["from"] != transitions["to"]]
    medians_by_person = transitions.groupby(["from", "to", "identity"])["gap"].median()
    routes = [
        Route(
            str(source),
            str(target),
            np.array([_round_median(transit_times.to_numpy(), unit)]),
            round_counts([len(transit_times)]),
        )
        for (source, target), transit_times in medians_by_person.groupby(["from", "to"])
        if len(transit_times) >= MIN_GROUP_SIZE
    ]
    return sorted(routes, key=lambda route: (-route.count, route.source, route.target))
