"""Detection of overlapping cameras, and the evidence of position for simultaneous tracklets."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import lsqr

from tfusion_plugin.arrays import expand_ranges, make_sort_key
from tfusion_plugin.geometry.homography import (
    DEFAULT_OVERLAP,
    TICKS_PER_UNIT,
    CameraPair,
    HomographyFit,
    OverlapSettings,
    Points,
    compute_distances,
)
from tfusion_plugin.geometry.motion import estimate_site_time_unit
from tfusion_plugin.geometry.trajectories import (
    Trajectories,
    compute_displacements,
    get_foot_points,
    get_sizes,
    interpolate_boxes,
)

MAX_TICKS_PER_TRACKLET = 50
SYNCHRONOUS_TICKS = 1
"""A lag of up to this many ticks is within the error of the fit, and corrects no clock."""


@dataclass(frozen=True, eq=False)
class Overlaps:
    """P pairs of cameras that see the same ground."""

    cameras: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    """[P, 2]."""
    homographies: np.ndarray = field(default_factory=lambda: np.empty((0, 3, 3)))
    """[P, 3, 3]: from the first camera's foot points to the second's."""
    scales: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[P]: the median distance of one person's two foot points, in box sizes."""
    backgrounds: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[P]: the mean kernel value of two people's foot points."""

    @classmethod
    def from_fits(cls, fits: dict[tuple[int, int], HomographyFit]) -> Self:
        """Collect the `fits`, whose keys are pairs of camera indices."""
        if not fits:
            return cls()
        scales = np.array([max(fit.inlier_distance, 0.05) for fit in fits.values()])
        kernels = [
            _compute_kernel(fit.control_distances, scale)
            for fit, scale in zip(fits.values(), scales, strict=True)
        ]
        backgrounds = [(kernel.sum() + 1) / (len(kernel) + 10) for kernel in kernels]
        homographies = np.stack([fit.homography for fit in fits.values()])
        return cls(np.array([*fits]), homographies, scales, np.array(backgrounds))

    def score_positions(
        self,
        tracklets: Trajectories,
        first: np.ndarray,
        second: np.ndarray,
        outlier_fraction: float,
    ) -> np.ndarray:
        """Compute the log-likelihood ratio [E] that simultaneous tracklets show one person.

        It is NaN where a tracklet has no boxes, or the cameras are not known to overlap.
        """
        log_ratio, pairs = np.full(len(first), np.nan), np.stack([first, second])
        index = np.flatnonzero(np.isin(pairs, tracklets.boxed).all(0))
        pairs = pairs[:, index]
        pairs = np.where(np.less(*tracklets.camera[pairs]), pairs, pairs[::-1])
        cameras = tracklets.camera[pairs]
        for pair, homography in enumerate(self.homographies):
            selected = np.flatnonzero((cameras == self.cameras[pair, :, None]).all(0))
            ends = pairs[:, selected]
            time = (tracklets.start[ends].max(0) + tracklets.end[ends].min(0)) / 2
            boxes = np.stack([interpolate_boxes(tracklets.get_trajectories(t), time) for t in ends])
            feet = get_foot_points(boxes)
            distance = compute_distances(homography, feet[0], feet[1], get_sizes(boxes))
            ratio = _compute_kernel(distance, self.scales[pair]) / self.backgrounds[pair]
            log_ratio[index[selected]] = np.log(outlier_fraction + (1 - outlier_fraction) * ratio)
        return log_ratio


def find_overlapping_cameras(
    tracklets: Trajectories,
    vectors: np.ndarray,
    camera_count: int,
    settings: OverlapSettings = DEFAULT_OVERLAP,
) -> tuple[Overlaps, np.ndarray]:
    """Find the cameras whose foot points are related by a homography, at some lag.

    Args:
        tracklets: T tracklets.
        vectors: Their centred unit features, shape [T, D]. They only guide the search.
        camera_count: C.
        settings: The hyperparameters.

    Returns:
        The overlaps, and what to add to each camera's times so that they hold, shape [C].
    """
    fits, cameras = {}, np.unique(tracklets.camera[tracklets.boxed]).tolist()
    tick_duration = estimate_site_time_unit(tracklets) / TICKS_PER_UNIT
    if len(cameras) < 2 or not np.isfinite(tick_duration):
        return Overlaps(), np.zeros(camera_count)
    members = {c: tracklets.boxed[tracklets.camera[tracklets.boxed] == c] for c in cameras}
    points = {c: _resample_tracklets(tracklets, members[c], tick_duration) for c in cameras}
    probes = {
        c: _select_probes(tracklets, members[c], points[c], settings.probe_count) for c in cameras
    }
    lag_count = 2 * settings.total_lag_count // len(cameras) // (len(cameras) - 1)
    lag_count = np.clip(lag_count, 1, settings.max_lag_count)
    for first, second in combinations(cameras, 2):
        if min(len(probes[first].tick), len(points[second].tick)) >= 2 * settings.min_inlier_count:
            cosine = vectors[members[first][probes[first].tracklet]] @ vectors[members[second]].T
            pair = CameraPair(probes[first], points[second], cosine, settings)
            if fit := pair.fit_overlap(_propose_lags(pair, lag_count)):
                fits[first, second] = fit
    correction = _solve_corrections(fits, camera_count)
    # A lag that contradicts those of the other camera pairs shows a false fit.
    fits = {
        (first, second): fit
        for (first, second), fit in fits.items()
        if abs(fit.lag + correction[second] - correction[first]) <= TICKS_PER_UNIT
    }
    return Overlaps.from_fits(fits), correction * tick_duration


def _compute_kernel(distance: np.ndarray, scale: float) -> np.ndarray:
    """Evaluate a Student kernel in the plane, of which half lies within `scale`."""
    return (1 + 0.414 * (distance / scale) ** 2) ** -3


def _resample_tracklets(
    tracklets: Trajectories, members: np.ndarray, tick_duration: float
) -> Points:
    """Interpolate the foot points of one camera's tracklets at every tick."""
    knots = tracklets.get_trajectories(members)
    # A tracklet also covers the pause before the next one of its track.
    order = np.lexsort((knots[:, 0, 0], tracklets.track[members]))
    successor = np.arange(len(members))
    continues = np.diff(tracklets.track[members][order]) == 0
    continues &= (
        knots[order[1:], 0, 0] - knots[order[:-1], -1, 0] < 2 * TICKS_PER_UNIT * tick_duration
    )
    successor[order[:-1][continues]] = order[1:][continues]
    closing = np.where(
        (successor != np.arange(len(members)))[:, None], knots[successor, 0], knots[:, -1]
    )
    knots = np.concatenate([knots, closing[:, None]], 1)
    first, stop = np.ceil(knots[:, [0, -1], 0].T / tick_duration).astype(np.int64)
    tick, tracklet = expand_ranges(first, (stop - first).clip(max=MAX_TICKS_PER_TRACKLET))
    box = interpolate_boxes(knots[tracklet], tick * tick_duration)
    return Points(tick, get_foot_points(box), get_sizes(box), tracklet).take(tick.argsort())


def _select_probes(
    tracklets: Trajectories, members: np.ndarray, points: Points, count: int
) -> Points:
    """Select one point of each moving tracklet: a stationary object fits at every lag."""
    box = tracklets.knots[members][:, [0, -1], 1:]
    distance = compute_displacements(box[:, 0], box[:, 1])
    index = np.sort(np.unique(points.tracklet, return_index=True)[1])
    index = index[distance[points.tracklet[index]] > 0.1]
    return points.take(index[:: len(index) // count + 1])


def _propose_lags(pair: CameraPair, lag_count: int) -> np.ndarray:
    """List the starting lags: those near 0, and those at which similar tracklets coincide."""
    step = TICKS_PER_UNIT
    near_count = (lag_count + 1) // 2
    near = step * ((np.arange(near_count) + 1) // 2) * (-1) ** np.arange(near_count)
    tracklet, index = np.unique(pair.points.tracklet, return_index=True)
    cosine = pair.cosine[:, tracklet]
    best = np.argsort(-cosine, axis=1)[:, :10]
    votes = np.rint((pair.points.tick[index][best] - pair.probes.tick[:, None]) / (2 * step))
    distinct_votes = np.unique(make_sort_key(np.arange(len(votes))[:, None], votes)).imag
    lags, counts = np.unique(2 * step * distinct_votes.astype(np.int64), return_counts=True)
    return np.append(near, lags[np.argsort(-counts, kind="stable")][: lag_count - near_count])


def _solve_corrections(fits: dict[tuple[int, int], HomographyFit], camera_count: int) -> np.ndarray:
    """Find the ticks [C] to add to each camera, by robust least squares on the pairs' lags."""
    lags = np.array([fit.lag for fit in fits.values()], float)
    if not (np.abs(lags) > SYNCHRONOUS_TICKS).any():
        return np.zeros(camera_count)
    cells = np.repeat(np.arange(len(fits)), 2), np.ravel([*fits])
    system = coo_array((np.tile([1.0, -1], len(fits)), cells), (len(fits), camera_count)).tocsr()
    weight = np.ones(len(fits))
    for _ in range(20):
        correction = lsqr(system * weight[:, None], lags * weight)[0]
        weight = (1 + np.abs(system @ correction - lags)) ** -0.5
    return correction
