"""Counts people over time: in each camera's view, arriving, and present at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from tfusion_plugin.report.periods import Periods
from tfusion_plugin.report.units import TimeUnit

CHART_PERIOD_COUNT_RANGE = 40, 150
"""Within this range, a chart has at most as many periods as there are visits."""
MAX_TICK_COUNT, MAX_TICK_POSITION = 4, 0.82
"""These leave room for the ticks' labels on a phone."""


@dataclass(frozen=True, eq=False)
class Traffic:
    """The numbers of distinct people who are in view at some time of each period.

    Attributes:
        periods: The P periods.
        any_camera: The counts over all cameras, shape [P].
        by_camera: A row of P counts for each camera, the busiest first.
        camera_totals: Each camera's count over all time, in the same order.
    """

    periods: Periods
    any_camera: np.ndarray
    by_camera: pd.DataFrame
    camera_totals: pd.Series

    @classmethod
    def from_tracks(cls, tracks: pd.DataFrame, periods: Periods) -> Self:
        """Count the people of a table from `build_track_table`."""
        totals = tracks.groupby("camera")["identity"].nunique()
        totals = totals.sort_values(ascending=False, kind="stable")
        presence = periods.assign_intervals(tracks[["identity", "camera", "entry", "exit"]])
        columns = range(len(periods))
        any_camera = presence.groupby("period")["identity"].nunique().reindex(columns, fill_value=0)
        counts = presence.groupby(["camera", "period"])["identity"].nunique().unstack(fill_value=0)
        counts = counts.reindex(totals.index, columns=columns, fill_value=0)
        return cls(periods, any_camera.to_numpy(), counts, totals)

    def trim_periods(self) -> Self:
        """Drop the periods before the first and after the last in which anybody is counted."""
        indices = np.flatnonzero(self.any_camera)
        selection = slice(indices[0], indices[-1] + 1) if len(indices) else slice(0)
        return replace(
            self,
            periods=self.periods.select_range(selection),
            any_camera=self.any_camera[selection],
            by_camera=self.by_camera.iloc[:, selection],
        )

    def build_table(self, person_count: int) -> pd.DataFrame:
        """Return the page's table, whose first line counts `person_count` people in all."""
        counts = np.vstack([self.any_camera, self.by_camera]).astype(int)
        table = pd.DataFrame(counts, columns=self.periods.labels)
        table.insert(0, "total", [person_count, *self.camera_totals])
        table.insert(0, "camera", ["any camera", *self.by_camera.index])
        return table


@dataclass(frozen=True, eq=False)
class Occupancy:
    """The series of the two charts over time.

    Attributes:
        periods: The charts' periods, which are shorter than those of `Traffic`.
        table: For each `period`, the visits that begin (`arrivals`), and the peak numbers of people
            who are within a visit (`on_site`) and within some camera's view (`in_view`).
        ticks: The position, from 0 to 1, and the label of each tick of the time axis.
    """

    periods: Periods
    table: pd.DataFrame
    ticks: list[tuple[float, str]]

    @classmethod
    def from_visits(cls, visits: pd.DataFrame, tracks: pd.DataFrame, unit: TimeUnit) -> Self | None:
        """Compute the series, or return None if the tracks span no time."""
        start, end = tracks["entry"].min(), tracks["exit"].max()
        if not start < end:
            return None
        max_count = int(np.clip(len(visits), *CHART_PERIOD_COUNT_RANGE))
        periods = Periods.from_range(start, end, unit, max_count)
        edges = periods.edges
        columns = {
            "period": periods.labels,
            "arrivals": np.histogram(visits["entry"].dropna().clip(*edges[[0, -1]]), edges)[0],
            "on_site": count_peak_concurrency(visits, edges),
            "in_view": count_peak_concurrency(tracks, edges),
        }
        return cls(periods, pd.DataFrame(columns), _choose_ticks(edges[0], edges[-1], unit))


def _choose_ticks(start: float, end: float, unit: TimeUnit) -> list[tuple[float, str]]:
    """Choose the roundest times that give an axis from `start` to `end` at least two ticks."""
    for max_count in (4, 8, 16, 32):
        axis = Periods.from_range(start, end, unit, max_count)
        positions = (axis.edges - start) / (end - start)
        ticks = [(x, label) for x, label in zip(positions, axis.labels, strict=False) if x >= 0]
        if len(ticks := [tick for tick in ticks if tick[0] < MAX_TICK_POSITION]) > 1:
            break
    return ticks[:: len(ticks) // (MAX_TICK_COUNT + 1) + 1]


def count_peak_concurrency(intervals: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    """Count the most people [P] who are at once within their `intervals`, between `edges` [P + 1].

    Args:
        intervals: The columns `identity`, `entry` and `exit`. One person's intervals may overlap.
        edges: The ascending bounds of the periods.
    """
    intervals = intervals.dropna(subset="entry").sort_values(["identity", "entry"])
    latest_exit = intervals.groupby("identity")["exit"].cummax().to_numpy()
    is_first = (intervals["identity"].diff() != 0) | (intervals["entry"] > np.roll(latest_exit, 1))
    entries = np.sort(intervals["entry"][is_first])
    exits = np.sort(latest_exit[np.roll(is_first, -1)])
    # The count peaks at the start of a period, or when somebody enters.
    times = np.append(edges[:-1], entries)
    counts = entries.searchsorted(times, "right") - exits.searchsorted(times, "left")
    peaks = np.zeros(len(edges) - 1, int)
    np.maximum.at(peaks, (edges.searchsorted(times, "right") - 1).clip(0, len(peaks) - 1), counts)
    return peaks
