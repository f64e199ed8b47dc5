"""Offsets that put the timestamps of many cameras and recordings on one time axis."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

TIMELINE_SPACING = 10_000
"""Unlinked timelines lie this many recording lengths apart, beyond every transit pattern."""
TRIM_FRACTION = 0.02
"""The fraction of a clock's timestamps, plus one, that its extent omits at each end."""
STOPPED_ROW_COUNT = 20
"""A clock that gives this many rows the same timestamp has stopped."""
MAX_LISTED_NAMES = 8
"""A message lists at most this many cameras or clocks."""


@dataclass(frozen=True, eq=False)
class Clocks:
    """K clocks, each one recording of one camera. Clocks with known offsets share a timeline."""

    names: np.ndarray
    """[K, 2]: camera and recording."""
    extent: np.ndarray
    """[K, 2]: the first and last timestamp, without outliers."""
    timeline: np.ndarray
    """[K]: the index of each clock's timeline, or -1 if the clock is disabled."""
    offset: np.ndarray
    """[K]: what to add to a timestamp to get its time on the timeline."""
    weight: np.ndarray
    """[K]: the probability that a timestamp is correct."""
    span: float
    """The median length of a recording."""

    @classmethod
    def from_timestamps(cls, names: np.ndarray, clock: np.ndarray, timestamps: np.ndarray) -> Self:
        """Give each clock its own timeline from 0, and disable stopped clocks and empty ones."""
        order = np.lexsort((timestamps, clock))
        order = order[np.isfinite(timestamps[order])]
        counts = np.bincount(clock[order], minlength=len(names))
        trimmed, stop = (TRIM_FRACTION * counts).astype(int) + (counts > 4), counts.cumsum()
        ends = np.stack([stop - counts + trimmed, stop - 1 - trimmed], 1)
        extent = np.where(counts[:, None] > 0, np.append(timestamps[order], np.nan)[ends], np.nan)
        lengths = np.ptp(extent, axis=1)
        span = float(np.median(lengths[lengths > 0])) if (lengths > 0).any() else 1.0
        is_running = (counts > 0) & ((lengths > 0) | (counts < STOPPED_ROW_COUNT))
        timeline = np.where(is_running, np.arange(len(names)), -1)
        return cls(names, extent, timeline, np.nan_to_num(-extent[:, 0]), np.ones(len(names)), span)

    @property
    def max_time_delta(self) -> float:
        """The time delta that separates pairs on one timeline from pairs on two."""
        return self.span * TIMELINE_SPACING / 10

    def align_timestamps(self, clock: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        """Map the `timestamps` [N] of each `clock` [N] to the common axis; NaN if disabled."""
        origin = np.where(self.timeline < 0, np.nan, self.timeline * self.span * TIMELINE_SPACING)
        return timestamps + self.offset[clock] + origin[clock]

    def disable(self, indices: np.ndarray) -> Self:
        """Disable the clocks with these `indices`, so that their times are not used."""
        timeline = self.timeline.copy()
        timeline[indices] = -1
        return replace(self, timeline=timeline)

    def disable_isolated(self) -> Self:
        """Disable the clocks that share their timeline with no other clock."""
        return self.disable(np.flatnonzero(np.bincount(self.timeline + 1)[self.timeline + 1] == 1))

    def apply_weights(self, weight: np.ndarray) -> Self:
        """Multiply the clocks' weights by `weight` [K], and disable those where it is 0."""
        return replace(self, weight=self.weight * weight).disable(np.flatnonzero(weight == 0))

    def is_continuous(self) -> bool:
        """Test whether some camera has several recordings, and none has overlapping timestamps."""
        order = np.lexsort((self.extent[:, 0], self.names[:, 0]))
        camera, (start, end) = self.names[order, 0], self.extent[order].T
        is_successive = camera[1:] == camera[:-1]
        return bool(is_successive.any() and not (start[1:] <= end[:-1])[is_successive].any())

    def has_one_offset_per_camera(self) -> bool:
        """Test whether all enabled recordings of each camera have the same offset."""
        is_enabled = self.timeline >= 0
        cameras, offsets = self.names[is_enabled, 0].tolist(), self.offset[is_enabled].tolist()
        return len(set(zip(cameras, offsets, strict=True))) == len(set(cameras))

    def assume_synchronized(self) -> Self:
        """Give all clocks one offset, with one timeline if continuous, else one per recording."""
        recording = np.unique(self.names[:, 1], return_inverse=True)[1] * (not self.is_continuous())
        starts = self.extent[np.isfinite(self.extent[:, 0]), 0]
        offset = np.full(len(recording), -np.median(starts) if len(starts) else np.nan)
        return replace(self, timeline=np.where(self.timeline < 0, -1, recording), offset=offset)

    def group_by_camera(self) -> Self:
        """Give each camera one timeline and one offset, which all its recordings share."""
        _, camera = np.unique(self.names[:, 0], return_inverse=True)
        first_clock, start = np.full(len(camera), len(camera)), np.full(len(camera), np.inf)
        np.minimum.at(first_clock, camera, np.arange(len(camera)))
        np.fmin.at(start, camera, self.extent[:, 0])
        timeline = np.where(self.timeline < 0, -1, first_clock[camera])
        return replace(self, timeline=timeline, offset=np.where(timeline < 0, 0, -start[camera]))

    def append(self, new: Clocks) -> Self:
        """Append the `new` clocks, which keep timelines of their own."""
        timeline = np.where(new.timeline < 0, -1, new.timeline + self.timeline.max() + 1)
        return replace(
            self,
            names=np.vstack([self.names, new.names]),
            extent=np.vstack([self.extent, new.extent]),
            timeline=np.append(self.timeline, timeline),
            offset=np.append(self.offset, new.offset),
            weight=np.append(self.weight, new.weight),
        )

    def append_at_default_offsets(self, new: Clocks, create_timelines: bool) -> Self:
        """Append the `new` clocks at their camera's offset, if each camera has only one.

        An unknown recording gets a new timeline if `create_timelines`, and is otherwise disabled.
        """
        enabled = np.flatnonzero((self.timeline >= 0) & self.has_one_offset_per_camera())
        cameras, recordings = self.names[enabled].T.tolist()
        clock_of_camera = dict(zip(cameras, enabled, strict=True))
        timeline_of_recording = dict(zip(recordings, self.timeline[enabled], strict=True))
        timeline, offset = np.full(len(new.names), -1), np.zeros(len(new.names))
        is_continuous = self.is_continuous()
        for index, (camera, recording) in enumerate(new.names.tolist()):
            if (reference := clock_of_camera.get(camera)) is None:
                continue
            if create_timelines:
                timeline_of_recording.setdefault(recording, self.timeline.max() + 1 + index)
            offset[index] = self.offset[reference]
            if is_continuous:
                timeline[index] = self.timeline[reference]
            else:
                timeline[index] = timeline_of_recording.get(recording, -1)
        timeline = np.append(self.timeline, timeline)
        return replace(self.append(replace(new, offset=offset)), timeline=timeline)

    def format_names(self, indices: np.ndarray) -> str:
        """List the clocks with these `indices` for a message."""
        names = [
            f"camera {camera}" + (f" (recording {recording})" if recording else "")
            for camera, recording in sorted(self.names[indices].tolist())[:MAX_LISTED_NAMES]
        ]
        omitted_count = len(indices) - len(names)
        return ", ".join(names) + (f" and {omitted_count} more" if omitted_count else "")
