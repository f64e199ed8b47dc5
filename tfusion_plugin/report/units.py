"""Formats durations and timestamps in the unit and the time zone of a site."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfusion_plugin.linking.visits import has_times_in_seconds
from tfusion_plugin.sightings import Sightings, convert_to_timestamps
from tfusion_plugin.time_zones import parse_time_zone

MINUTE, HOUR, DAY = 60, 3600, 86_400
UNITS = ("s", 1), ("min", MINUTE), ("h", HOUR), ("d", DAY)
ROUND_SECONDS = np.array([
    *(1, 2, 5, 10, 30),
    *(MINUTE * n for n in (1, 2, 5, 10, 30)),
    *(HOUR * n for n in (1, 3, 6)),
    *(DAY * n for n in (1, 7, 28, 364, 3640, 36_400)),
])  # fmt: skip
ROUND_NUMBERS = np.outer(10.0 ** np.arange(-12, 20), (1, 2, 5)).ravel()
MIN_OFFSET_SECONDS = 2
"""Transit times cannot tell a smaller clock offset from a walk that is slower in one direction."""
OVERLAP_LABEL = "seen by both"


@dataclass(frozen=True)
class TimeUnit:
    """What a site's timestamps mean.

    Attributes:
        is_datetime: Whether they are seconds since 1970.
        is_seconds: Whether they count seconds, as date-times and the times of videos do.
            Other numbers may count frames, or anything else.
        time_zone: The zone in which UTC date-times are shown. Empty if they have no zone.
    """

    is_datetime: bool = False
    is_seconds: bool = False
    time_zone: str = ""

    @classmethod
    def from_sightings(cls, sightings: Sightings) -> Self:
        """Infer the unit from the `time` and `frame` columns."""
        is_datetime = sightings.time is not None and sightings.time.dtype.kind == "M"
        time_zone = (sightings.time_zone or "UTC") if is_datetime and sightings.zoned else ""
        return cls(is_datetime, has_times_in_seconds(sightings), time_zone)

    @property
    def name(self) -> str:
        """The unit's name in a caption."""
        return "seconds" if self.is_seconds else "timestamp units"

    @property
    def round_durations(self) -> np.ndarray:
        """The ascending durations that suit a histogram's bins or an axis."""
        return ROUND_SECONDS if self.is_seconds else ROUND_NUMBERS

    def round_offset(self, offset: float) -> float:
        """Round a clock offset to the precision that transit times can measure."""
        return round(offset) * (abs(offset) >= MIN_OFFSET_SECONDS) if self.is_seconds else offset

    def convert_to_local(self, times: ArrayLike) -> np.ndarray:
        """Convert date-times or timestamps [N] to float timestamps of the local wall clock."""
        timestamps = convert_to_timestamps(np.asarray(times))
        if self.time_zone in ("", "UTC"):
            return timestamps
        utc = pd.to_datetime(np.floor(timestamps), unit="s", utc=True)
        offsets = utc.tz_convert(parse_time_zone(self.time_zone)).tz_localize(
            None
        ) - utc.tz_localize(None)
        return timestamps + offsets.total_seconds().to_numpy()

    def format_duration(self, duration: float, signed: bool = False) -> str:
        """Format a duration as in "3.5 s", "2 min 10 s" or "71 units"; NaN gives ""."""
        if np.isnan(duration):
            return ""
        size = abs(duration)
        text = _format_seconds(size) if self.is_seconds else f"{format_number(size)} units"
        return ("" if text.startswith("0 ") else "−" if duration < 0 else "+" * signed) + text

    def format_transit_time(self, transit_time: float) -> str:
        """Format the time from one camera's exit to the next one's entry, or name an overlap."""
        return OVERLAP_LABEL if transit_time < 0 else self.format_duration(transit_time)

    def format_timestamps(
        self, timestamps: ArrayLike, date_format: str = "%Y-%m-%d %H:%M:%S"
    ) -> list[str]:
        """Format local `timestamps` [N]. `date_format` applies to date-times only."""
        timestamps = np.asarray(timestamps, float)
        if self.is_datetime:
            texts = pd.to_datetime(np.floor(timestamps + 1e-6), unit="s").strftime(date_format)
        else:
            digits, suffix = (2, " s") if self.is_seconds else (6, "")
            texts = [f"{round(value, digits):,.15g}{suffix}" for value in timestamps.tolist()]
        return np.where(np.isnan(timestamps), "time unknown", np.asarray(texts, str)).tolist()


def format_number(value: float) -> str:
    """Format `value` with two or three significant digits, and without an exponent from 100."""
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.{2 + (abs(value) >= 10)}g}"


def _format_seconds(seconds: float) -> str:
    """Format `seconds` in the largest unit that fits, followed by the next smaller one."""
    if seconds < 9.95:
        return f"{round(seconds, 1):g} s"
    for (major_name, major_size), (minor_name, minor_size) in pairwise(UNITS[::-1]):
        if round(seconds) >= major_size:
            major, minor = divmod(round(seconds / minor_size), major_size // minor_size)
            return f"{major} {major_name}" + f" {minor} {minor_name}" * bool(minor)
    return f"{round(seconds)} s"
