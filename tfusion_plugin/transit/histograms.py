"""Kernel densities of the next camera and the time delta until a person is seen there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from tfusion_plugin.transit import axis
from tfusion_plugin.transit.traffic import Links, Traffic

BANDWIDTHS = np.array([1.0, 3.0, 9.0])
"""In bins. The mixture's weights choose among them, by the leave-one-out likelihood."""
SITE_BANDWIDTH = 6.0
PRIOR_DENSITY = softmax(-0.5 * ((np.arange(axis.OVERFLOW_BIN + 1) - axis.ZERO_BIN - 30) / 30) ** 2)
"""The deltas of a site without links: mostly positive, and within a hundred times the scale."""
COMPONENT_COUNT = len(BANDWIDTHS) + 3


@dataclass(frozen=True, eq=False)
class Histograms:
    """The links of a site, counted by route and time delta."""

    scale: float
    routes: np.ndarray
    """[R, 2]: from which camera to which."""
    counts: np.ndarray
    """[R, bins]."""
    track_counts: np.ndarray
    """[C]: each camera's tracks."""

    @classmethod
    def count_links(
        cls, traffic: Traffic, links: Links, delta: np.ndarray, camera_count: int, scale: float
    ) -> Self:
        """Sum the weights of the `links` [E] by camera pair and by the bin of their `delta` [E]."""
        keys = traffic.camera[links.source] * camera_count + traffic.camera[links.target]
        keys, route = np.unique(keys, return_inverse=True)
        counts = np.zeros((len(keys), axis.OVERFLOW_BIN + 1))
        np.add.at(counts, (route, axis.find_bins(delta, scale)), links.weight)
        track_counts = np.bincount(traffic.camera, minlength=camera_count)
        return cls(scale, np.stack(np.divmod(keys, camera_count), 1), counts, track_counts)

    def compute_probabilities(
        self, source: np.ndarray, target: np.ndarray, delta: np.ndarray, fit_weight: np.ndarray
    ) -> np.ndarray:
        """Compute P(`target` camera, bin of `delta` | a link from the `source` camera).

        The components use the deltas of the route at each of the `BANDWIDTHS`, of its reverse,
        and of the entire site: weighted by the route's links, and by the target camera's tracks.

        Args:
            source: Camera indices, shape [E].
            target: Camera indices, shape [E].
            delta: Shape [E].
            fit_weight: Each link's weight in the counts, shape [E]. It is left out, so that no
                link is its own evidence.

        Returns:
            Shape [E, COMPONENT_COUNT].
        """
        index, is_same = axis.find_bins(delta, self.scale), (source == target).astype(int)
        forward, backward = self._route_index[source, target], self._route_index[target, source]
        departures = (self._count_by_camera(0)[source] - fit_weight).clip(0) + 1
        fit_peak = np.outer(fit_weight, axis.compute_kernel_peak(BANDWIDTHS))
        route = (self._smoothed[forward, index] - fit_peak).clip(0) / departures[:, None]
        reverse = self._smoothed[backward, index, 1] * (1 - is_same)
        reverse /= self._count_by_camera(1)[source] + 1
        counts, total = self._site_histograms
        site = counts[is_same, index] - fit_weight * axis.compute_kernel_peak(SITE_BANDWIDTH)
        site = site.clip(0) / (total[is_same] - fit_weight).clip(1)
        by_route = (self._link_counts[forward] - fit_weight).clip(0) / departures
        other_tracks = (self.track_counts.sum() - self.track_counts[source]).clip(1)
        by_traffic = np.where(is_same, 1, self.track_counts[target] / other_tracks)
        by_traffic *= total[is_same] / total.sum()
        return np.column_stack([route, reverse, site * by_route, site * by_traffic])

    def _count_by_camera(self, end: int) -> np.ndarray:
        """Count the links [C] that leave each camera (`end` 0) or reach it (1)."""
        return np.bincount(self.routes[:, end], self._link_counts[:-1], len(self.track_counts))

    @cached_property
    def _route_index(self) -> np.ndarray:
        """[C, C]: each route's index; R where there is none."""
        index = np.full((len(self.track_counts),) * 2, len(self.routes))
        index[self.routes[:, 0], self.routes[:, 1]] = np.arange(len(self.routes))
        return index

    @cached_property
    def _link_counts(self) -> np.ndarray:
        return np.append(self.counts.sum(1), 0)

    @cached_property
    def _smoothed(self) -> np.ndarray:
        counts = np.pad(self.counts, ((0, 1), (0, 0)))
        return np.stack([axis.smooth_histograms(counts, width) for width in BANDWIDTHS], -1)

    @cached_property
    def _site_histograms(self) -> tuple[np.ndarray, np.ndarray]:
        """The deltas [2, bins] across cameras and within one, and their totals."""
        is_same = self.routes[:, 0] == self.routes[:, 1]
        counts = np.stack([self.counts[~is_same].sum(0), self.counts[is_same].sum(0)])
        return axis.smooth_histograms(counts, SITE_BANDWIDTH) + PRIOR_DENSITY, counts.sum(1) + 1
