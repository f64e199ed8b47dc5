"""The cameras and times of tracks, and the arrival rate at each camera."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.axis import BIN_WIDTH
from tfusion_plugin.transit.settings import DEFAULT_TRANSIT, TransitSettings


class Links(NamedTuple):
    """Pairs [E] of tracks, and the probability that the target is the source's next track."""

    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class Traffic:
    """M tracks, sorted by start."""

    camera: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def from_tracklets(cls, tracklets: Tracklets) -> Self:
        """Take the camera, start and end of each track of the `tracklets`."""
        first, last = tracklets.tracks.first_item, tracklets.tracks.last_item
        return cls(tracklets.camera[first], tracklets.start[first], tracklets.end[last])

    def __len__(self) -> int:
        return len(self.camera)

    def compute_deltas(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        """Compute the times [E] from exit to entry, between the entries, and between the exits."""
        start, end = self.start[target], self.end[target]
        return start - self.end[source], start - self.start[source], end - self.end[source]

    def estimate_arrival_rates(
        self, scale: float, settings: TransitSettings = DEFAULT_TRANSIT
    ) -> np.ndarray:
        """Estimate the arrivals per unit of time [M] around each track, in its camera."""
        rate, is_timed = np.full(len(self), np.inf), np.isfinite(self.start)
        camera, start = self.camera[is_timed], self.start[is_timed]
        wait = pd.Series(start).groupby(camera).diff()
        window_size = 2 * settings.rate_neighbour_count

        def make_windows(values: pd.Series) -> Any:
            return values.groupby(camera).rolling(window_size, 1, center=True)

        long_wait = make_windows(wait).quantile(0.75, "lower").droplevel(0).sort_index()
        wait = wait.clip(upper=settings.max_wait_factor * long_wait.clip(BIN_WIDTH * scale))
        mean_wait = make_windows(wait).mean().droplevel(0).sort_index()
        mean_wait = mean_wait.fillna(np.ptp(start) if len(start) else 0)
        rate[is_timed] = 1 / mean_wait.clip(BIN_WIDTH * scale / window_size)
        return rate
