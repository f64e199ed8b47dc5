"""The background: the time deltas of all pairs, which are the likelihood ratio's denominator."""

import numpy as np

from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.transit.odds import TimeDeltaAxis
from tfusion_plugin.transit.ratios import build_histogram, build_kernel, symmetrize_counts

SAMPLE_SIZE = 600_000
STRATUM_COUNT = 100
"""Pairs are sampled in strata of their distance in the order of time."""
MAX_DRAWS_PER_ROW = 4
"""In one stratum. More draws would repeat the same pairs."""
PERIOD_COUNT = 32
"""Each camera's fraction of the traffic is taken as constant within a period."""
BANDWIDTH = 3
"""In bins, for the correction of a route's expected counts by its sampled counts."""


def estimate_background(
    camera: np.ndarray,
    time: np.ndarray,
    route_index: np.ndarray,
    axis: TimeDeltaAxis,
    same_camera: bool,
    seed: int,
    params: FusionHyperparameters,
) -> np.ndarray:
    """Estimate the number of ordered pairs of rows in each cell [routes, bins].

    Most routes of a large site get too few samples. Their counts are shrunk towards the time
    deltas of all routes, weighted by the periods in which their two cameras were busy.

    Args:
        camera: Each row's camera index, shape [N].
        time: Each row's finite time, shape [N].
        route_index: Each camera pair's table row, shape [C, C].
        axis: The bins of the time deltas.
        same_camera: Whether to count the pairs within a camera or those across cameras.
        seed: The seed of the sample of pairs.
        params: Supplies `background_prior_count`.
    """
    first, second, weight = _sample_pairs(camera, time, same_camera, seed)
    delta_bin, route_count = axis.digitize(time[second] - time[first]), route_index.max() + 1
    period = time.argsort().argsort() * PERIOD_COUNT // len(time)
    traffic = build_histogram(camera, period, None, (len(route_index), PERIOD_COUNT))

    is_counted = np.eye(len(route_index), dtype=bool) == same_camera
    a, b = np.nonzero(route_index)
    shared_route = traffic.T @ (is_counted & (route_index == 0)) @ traffic
    fraction = np.concatenate([shared_route[None], traffic[a, :, None] * traffic[b, None]])
    fraction = fraction.reshape(route_count, -1)
    fraction /= fraction.sum(0).clip(1)

    period_pair, shape = period[first] * PERIOD_COUNT + period[second], (PERIOD_COUNT**2, axis.size)
    pair_counts, expected = (
        symmetrize_counts(fraction @ build_histogram(period_pair, delta_bin, w, shape), route_index)
        for w in (weight, None)
    )
    route = route_index[camera[first], camera[second]]
    sampled = build_histogram(route, delta_bin, None, pair_counts.shape)
    sampled = symmetrize_counts(sampled, route_index)
    kernel, prior = build_kernel(axis.size, BANDWIDTH), params.background_prior_count
    return pair_counts * (sampled @ kernel + prior) / (expected @ kernel + prior)


def _sample_pairs(
    camera: np.ndarray, time: np.ndarray, same_camera: bool, seed: int
) -> tuple[np.ndarray, ...]:
    """Sample pairs of rows, and return both rows and the number of pairs that each represents.

    The strata are geometric distances in the order of time, so that short time deltas, which are
    rare and matter most, are sampled as well as long ones.
    """
    order = np.lexsort((time, camera)) if same_camera else time.argsort()
    n, rng = len(order), np.random.default_rng(seed)
    max_distance = np.bincount(camera).max() if same_camera else n
    edges = np.unique(np.geomspace(1, max_distance + 1, STRATUM_COUNT).round().astype(int))
    min_distances, widths = edges[:-1, None], np.diff(edges)[:, None]
    draw_count = min(MAX_DRAWS_PER_ROW * n, SAMPLE_SIZE // len(widths))
    first = ((np.arange(draw_count) + rng.random(widths.shape)) * (n / draw_count)).astype(int)
    second = first + min_distances + (rng.random(first.shape) * widths).astype(int)
    weight = np.broadcast_to(widths * n / draw_count, first.shape)[second < n]
    first, second = order[first[second < n]], order[second[second < n]]
    is_counted = (camera[first] == camera[second]) == same_camera
    return first[is_counted], second[is_counted], weight[is_counted]
