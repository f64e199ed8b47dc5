"""Odds without labels: appearance selects the pairs, and time is independent evidence.

If a pair's odds are A(similarity) · R(time delta), its time delta has the background distribution
reweighted by 1 + A · R. The maximum-likelihood A and R therefore need no labels.
"""

from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from tfusion_plugin.appearance.pairs import CandidatePairs
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.transit.odds import MAX_LOG_ODDS, AppearanceCurve, compute_squared_deficit

STD_OFFSET = 0.01
"""Added to a standard deviation of similarities, which may be 0."""
OPTIMIZER_OPTIONS = {"ftol": 1e-7, "maxiter": 40}
"""L-BFGS-B stops once the log-odds are accurate to about two decimals."""
INITIAL_SAMPLE_SIZE = 5000
MIN_INITIAL_PROBABILITY = 0.002
"""A lower bound on the targets of the initial regression, which keeps its solution finite."""


def fit_initial_curve(pairs: CandidatePairs, params: FusionHyperparameters) -> AppearanceCurve:
    """Fit a line from appearance alone, to initialize EM and for sites without usable time.

    It is a logistic regression whose target falls with a pair's rank. The target is at most the
    fraction by which pairs of that similarity outnumber those expected among negative pairs.
    """
    if len(pairs) < 2:
        return AppearanceCurve(10, 0, -5)
    position = np.arange(0, len(pairs), len(pairs) // INITIAL_SAMPLE_SIZE + 1)
    sample = pairs.take(np.argsort(-pairs.similarity)[position])
    pairs_per_anchor = (position + 1) / max(int((pairs.rank == 0).sum()), 1)
    excess_fraction = (1 - sample.null_rank / pairs_per_anchor).clip(MIN_INITIAL_PROBABILITY)
    target = np.minimum(1 / (1 + (sample.rank / params.even_odds_rank) ** 2), excess_fraction)
    mean, std = float(sample.similarity.mean()), float(sample.similarity.std()) + STD_OFFSET
    z = (sample.similarity - mean) / std

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        score = coefficients[0] * z + coefficients[1]
        error = expit(score) - target
        loss = np.logaddexp(0, score) - target * score
        return loss.mean(), np.array([(error * z).mean(), error.mean()])

    slope, intercept = minimize(compute_loss, [1, -1], jac=True, bounds=[(0.5, 10), (-10, 10)]).x
    return AppearanceCurve(slope / std, 0, intercept - slope * mean / std)


class OddsParameters(NamedTuple):
    """odds = exp(curve − hubness_slope · hubness) · (ε + (1 − ε) · mixture_weights · ratios)."""

    curve: AppearanceCurve
    outlier_weight: float
    """ε, the fraction of matches whose time delta follows no pattern."""
    mixture_weights: np.ndarray
    """[K]: the weights of K estimates of the likelihood ratio. They sum to 1."""
    hubness_slope: float = 0.0

    def mix_ratios(self, ratios: np.ndarray) -> np.ndarray:
        """Mix the estimates `ratios` [K, …] into the likelihood ratio's term for inliers."""
        weights = (1 - self.outlier_weight) * self.mixture_weights
        return np.tensordot(weights.astype(np.float32), ratios, 1)

    def compute_odds(
        self, similarity: np.ndarray, ratios: np.ndarray, hubness: np.ndarray | float = 0
    ) -> np.ndarray:
        """Compute the odds [P] of a match, from `similarity` [P] and the `ratios` [K, P]."""
        by_appearance = self.curve.compute_odds(similarity) * np.exp(-self.hubness_slope * hubness)
        return by_appearance * (self.mix_ratios(ratios) + self.outlier_weight)

    def compute_gains(
        self,
        similarity: np.ndarray,
        ratios: np.ndarray,
        mean_ratios: np.ndarray,
        hubness: np.ndarray | float = 0,
    ) -> np.ndarray:
        """Compute the log-likelihood [P] of each pair's time delta, minus the background's."""
        observed, expected = (
            self.compute_odds(similarity, values, hubness) for values in (ratios, mean_ratios)
        )
        return np.log1p(observed) - np.log1p(expected)

    def interpolate(self, other: OddsParameters, weight: float) -> OddsParameters:
        """Interpolate linearly in log-odds: these parameters at `weight` 0, and `other` at 1."""
        start, end = (
            np.array([*astuple(side.curve), logit(side.outlier_weight), side.hubness_slope])
            for side in (self, other)
        )
        *curve, outlier_logit, hubness_slope = (start + weight * (end - start)).tolist()
        outlier_weight = float(expit(outlier_logit))
        return OddsParameters(
            AppearanceCurve(*curve), outlier_weight, self.mixture_weights, hubness_slope
        )


def fit_odds_parameters(
    similarity: np.ndarray,
    ratios: np.ndarray,
    mean_ratios: np.ndarray,
    initial: OddsParameters,
    params: FusionHyperparameters,
    hubness: np.ndarray | float = 0,
    precision: float = 0,
) -> OddsParameters:
    """Maximize the posterior probability of the time deltas of P pairs.

    Args:
        similarity: Shape [P].
        ratios: K held-out estimates of each pair's likelihood ratio, shape [K, P].
        mean_ratios: Their means over the background of the pair's route, shape [K, P].
        initial: The starting point.
        params: Supplies the prior and the lower bound of the outlier weight.
        hubness: The centred hubness of each pair's anchor, shape [P].
        precision: The precision of a Gaussian prior around `initial`. At 0 the curve stays linear:
            where matches are not very similar, the data cannot separate curvature from slope.
    """
    deficit = compute_squared_deficit(similarity)
    raw = np.stack(np.broadcast_arrays(similarity, -deficit, -hubness)).astype(float)
    mean, std = raw.mean(1), raw.std(1) + STD_OFFSET
    regressors = np.vstack([(raw - mean[:, None]) / std[:, None], np.ones(len(similarity))])
    slopes = np.array([initial.curve.slope, initial.curve.curvature, initial.hubness_slope])
    intercept, outlier_logit = slopes @ mean + initial.curve.bias, logit(initial.outlier_weight)
    start = np.array([*slopes * std, intercept, outlier_logit, *initial.mixture_weights])
    prior = np.array([start[:5], np.full(5, precision)])
    prior[1, 4] /= 2  # the logit of a small outlier weight moves far when people return
    if not precision:
        prior[:, 4] = logit(params.prior_outlier_weight), params.prior_outlier_precision
    min_logit = min(logit(params.min_outlier_weight), outlier_logit)
    bounds = [
        (0.1, MAX_LOG_ODDS),
        (0, MAX_LOG_ODDS if precision else 0),
        (0, MAX_LOG_ODDS),
        (-MAX_LOG_ODDS, MAX_LOG_ODDS),
        (min_logit, -min_logit),
        *[(1e-6, np.inf)] * len(initial.mixture_weights),
    ]
    data = regressors, ratios.astype(float), mean_ratios.astype(float), prior
    best = minimize(
        compute_delta_loss, start, data, jac=True, bounds=bounds, options=OPTIMIZER_OPTIONS
    ).x
    slope, curvature, hubness_slope = slopes = best[:3] / std
    curve = AppearanceCurve(float(slope), float(curvature), float(best[3] - slopes @ mean))
    mixture_weights = best[5:] / best[5:].sum()
    return OddsParameters(curve, float(expit(best[4])), mixture_weights, float(hubness_slope))


def compute_delta_loss(
    theta: np.ndarray,
    regressors: np.ndarray,
    ratios: np.ndarray,
    mean_ratios: np.ndarray,
    prior: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Compute the mean negative log-posterior of P time deltas, and its gradient.

    `theta` holds the coefficients of the appearance `regressors` [4, P], the outlier weight's
    logit, and K unnormalized mixture weights. `prior` [2, 5] holds the mean and the precision of
    the first five.
    """
    outlier_weight, mixture = expit(theta[4]), theta[5:] / theta[5:].sum()
    inlier_weight = 1 - outlier_weight
    odds = np.exp(np.minimum(theta[:4] @ regressors, MAX_LOG_ODDS))
    ratio, mean_ratio = mixture @ ratios, mixture @ mean_ratios
    observed, expected = (outlier_weight + inlier_weight * r for r in (ratio, mean_ratio))
    d_observed, d_expected = odds / (1 + odds * observed), odds / (1 + odds * expected)
    d_coefficients = regressors @ (d_observed * observed - d_expected * expected)
    d_outlier = d_observed @ (1 - ratio) - d_expected @ (1 - mean_ratio)
    d_logit = d_outlier * outlier_weight * inlier_weight
    d_mixture = (ratios @ d_observed - mean_ratios @ d_expected) * inlier_weight
    distance = theta[:5] - prior[0]
    log_likelihood = np.log((1 + odds * observed) / (1 + odds * expected)).sum()
    log_posterior = log_likelihood - prior[1] @ distance**2 / 2
    gradient = np.append(
        np.append(d_coefficients, d_logit) - prior[1] * distance,
        (d_mixture - d_mixture @ mixture) / theta[5:].sum(),
    )
    return -log_posterior / len(odds), -gradient / len(odds)
