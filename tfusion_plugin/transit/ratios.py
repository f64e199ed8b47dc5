"""Histograms over routes and time deltas, and kernel estimates of their likelihood ratio."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

BANDWIDTHS = (1, 3, 9, 27)
"""In bins. A transit pattern is a mixture of all, with weights from cross-validation."""
POOLED_BANDWIDTH = 3
"""In bins, for the two estimates that pool all routes."""
ESTIMATE_COUNT = len(BANDWIDTHS) + 2
KERNEL_RADIUS = 4
"""In bandwidths."""


def build_histogram(
    row: np.ndarray, column: np.ndarray, weight: np.ndarray | None, shape: tuple[int, int]
) -> np.ndarray:
    """Sum each `weight`, or 1, into the cell (`row`, `column`) of a float32 table."""
    flat = np.bincount(row * shape[1] + column, weight, shape[0] * shape[1])
    return flat.reshape(shape).astype(np.float32)


def symmetrize_counts(counts: np.ndarray, route_index: np.ndarray) -> np.ndarray:
    """Count each pair of `counts` [routes, bins] twice: (a, b, delta) is also (b, a, −delta)."""
    reverse_route = np.zeros(len(counts), int)
    reverse_route[route_index] = route_index.T
    return counts + counts[reverse_route, ::-1]


@lru_cache(maxsize=2 * len(BANDWIDTHS))
def build_kernel(bin_count: int, bandwidth: float) -> np.ndarray:
    """Build a Gaussian smoother [bins, bins] of height 1, so that smoothed counts stay counts."""
    distance = np.abs(np.arange(bin_count) - np.arange(bin_count)[:, None]) / bandwidth
    return np.where(distance < KERNEL_RADIUS, np.exp(-0.5 * distance**2), 0).astype(np.float32)


@dataclass(frozen=True, eq=False)
class RatioEstimator:
    """Divides counts of matches by the counts of all pairs, `background` [routes, bins]."""

    background: np.ndarray

    def estimate_ratios(self, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimate likelihood ratios from the counts of `matches` [routes, bins].

        Returns:
            Ratios [ESTIMATE_COUNT, routes, bins] with a background mean of 1, and their means
            [ESTIMATE_COUNT, routes] in each route. The estimates are a route's own counts at each
            bandwidth, the pooled counts of all routes, and the pooled shape scaled to the route's
            total. The outer bins are 0.
        """
        bin_count = self.background.shape[1]
        matches = matches * self._estimate_inlier_fraction(matches.sum(0))
        pooled = self._estimate_pooled_ratio(matches.sum(0))
        tables = np.empty((ESTIMATE_COUNT, *matches.shape), np.float32)
        for table, bandwidth, inverse in zip(tables, BANDWIDTHS, self._inverses, strict=False):
            np.multiply(matches @ build_kernel(bin_count, bandwidth), inverse, out=table)
        tables[-2] = pooled
        tables[-1] = np.outer(matches.sum(1) / (self.background @ pooled + 1e-6), pooled)
        tables[..., [0, -1]] = 0
        mass, totals = np.einsum("krb,rb->kr", tables, self.background), self.background.sum(1)
        scale = totals.sum() / (mass.sum(1, keepdims=True) + 1e-6)
        tables *= scale[..., None]
        return tables, mass * scale / totals.clip(1e-6)

    @cached_property
    def _inverses(self) -> list[np.ndarray]:
        """The reciprocal of the smoothed background at each bandwidth."""
        bin_count = self.background.shape[1]
        return [1 / (self.background @ build_kernel(bin_count, b) + 1) for b in BANDWIDTHS]

    @cached_property
    def _pooled_background(self) -> np.ndarray:
        return self.background.sum(0)

    def _estimate_pooled_ratio(self, matches: np.ndarray) -> np.ndarray:
        kernel = build_kernel(len(matches), POOLED_BANDWIDTH)
        return matches @ kernel / (self._pooled_background @ kernel + 1)

    def _estimate_inlier_fraction(self, matches: np.ndarray) -> np.ndarray:
        """Estimate the fraction of `matches` [bins] above the rate at the longer half of deltas."""
        centre = len(matches) // 2
        cumulative = self._pooled_background[centre:].cumsum()
        median_bin = cumulative.searchsorted(cumulative[-1] / 2)
        is_long = np.abs(np.arange(len(matches)) - centre) >= median_bin
        outlier_rate = matches[is_long].sum() / (self._pooled_background[is_long].sum() + 1)
        fraction = (1 - outlier_rate / self._estimate_pooled_ratio(matches).clip(1e-20)).clip(0)
        fraction[[0, -1]] = 0
        return fraction
