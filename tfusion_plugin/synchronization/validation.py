"""Clock weights, which are posterior probabilities of correct timestamps, and query shifts."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp, softmax

from tfusion_plugin.appearance.candidates import Candidates, scale_repeat_count
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.synchronization.alignment import find_likeliest_shift
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.synchronization.evidence import (
    HYPOTHESIS_WEIGHTS,
    PRESENT_FRACTIONS,
    AlignedRows,
    ClockEvidence,
)
from tfusion_plugin.transit.odds import AppearanceCurve, MatchOdds

REFINEMENT_COUNT = 3
"""Each refinement of a shift tries steps of all sizes, from one bin to the longest transit."""


def estimate_clock_weights(
    candidates: Candidates, clocks: Clocks, odds: MatchOdds, same_camera: bool, repeat_count: float
) -> np.ndarray:
    """Estimate the weights [K] of the clocks of some rows from the neighbours among those rows.

    Args:
        candidates: The rows and their neighbours.
        clocks: K clocks with their prior weights.
        odds: The odds of the pairs that `same_camera` selects.
        same_camera: Whether to use the pairs within a camera or those across cameras.
        repeat_count: The number of rows that count as one independent observation.
    """
    clock, clock_count, params = candidates.clock, len(clocks.names), candidates.params
    time = clocks.align_timestamps(clock, candidates.timestamps)
    has_time = np.bincount(clock, np.isfinite(time), clock_count) > 0
    # A stopped clock gives all pairs one time delta, which may well be a probable one.
    is_running = ~has_time | (Clocks.from_timestamps(clocks.names, clock, time).timeline >= 0)
    rows = AlignedRows(candidates.camera, time, clock, (clocks.weight * is_running)[clock])
    pairs, anchor_count = (
        candidates.get_pairs(same_camera).select_nearest(),
        len(candidates.anchors),
    )
    rows_per_person = 1 + odds.curve.estimate_match_count(pairs) / anchor_count
    pair_odds = odds.curve.compute_odds(pairs.similarity) / rows_per_person
    evidence = ClockEvidence.from_pairs(
        odds,
        rows,
        rows,
        (pairs.first, pairs.second, pair_odds / params.negative_odds_margin),
        scale_repeat_count(repeat_count, anchor_count, len(time)),
        params,
    )
    if not evidence or not odds.gain:
        return is_running.astype(float)

    # Where most rows have a match, a clock whose rows seem to have none is probably wrong.
    pooled = evidence.compute_log_likelihoods(clock_count).sum(0)
    present = softmax(pooled[0]) @ PRESENT_FRACTIONS
    min_present = params.min_retained_fraction * present * _estimate_relative_traffic(evidence)
    # Where none has, a small camera's random neighbours must not count as mistimed matches.
    max_present = _estimate_matched_fraction(pooled) / params.min_retained_fraction
    if repeat_count == 1 and not same_camera:
        max_present *= 1 - _estimate_false_discovery_rate(candidates, odds.curve)
    margin = params.negative_odds_margin**present
    evidence = replace(evidence, appearance_odds=evidence.appearance_odds * margin)
    return is_running * _infer_weights(evidence, clock_count, min_present, max_present)


def estimate_query_weights(
    evidence: ClockEvidence, clock_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the clock weights [K] for any query, and for one whose person is in the gallery.

    Only the second type of query has a ranking that a wrong clock can degrade. The two weights
    differ where few queries seem to have a match.
    """
    likelihoods, params = evidence.compute_log_likelihoods(clock_count), evidence.params
    log_joint = _compute_log_joint(likelihoods, params)
    present = softmax(likelihoods.sum(0), 1) @ PRESENT_FRACTIONS
    for_any = _average_weights(log_joint, _compute_single_weights(likelihoods, params), params)
    for_present = _average_weights(
        log_joint + np.log(np.append(present, present[0])),
        _compute_single_weights(likelihoods + np.log(PRESENT_FRACTIONS), params),
        params,
    )
    return for_any, for_present


def estimate_common_shift(evidence: ClockEvidence, clock_count: int) -> np.ndarray:
    """Estimate one shift [K] of the tested rows' times, for all clocks or all uncertain ones.

    It is 0 unless its Bayes factor outweighs both its prior and the number of proposals.
    """
    params = evidence.params

    def compute_log_evidence(shift: np.ndarray) -> float:
        likelihoods = evidence.shift_clocks(shift).compute_log_likelihoods(clock_count)
        return logsumexp(_compute_log_joint(likelihoods, params))

    is_uncertain = estimate_query_weights(evidence, clock_count)[0] < 1
    masks = [np.ones(clock_count, bool)] + [is_uncertain] * (
        0 < int(is_uncertain.sum()) < clock_count
    )
    best_shift = np.zeros(clock_count)
    penalty = np.log(params.shift_proposal_count / params.clock_error_prior)
    best_log_evidence = float(compute_log_evidence(best_shift) + penalty)
    for is_shifted in masks:
        pairs = np.flatnonzero(is_shifted[evidence.clock[evidence.row]])
        pairs = pairs[np.argsort(-evidence.appearance_odds[pairs])[: params.shift_pair_count]]
        if len(pairs):
            best = evidence.take(pairs)
            arguments = best.odds, best.cameras, best.deltas, best.compute_bayes_factors
            shift = is_shifted * find_likeliest_shift(*arguments, params, REFINEMENT_COUNT)[0]
            if (log_evidence := compute_log_evidence(shift)) > best_log_evidence:
                best_log_evidence, best_shift = log_evidence, shift
    return best_shift


def _infer_weights(
    evidence: ClockEvidence, clock_count: int, min_present: np.ndarray, max_present: float
) -> np.ndarray:
    """Infer the weights [K], worst clock first, as a wrong clock makes others seem wrong."""
    params = evidence.params
    initial = likelihoods = evidence.compute_log_likelihoods(clock_count, min_present, max_present)
    weights, is_final = _compute_single_weights(initial, params), np.zeros(clock_count, bool)
    while (weights[~is_final] < 1 - params.weight_dead_zone).any():
        margin = likelihoods[:, 0].max(1) - likelihoods[:, 1:].max((1, 2))
        worst = np.where(is_final, np.inf, margin).argmin()
        is_final[worst] = True
        discount = np.where(evidence.neighbour_clock == worst, weights[worst], 1)
        evidence = replace(evidence, weight=evidence.weight * discount)
        likelihoods = evidence.compute_log_likelihoods(clock_count, min_present, max_present)
        weights = np.where(is_final, weights, _compute_single_weights(likelihoods, params))
    return _average_weights(_compute_log_joint(initial, params), weights, params)


def _estimate_relative_traffic(evidence: ClockEvidence) -> np.ndarray:
    """Estimate the training matches per row [R] of each row's camera, over the mean; at most 1."""
    camera = np.zeros(len(evidence.clock), int)
    camera[evidence.row] = evidence.cameras[0]
    traffic = evidence.odds.count_route_matches().sum(1)[camera] / np.bincount(camera)[camera]
    return (traffic / (traffic.mean() or 1)).clip(max=1)


def _estimate_matched_fraction(pooled: np.ndarray) -> float:
    """Return the posterior mean fraction of rows that have a match, whatever their clocks' state.

    `pooled` holds the log-likelihoods [H, F] of all rows, relative to the fraction 0, which is one
    more point of the grid.
    """
    marginal = logsumexp(pooled, 0) - np.log(len(HYPOTHESIS_WEIGHTS))
    return float(softmax(np.append(0, marginal))[1:] @ PRESENT_FRACTIONS)


def _estimate_false_discovery_rate(candidates: Candidates, curve: AppearanceCurve) -> float:
    """Return the fraction of the matches that `curve` expects across cameras that are false.

    Where a person leaves one image in a camera, pairs within a camera are negative pairs. They
    give an empirical null distribution, which holds even if the curve is overconfident.
    """
    camera = candidates.camera
    camera_size = np.bincount(camera)[camera[candidates.anchors]]
    pair_ratio = (len(camera) - camera_size).sum() / max((camera_size - 1).sum(), 1)
    false_count = curve.estimate_match_count(candidates.within) * pair_ratio
    total_count = curve.estimate_match_count(candidates.across)
    return float(false_count / total_count) if false_count < total_count else 1.0


def _compute_single_clock_prior(params: FusionHyperparameters) -> np.ndarray:
    """Return the log-prior [H] of one clock's hypotheses, at a site where single clocks fail."""
    errors = [params.single_clock_error_prior] * (len(HYPOTHESIS_WEIGHTS) - 1)
    return np.log([1 - sum(errors), *errors])


def _compute_log_joint(likelihoods: np.ndarray, params: FusionHyperparameters) -> np.ndarray:
    """Return the log joint [H + 1] that all clocks share each hypothesis, or that they differ."""
    by_clock = logsumexp(likelihoods, 2)
    independent = logsumexp(by_clock + _compute_single_clock_prior(params), 1).sum()
    log_prior = np.log([1, *[params.clock_error_prior] * len(HYPOTHESIS_WEIGHTS)])
    return np.append(by_clock.sum(0), independent) + log_prior


def _compute_single_weights(likelihoods: np.ndarray, params: FusionHyperparameters) -> np.ndarray:
    """Return each clock's posterior mean weight [K], assuming that clocks fail independently."""
    log_joint = logsumexp(likelihoods, 2) + _compute_single_clock_prior(params)
    return softmax(log_joint, 1) @ HYPOTHESIS_WEIGHTS


def _average_weights(
    log_joint: np.ndarray, single_weights: np.ndarray, params: FusionHyperparameters
) -> np.ndarray:
    """Average the shared weights and the `single_weights` [K] under the posterior `log_joint`."""
    posterior, dead_zone = softmax(log_joint), params.weight_dead_zone
    mean = posterior[:-1] @ HYPOTHESIS_WEIGHTS + posterior[-1] * single_weights
    return ((mean - dead_zone) / (1 - 2 * dead_zone)).clip(0, 1).round(2)
