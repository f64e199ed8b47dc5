"""The refit of the odds on a gallery, which keeps the transit patterns.

A gallery has another density of people than the training data, and a network separates its
training identities better than new ones. The training odds are the prior, so a small gallery
keeps them.
"""

from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.appearance.pairs import CandidatePairs
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.synchronization.evidence import AlignedRows
from tfusion_plugin.transit.background import estimate_background
from tfusion_plugin.transit.likelihood import OddsParameters, fit_odds_parameters
from tfusion_plugin.transit.odds import AppearanceCurve, MatchOdds

BACKGROUND_ROW_COUNT = 4000
"""Rows on which the mean of a pattern over the gallery's time deltas is measured."""


@dataclass(frozen=True, eq=False)
class NormalizedOdds:
    """The training odds, refactored so that the likelihood ratio averages 1 over a gallery."""

    odds: MatchOdds
    ratios: np.ndarray
    """[routes, bins]: the likelihood ratio of the matches that follow a pattern."""
    mean_ratios: np.ndarray
    """[routes]: its mean over the gallery's time deltas."""

    @classmethod
    def from_gallery(
        cls, odds: MatchOdds, candidates: Candidates, time: np.ndarray, same_camera: bool
    ) -> Self:
        """Normalize `odds` over the pairs of the `candidates`' rows, which have this `time` [N]."""
        ratios, params = odds.pattern_ratios, candidates.params
        ratios[:, [0, -1]] = 0
        rows = np.flatnonzero(np.isfinite(time))
        stride = len(rows) // BACKGROUND_ROW_COUNT + 1
        camera, time = candidates.camera[rows[::stride]], time[rows[::stride]]
        background = estimate_background(
            camera, time, odds.route_index, odds.axis, same_camera, candidates.seed, params
        )
        mass, prior_count = (ratios * background).sum(1), params.background_prior_pairs / stride**2
        total_mass = float(mass.sum() + prior_count * (1 - odds.outlier_weight))
        mean = total_mass / (background.sum() + prior_count)
        normalizer = float(mean + odds.outlier_weight)
        normalized = replace(
            odds,
            curve=replace(odds.curve, bias=odds.curve.bias + np.log(normalizer)),
            log_ratios=odds.log_ratios - np.float32(np.log(normalizer)),
            outlier_weight=odds.outlier_weight / normalizer,
        )
        return cls(normalized, ratios / mean, mass / background.sum(1).clip(1e-6) / mean)

    def recalibrate(
        self,
        pairs: CandidatePairs,
        rows: AlignedRows,
        hubness: np.ndarray,
        dependent_pair_count: float,
        params: FusionHyperparameters,
    ) -> tuple[MatchOdds, float]:
        """Refit the curve and the outlier weight on a gallery's `pairs`.

        Args:
            pairs: Neighbours among the `rows`.
            rows: The gallery's N rows.
            hubness: Each row's centred hubness, shape [N].
            dependent_pair_count: The number of pairs that count as one independent observation.
            params: Supplies the prior's precision and `atypical_threshold`.

        Returns:
            The gallery's odds, and the log-odds that one unit of `hubness` subtracts.
        """
        camera, time, _, weight = rows
        odds, pairs = self.odds, pairs.take(pairs.has_time(time))
        if not len(pairs):
            return odds, 0
        i, j, similarity = pairs.first, pairs.second, pairs.similarity
        route, delta_bin = (
            odds.route_index[camera[i], camera[j]],
            odds.axis.digitize(time[j] - time[i]),
        )
        ratio, mean = self.ratios[route, delta_bin][None], self.mean_ratios[route][None]
        prior = OddsParameters(odds.curve, odds.outlier_weight, np.ones(1))
        gains = prior.compute_gains(similarity, ratio, mean)
        pair_weight = weight[i] * weight[j] * _weigh_anchors(i, gains, params.atypical_threshold)
        ratio, mean = 1 + pair_weight * (ratio - 1), 1 + pair_weight * (mean - 1)
        precision = dependent_pair_count * params.odds_prior_precision
        fit = fit_odds_parameters(similarity, ratio, mean, prior, params, hubness[i], precision)

        # A gallery with one image per person has no matches, yet its queries do. So the fit is
        # weighted by the probability that an anchor has a match.
        pair_odds = fit.compute_odds(similarity, ratio, hubness[i])
        matches_per_anchor = (pair_odds / (1 + pair_odds)).sum() / len(np.unique(i))
        fit = prior.interpolate(fit, -np.expm1(-matches_per_anchor))
        log_ratios = np.log(fit.mix_ratios(self.ratios[None]) + fit.outlier_weight)
        odds = replace(
            odds, curve=fit.curve, log_ratios=log_ratios, outlier_weight=fit.outlier_weight
        )
        return odds, fit.hubness_slope


def transfer_recalibration(
    odds: MatchOdds, before: MatchOdds, after: MatchOdds, pairs: CandidatePairs, rows: AlignedRows
) -> MatchOdds:
    """Apply to `odds` the change from `before` to `after`, the odds of the other type of `pairs`.

    The bias follows a decrease, as in a denser crowd, but no increase: repeated false detections
    in one camera would count as matches. The outlier weight follows in both directions.
    """
    if not odds.gain:
        return after.drop_patterns()
    pairs = pairs.take(pairs.has_time(rows.time))
    i, j = pairs.first, pairs.second
    cells = rows.camera[i], rows.camera[j], rows.time[j] - rows.time[i]
    old, new = (
        side.curve.compute_log_odds(pairs.similarity) + side.get_log_ratios(*cells)
        for side in (before, after)
    )
    bias_change = min(float(expit(new) @ (new - old) / (expit(new).sum() + 1)), 0)
    old_floor, new_floor = (side.floor - side.log_ratios.max() for side in (before, after))
    outlier_weight = odds.outlier_weight * float(np.exp(new_floor - old_floor))
    return replace(
        odds,
        curve=replace(odds.curve, bias=odds.curve.bias + bias_change),
        log_ratios=np.log(odds.pattern_ratios + outlier_weight),
        outlier_weight=outlier_weight,
    )


def steepen_within_curve(within: MatchOdds, across: MatchOdds) -> MatchOdds:
    """Scale the `within` curve up to the slope of `across`, for a gallery without usable time.

    Identities that the network has memorized determine where the odds are even, but not their
    slope. New people are less similar, and a flatter curve ranks one camera's negatives first.
    """
    factor = max(across.curve.slope / within.curve.slope, 1) if across.gain else 1
    curve = AppearanceCurve(*(factor * value for value in astuple(within.curve)))
    return replace(within, curve=curve)


def _weigh_anchors(anchor: np.ndarray, gains: np.ndarray, threshold: float) -> np.ndarray:
    """Weight each pair [P] down if its `anchor`'s total `gains` are far below the median.

    Such anchors are false detections, which have many similar rows and follow no transit times.
    """
    anchor = np.unique(anchor, return_inverse=True)[1]
    deficit = np.median(totals := np.bincount(anchor, gains)) - totals
    return expit(threshold - deficit / (np.median(np.abs(deficit)) + 1))[anchor]
