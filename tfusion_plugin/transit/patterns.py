"""The fit of the transit patterns, whose smoothing is chosen by held-out likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.transit.background import estimate_background
from tfusion_plugin.transit.likelihood import (
    OddsParameters,
    fit_initial_curve,
    fit_odds_parameters,
)
from tfusion_plugin.transit.odds import MatchOdds, TimeDeltaAxis
from tfusion_plugin.transit.ratios import (
    ESTIMATE_COUNT,
    RatioEstimator,
    build_histogram,
    symmetrize_counts,
)
from tfusion_plugin.transit.significance import BLOCK_COUNT, assign_blocks, is_significant

TAIL_BIN_COUNT = 6
"""Bins that are kept beyond the last matches, for the smoothing kernel to decay."""
RESOLUTION_RANK = 2
"""The time deltas of this many nearest neighbours determine the width of the narrowest bins."""


@dataclass(frozen=True, eq=False)
class PatternFit:
    """Fitted odds, and their cross-validated results on the P pairs of N rows."""

    odds: MatchOdds
    probability: np.ndarray
    """[P]: each pair's match probability, under patterns that were counted without it."""
    gains: np.ndarray
    """[N]: the held-out log-likelihood of each anchor's time deltas, minus the background's."""


def fit_patterns(
    candidates: Candidates, time: np.ndarray, max_delta: float, same_camera: bool
) -> PatternFit:
    """Fit the odds by EM: count the probable matches, then calibrate on held-out counts.

    Args:
        candidates: N rows and their neighbours.
        time: Each row's aligned time, shape [N]. NaN is unknown.
        max_delta: No longer time delta gets a pattern.
        same_camera: Whether to fit the pairs within a camera or those across cameras.

    Returns:
        The fit. Its odds ignore time unless the held-out gain is significant.
    """
    pairs, camera = candidates.get_pairs(same_camera), candidates.camera
    seed, params = candidates.seed, candidates.params
    camera_count, curve = camera.max() + 1, fit_initial_curve(pairs, params)
    probability = expit(curve.compute_log_odds(pairs.similarity))
    appearance_only = PatternFit(
        MatchOdds.from_curve(curve, camera_count), probability.copy(), np.zeros(len(time))
    )
    has_delta, has_time = pairs.has_time(time), np.isfinite(time)
    pairs, inlier_probability = pairs.take(has_delta), probability[has_delta]
    if len(pairs) < BLOCK_COUNT:
        return appearance_only

    similarity, hubness = pairs.similarity, candidates.compute_excess_hubness()[pairs.first]
    a, b = camera[pairs.first], camera[pairs.second]
    deltas = time[pairs.second] - time[pairs.first]
    axis = TimeDeltaAxis.from_deltas(
        deltas[pairs.rank < RESOLUTION_RANK],
        params.resolution_quantile,
        min(max_delta, np.abs(deltas).max()),
    )
    route_matches = build_histogram(a, b, inlier_probability, (camera_count, camera_count))
    route_index = _index_routes(route_matches, params.max_route_count)
    background = estimate_background(
        camera[has_time], time[has_time], route_index, axis, same_camera, seed, params
    )
    estimator, route, delta_bin = (
        RatioEstimator(background),
        route_index[a, b],
        axis.digitize(deltas),
    )
    block = assign_blocks(time)
    pair_fold = np.minimum(block[pairs.first], block[pairs.second]) % params.fold_count
    folds = [np.flatnonzero(pair_fold == fold) for fold in range(params.fold_count)]
    permutation = np.random.default_rng(seed).permutation(len(pairs))

    def count_matches(weight: np.ndarray, index: np.ndarray | slice = slice(None)) -> np.ndarray:
        counts = build_histogram(route[index], delta_bin[index], weight[index], background.shape)
        return symmetrize_counts(counts, route_index)

    uniform = np.full(ESTIMATE_COUNT, 1 / ESTIMATE_COUNT)
    fit = OddsParameters(curve, params.prior_outlier_weight, uniform)
    ratios, means = np.empty((2, ESTIMATE_COUNT, len(pairs)), np.float32)
    for sample_size in params.em_sample_sizes:
        total_counts = count_matches(inlier_probability)
        for fold in folds:
            counts = (total_counts - count_matches(inlier_probability, fold)).clip(0)
            tables, route_means = estimator.estimate_ratios(counts)
            ratios[:, fold] = tables[:, route[fold], delta_bin[fold]]
            means[:, fold] = route_means[:, route[fold]]
        sample = permutation[:sample_size]
        fit = fit_odds_parameters(
            similarity[sample], ratios[:, sample], means[:, sample], fit, params, hubness[sample]
        )
        odds, inlier_ratio = fit.compute_odds(similarity, ratios, hubness), fit.mix_ratios(ratios)
        inlier_probability = odds / (1 + odds) * inlier_ratio / (inlier_ratio + fit.outlier_weight)

    pair_gains = fit.compute_gains(similarity, ratios, means, hubness)
    gains = np.bincount(pairs.first, pair_gains, len(time))
    if not is_significant(gains, block, params.significance_threshold):
        return appearance_only
    probability[has_delta] = odds / (1 + odds)
    pattern = fit.mix_ratios(estimator.estimate_ratios(count_matches(inlier_probability))[0])
    axis, pattern, match_counts = _trim_tables(axis, pattern, pattern * background, params)
    match_counts *= inlier_probability.sum() / (match_counts.sum() or 1)
    gain = float(gains.sum() / probability[has_delta].sum() / np.log(2))
    log_ratios = np.log(pattern + fit.outlier_weight)
    return PatternFit(
        MatchOdds(fit.curve, axis, route_index, log_ratios, match_counts, fit.outlier_weight, gain),
        probability,
        gains,
    )


def _index_routes(match_counts: np.ndarray, max_count: int) -> np.ndarray:
    """Number from 1 the `max_count` routes with the most `match_counts` [C, C]; the rest get 0."""
    total = match_counts + match_counts.T
    is_selected = total > np.sort(total, axis=None)[::-1][max_count:].max(initial=0)
    return (is_selected.cumsum().reshape(total.shape) * is_selected).astype(np.int32)


def _trim_tables(
    axis: TimeDeltaAxis, pattern: np.ndarray, matches: np.ndarray, params: FusionHyperparameters
) -> tuple[TimeDeltaAxis, np.ndarray, np.ndarray]:
    """End the axis and both tables where the `matches` end, so that scoring needs fewer lookups."""
    centre, ends = axis.half_size, []
    for counts, tail in (
        (matches, params.tail_fraction),
        (matches * (pattern > 1), params.route_tail_fraction),
    ):
        cumulative = counts.sum(0)[centre:].cumsum()
        ends.append(int(cumulative.searchsorted((1 - tail) * cumulative[-1])))
    half_size = min(max(ends) + TAIL_BIN_COUNT, centre)
    inner = slice(centre - half_size + 1, centre + half_size)
    pattern, matches = (np.pad(table[:, inner], [(0, 0), (1, 1)]) for table in (pattern, matches))
    return TimeDeltaAxis(axis.scale, half_size), pattern, matches
