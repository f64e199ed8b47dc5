"""Divides a site's time into periods of a round length."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from tfusion_plugin.arrays import expand_ranges
from tfusion_plugin.report.units import DAY, HOUR, MINUTE, TimeUnit

MAX_PERIOD_COUNT = 32
"""Enough for the hours of a day, or the days of a month."""
FIRST_MONDAY = 4 * DAY
"""The timestamp of 5 January 1970, from which weeks are counted."""
PERIOD_NAMES = {"1 s": "second", "1 min": "minute", "1 h": "hour", "1 d": "day", "7 d": "week"}


@dataclass(frozen=True, eq=False)
class Periods:
    """Consecutive periods of equal length.

    Attributes:
        name: What a caption calls one period, such as "hour".
        labels: The start of each period, as text.
        origin: The local timestamp at which the first begins.
        length: The duration of each.
        is_cyclic: Whether the first follows the last again, as the hours of the day do.
    """

    name: str
    labels: list[str]
    origin: float = 0.0
    length: float = 1.0
    is_cyclic: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def edges(self) -> np.ndarray:
        """The timestamps [P + 1] that bound the periods."""
        return self.origin + self.length * np.arange(len(self) + 1)

    @classmethod
    def from_tracks(cls, tracks: pd.DataFrame, unit: TimeUnit, rank: int = 1) -> Self:
        """Make a table's periods, from the `rank`-th earliest person to the `rank`-th latest."""
        by_person = tracks.dropna(subset="entry").groupby("identity")
        entries, exits = np.sort(by_person["entry"].min()), np.sort(by_person["exit"].max())
        if len(entries) < rank:
            return cls("", [])
        start, end = sorted([entries[rank - 1], exits[-rank]])
        min_length = MINUTE if unit.is_datetime else 0
        if unit.is_datetime and end - start > 2 * HOUR:
            min_length = HOUR if end - start <= (MAX_PERIOD_COUNT - 1) * HOUR else DAY
        return cls.from_range(start, end, unit, MAX_PERIOD_COUNT, min_length)

    @classmethod
    def from_range(
        cls, start: float, end: float, unit: TimeUnit, max_count: int, min_length: float = 0
    ) -> Self:
        """Cover `start` to `end` with about `max_count` periods at most."""
        min_length = max(min_length, (end - start) / (max_count - 1), 1e-5 if end > start else 1)
        lengths = unit.round_durations
        length = lengths[lengths[:-1].searchsorted(min_length)]
        origin = start - (start - FIRST_MONDAY * unit.is_datetime) % length
        starts = origin + length * np.arange(min((end - origin) // length, max_count) + 1)
        if length < DAY:
            day_count = end // DAY - start // DAY + 1
            date_format = "" if day_count == 1 else "%a " if day_count <= 7 else "%d %b "
            date_format += "%H:%M" if length >= MINUTE else "%H:%M:%S"
        else:
            date_format = "%a %d %b" if length == DAY else "%d %b %Y"
        name = unit.format_duration(length)
        labels = unit.format_timestamps(starts, date_format)
        return cls(PERIOD_NAMES.get(name, name), labels, float(origin), float(length))

    @classmethod
    def from_hours_of_day(cls) -> Self:
        """Make the 24 hours that every day repeats."""
        labels = [f"{hour:02d}" for hour in range(24)]
        return cls("hour of the day, over all days", labels, length=HOUR, is_cyclic=True)

    def select_range(self, selection: slice) -> Self:
        """Keep the periods of a `selection` without a step."""
        origin = self.edges[selection.start or 0]
        return replace(self, labels=self.labels[selection], origin=float(origin))

    def assign_intervals(self, intervals: pd.DataFrame) -> pd.DataFrame:
        """Repeat each of `intervals` for every `period` from its `entry` to its `exit`."""
        intervals = intervals.dropna(subset=["entry", "exit"])
        first, last = ((intervals[["entry", "exit"]].to_numpy() - self.origin) // self.length).T
        if self.is_cyclic:
            last = np.minimum(last, first + len(self) - 1)
        else:
            first, last = first.clip(0, len(self)), last.clip(-1, len(self) - 1)
        periods, indices = expand_ranges(first.astype(int), (last - first + 1).clip(0).astype(int))
        return intervals.iloc[indices].assign(period=periods % max(len(self), 1))
