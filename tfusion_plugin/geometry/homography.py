"""The ground-plane homography and the clock offset of two cameras, from their boxes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.special import xlogy

from tfusion_plugin.arrays import argmax_by_group, expand_ranges

TICKS_PER_UNIT = 5
"""Trajectories are resampled at ticks: this many while a person moves by one box size."""
CONTROL_SHIFTS = [TICKS_PER_UNIT * units for units in (-31, -17, -9, -5, 5, 9, 17, 31)]
"""Shifts of the lag, in ticks, at which agreeing positions measure the background rate."""
BLOCK_TICKS = 6 * TICKS_PER_UNIT
"""A homography is fitted on every second block of this length, and tested on the others."""


@dataclass(frozen=True)
class OverlapSettings:
    """Hyperparameters of the search for cameras whose views overlap."""

    inlier_distance: float = 0.35
    """The transfer error, in box sizes, up to which two foot points agree."""
    min_inlier_count: int = 8
    """The minimum number of point pairs for a fit: twice what determines a homography."""
    ransac_iteration_count: int = 2000
    """The maximum number of RANSAC samples at one lag."""
    refined_start_count: int = 4
    """The number of best RANSAC results that are refined, since the first may be a local
    optimum."""
    refinement_count: int = 4
    """The number of alternations between the lag and the homography."""
    min_inlier_ratio: float = 2.5
    """The factor by which the held-out inliers must exceed those at the control lags."""
    min_evidence: float = 12.0
    """The minimum Poisson log-likelihood ratio of that excess, which rejects small samples."""
    probe_count: int = 800
    """The maximum number of a camera's points that are sought in each other camera."""
    total_lag_count: int = 300
    """The number of starting lags for all camera pairs together, which bounds the cost."""
    max_lag_count: int = 40
    """The maximum number of starting lags for one camera pair."""
    outlier_fraction: float = 0.1
    """The fraction of one person's foot point pairs that disagree, as when feet are occluded."""


DEFAULT_OVERLAP = OverlapSettings()


class Points(NamedTuple):
    """N foot points of one camera, sorted by tick."""

    tick: np.ndarray
    position: np.ndarray
    """[N, 2]."""
    size: np.ndarray
    tracklet: np.ndarray

    def take(self, index: np.ndarray) -> Points:
        """Select the points `index`."""
        return Points(*(column[index] for column in self))


class HomographyFit(NamedTuple):
    """The map from the first of two overlapping cameras to the second."""

    homography: np.ndarray
    lag: int
    """The ticks by which the second camera's clock is ahead."""
    inlier_distance: float
    """The median distance of one person's two foot points, in box sizes."""
    control_distances: np.ndarray
    """The distances of the foot point pairs at the `CONTROL_SHIFTS`."""


def compute_distances(
    homography: np.ndarray, first: np.ndarray, second: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Compute the symmetric transfer error [E] of pairs of points [E, 2], in `sizes` [2, E]."""
    forward = np.linalg.norm(_project_points(homography, first) - second, axis=1) / sizes[1]
    backward = np.linalg.norm(_project_points(np.linalg.pinv(homography), second) - first, axis=1)
    return np.hypot(forward, backward / sizes[0]) / 2**0.5


@dataclass(frozen=True, eq=False)
class CameraPair:
    """Fits the overlap of two cameras, from a sample `probes` of the first's foot points."""

    probes: Points
    points: Points
    cosine: np.ndarray
    """[len(probes), tracklets of the second camera]: selects the point pairs for RANSAC."""
    settings: OverlapSettings

    def fit_overlap(self, lags: np.ndarray) -> HomographyFit | None:
        """HomographyFit from each of the starting `lags`, and test the best on held-out times."""
        is_held_out = self.probes.tick // BLOCK_TICKS % 2 == 1
        train, test = self._select_probes(~is_held_out), self._select_probes(is_held_out)
        if (start := train._search_lags(lags)) is None:
            return None
        homography, lag = start
        count = test._count_inliers(homography, lag)
        background = test._estimate_background_count(homography, lag)
        evidence = xlogy(count, count / background) - count + background
        min_count = self.settings.min_inlier_ratio * background
        if count < min_count or evidence < self.settings.min_evidence:
            return None
        # A homography absorbs part of a wrong lag, so the nearby lags get fits of their own.
        nearby = self._search_lags(lag + np.arange(1 - TICKS_PER_UNIT, TICKS_PER_UNIT))
        fits = self._refine_fit(homography, lag), nearby or start
        homography, lag = max(fits, key=lambda fit: self._count_inliers(*fit))
        distance = self._match_nearest(homography, lag)[2]
        controls = [self._measure_pairs(homography, lag + shift)[2] for shift in CONTROL_SHIFTS]
        median = float(np.median(distance[distance < 2 * self.settings.inlier_distance]))
        return HomographyFit(homography, lag, median, np.concatenate(controls))

    def _search_lags(self, lags: np.ndarray) -> tuple[np.ndarray, int] | None:
        """Run RANSAC at each lag, refine the best few, and return the best homography and lag."""
        starts = [(h, lag) for lag in lags if (h := self._run_ransac(lag)) is not None]
        starts.sort(key=lambda start: -self._count_inliers(*start))
        fits = [self._refine_fit(*start) for start in starts[: self.settings.refined_start_count]]
        return max(fits, key=lambda fit: self._count_inliers(*fit), default=None)

    def _select_probes(self, mask: np.ndarray) -> Self:
        return replace(self, probes=self.probes.take(mask), cosine=self.cosine[mask])

    def _pair_simultaneous(self, lag: int) -> tuple[np.ndarray, np.ndarray]:
        low, high = (self.points.tick.searchsorted(self.probes.tick + lag + n) for n in (0, 1))
        point, probe = expand_ranges(low, high - low)
        return probe, point

    def _measure_pairs(self, homography: np.ndarray, lag: int) -> tuple[np.ndarray, ...]:
        probe, point = self._pair_simultaneous(lag)
        positions = self.probes.position[probe], self.points.position[point]
        sizes = np.stack([self.probes.size[probe], self.points.size[point]])
        return probe, point, compute_distances(homography, *positions, sizes)

    def _match_nearest(self, homography: np.ndarray, lag: int) -> tuple[np.ndarray, ...]:
        probe, point, distance = self._measure_pairs(homography, lag)
        nearest = argmax_by_group(probe, -distance)
        return probe[nearest], point[nearest], distance[nearest]

    def _count_inliers(self, homography: np.ndarray, lag: int) -> float:
        """Count the inliers with a Gaussian kernel, so that the count has one peak over lags."""
        distance = self._match_nearest(homography, lag)[2]
        return float(np.exp(-((distance / self.settings.inlier_distance) ** 2)).sum())

    def _estimate_background_count(self, homography: np.ndarray, lag: int) -> float:
        counts = [self._count_inliers(homography, lag + shift) for shift in CONTROL_SHIFTS]
        return 1 + float(np.mean(counts))

    def _run_ransac(self, lag: int) -> np.ndarray | None:
        import cv2  # on first use, since only sites with boxes need it

        probe, point = self._pair_simultaneous(lag)
        best = argmax_by_group(probe, self.cosine[probe, self.points.tracklet[point]])
        if len(best) < self.settings.min_inlier_count:
            return None
        positions = self.probes.position[probe[best]], self.points.position[point[best]]
        threshold = self.settings.inlier_distance * float(np.median(self.points.size[point[best]]))
        return cv2.findHomography(
            *positions, cv2.USAC_FAST, threshold, maxIters=self.settings.ransac_iteration_count
        )[0]

    def _refine_fit(self, homography: np.ndarray, lag: int) -> tuple[np.ndarray, int]:
        """Alternate between the best nearby lag and a least-squares fit to the inliers."""
        import cv2

        for _ in range(self.settings.refinement_count):
            lags = [lag + step for step in (0, -1, 1, -3, 3)]
            lag = max(lags, key=partial(self._count_inliers, homography))
            probe, point, distance = self._match_nearest(homography, lag)
            is_inlier = distance < 1.5 * self.settings.inlier_distance
            if is_inlier.sum() < self.settings.min_inlier_count:
                break
            positions = (
                self.probes.position[probe[is_inlier]],
                self.points.position[point[is_inlier]],
            )
            refitted = cv2.findHomography(*positions)[0]
            if refitted is not None:
                homography = max(homography, refitted, key=partial(self._count_inliers, lag=lag))
        return homography, int(lag)


def _project_points(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    projected = points @ homography[:, :2].T + homography[:, 2]
    return projected[:, :2] / np.where(projected[:, 2:] == 0, 1e-12, projected[:, 2:])
