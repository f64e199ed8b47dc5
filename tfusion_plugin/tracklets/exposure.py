"""Exposure: the time for which a tracklet is seen clearly, relative to a person's minimum."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tfusion_plugin.geometry.motion import estimate_site_time_unit
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.settings import DEFAULT_EXPOSURE, ExposureSettings
from tfusion_plugin.tracklets.tracklets import Tracklets


@dataclass(frozen=True, eq=False)
class Exposure:
    """The exposure of T tracklets. It is 1 for those without boxes, whose duration is unknown."""

    fraction: np.ndarray
    """[T]."""

    @classmethod
    def from_tracklets(
        cls, tracklets: Tracklets, settings: ExposureSettings = DEFAULT_EXPOSURE
    ) -> Self:
        """Divide each tracklet's quality-weighted duration by the site's minimum for a person."""
        fraction, boxed, tracks = np.ones(len(tracklets)), tracklets.boxed, tracklets.tracks
        track_duration = tracklets.end[tracks.last_item] - tracklets.start[tracks.first_item]
        durations = track_duration[np.unique(tracks.label[boxed])]
        if not (durations > 0).any() or not np.isfinite(unit := estimate_site_time_unit(tracklets)):
            return cls(fraction)
        durations = durations[durations > 0]
        typical_duration = np.quantile(durations, 0.5, weights=durations, method="inverted_cdf")
        typical_duration = min(
            typical_duration, settings.max_quartile_factor * np.quantile(durations, 0.75)
        )
        before, after = tracks.consecutive_pairs
        pause = tracklets.start[after] - tracklets.end[before]
        frame_step = np.median(pause[pause > 0]) if (pause > 0).any() else 0
        quality = tracklets.quality[boxed] + 1e-3
        clear_time = (tracklets.end - tracklets.start)[boxed] + frame_step
        clear_time *= (quality / np.median(quality)).clip(max=1)
        min_time = min(settings.track_fraction * typical_duration, settings.max_time_units * unit)
        fraction[boxed] = clear_time / min_time
        return cls(fraction)

    def sum_by_cluster(self, clusters: Partition) -> np.ndarray:
        """Sum the exposure [G] of each cluster. Below 1, it is shorter than a person's."""
        return np.bincount(clusters.label, self.fraction)
