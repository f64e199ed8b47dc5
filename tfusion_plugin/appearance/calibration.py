"""The likelihood ratio that two clusters of tracklets are one person, from their cosine."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, softmax

COSINES = np.linspace(-1, 1, 201)


@dataclass(frozen=True)
class CalibrationSettings:
    """Hyperparameters of the map from cosines to log-likelihood ratios."""

    match_prior: float = 3.0
    """The weight, in pairs, of the broad prior distribution of the matches' cosines."""
    negative_prior: float = 30.0
    """The weight, in pairs, of the broad prior distribution of the negative pairs' cosines."""
    negatives_per_person: float = 1 / 20
    """The weight of the negatives relative to the matches, so that the regression fits their
    tail."""
    prior_threshold: float = 0.55
    """The cosine with a log-ratio of 0 before any fit, as a fraction of the correlation."""
    max_threshold: float = 0.6
    """The maximum of that fraction. Among one or two people, the presumed negatives are matches."""
    max_cosine: float = 0.96
    """The cosine of two large clusters of one person, since not all variation averages out."""
    size_power: float = 0.7
    """The log-ratio grows with this power of the cosine that one person's clusters would have."""
    large_size: float = 60.0
    """In observations. The means of larger clusters hardly vary, so they must match more
    closely."""
    large_exponent: float = 0.25
    """The added exponent of the size correction for such clusters."""
    near_match_range: tuple[float, ...] = (0.65, 0.85)
    """The cosines, as fractions of the correlation, whose frequency shows how many people are
    similar."""
    tail_margin: float = 1.7
    """In log-odds: subtracted from the negative log of that frequency, to give the
    `linear_limit`."""
    min_linear_limit: float = 4.0
    """In log-odds: the minimum `linear_limit`, since a small site cannot estimate it."""
    upper_tail_scale: float = 2.5
    """In log-odds: the scale of the logarithmic growth past the `linear_limit`."""
    lower_tail_scale: float = 8.0
    """In log-odds per observation: the scale of the logarithmic decline below 0."""
    calibrated_population: float = 4000.0
    """In observations. On a larger site, the `linear_limit` rises as the prior log-odds fall."""


class Similarities(NamedTuple):
    """The cosines [E] between the mean features of pairs of clusters, and the clusters' sizes."""

    cosine: np.ndarray
    first_size: np.ndarray
    second_size: np.ndarray

    def take(self, index: np.ndarray) -> Self:
        """Select the pairs `index`."""
        return type(self)(*(column[index] for column in self))

    def concatenate(self, other: Similarities) -> Self:
        """Append the pairs of `other`."""
        return type(self)(*map(np.append, self, other, strict=True))


@dataclass(frozen=True)
class Calibration:
    """log p(cosine | one person) / p(cosine | two) = slope · cosine + bias, for single tracks."""

    correlation: float
    """The mean cosine between two tracks of one person."""
    slope: float
    bias: float
    linear_limit: float = CalibrationSettings.min_linear_limit
    """The log-ratio up to which the regression holds. It is high where few people are similar."""

    @classmethod
    def from_prior(
        cls, correlation: float, cosines: np.ndarray, settings: CalibrationSettings
    ) -> Self:
        """Assume normal components, with the deviation of the random pairs' `cosines` below 0."""
        slope = correlation / (2 * estimate_negative_std(cosines) ** 2)
        return cls(
            correlation,
            slope,
            -slope * correlation * settings.prior_threshold,
            settings.min_linear_limit,
        )

    def compute_log_ratio(
        self, pairs: Similarities, settings: CalibrationSettings, population_size: float = 0
    ) -> np.ndarray:
        """Compute the log-likelihood ratio [E]. Its magnitude grows with the clusters' sizes.

        Both tails are heavier than the regression assumes, because some people wear the same outfit
        and some images are poor. The ratio therefore grows logarithmically in both. A
        `population_size` above `settings.calibrated_population` extends the linear range.
        """
        expected_cosine = self._predict_cosine(pairs, settings)
        gain = (np.arctanh(expected_cosine) / np.arctanh(self.correlation)) ** settings.size_power
        linear = self.slope * self._convert_to_single(pairs, settings) + self.bias
        limit = self.linear_limit + np.log(max(population_size / settings.calibrated_population, 1))
        excess = (linear * gain - limit).clip(0)
        scale = settings.upper_tail_scale
        positive = linear * gain - excess + scale * np.log1p(excess / scale)
        # One occluded image can have any cosine, so the lower tail is heavier for small clusters.
        lower_scale = settings.lower_tail_scale * np.minimum(pairs.first_size, pairs.second_size)
        negative = -gain * lower_scale * np.log1p(-linear.clip(max=0) / lower_scale)
        return np.where(linear > 0, positive, negative)

    def fit(
        self,
        matches: Similarities,
        match_weight: np.ndarray,
        negatives: Similarities,
        negative_weight: np.ndarray,
        person_count: float,
        settings: CalibrationSettings,
    ) -> Self:
        """Take a step of EM, by logistic regression of weighted `matches` against `negatives`."""
        observed = match_weight @ matches.cosine + 1
        predicted = match_weight @ self._predict_cosine(matches, settings) + 1
        correlation = float(np.clip(self.correlation * observed / predicted, 0.05, 0.98))
        updated = replace(self, correlation=correlation)
        positive, negative = (
            updated._convert_to_single(pairs, settings) for pairs in (matches, negatives)
        )
        positive_prior = settings.match_prior * _discretize_normal(correlation, 0.2)
        negative_prior = settings.negative_prior * _discretize_normal(
            0, 1.5 * estimate_negative_std(negative)
        )
        odds = max(1, settings.negatives_per_person * person_count)
        bias, slope = _fit_logistic(
            _build_histogram(positive, match_weight, positive_prior),
            _build_histogram(negative, negative_weight, negative_prior) * odds,
        )
        slope, bias = max(float(slope), 0), float(bias + np.log(odds))
        bias = max(bias, -slope * correlation * settings.max_threshold)
        # The frequency of cosines just below a match's estimates that of indistinguishable people.
        low, high = settings.near_match_range
        near_count = ((negative > low * correlation) & (negative < high * correlation)).sum()
        rarity = float(np.log((len(negative) + 1) / (near_count + 1)))
        linear_limit = max(rarity - settings.tail_margin, settings.min_linear_limit)
        return type(self)(correlation, slope, bias, linear_limit)

    def _predict_cosine(self, pairs: Similarities, settings: CalibrationSettings) -> np.ndarray:
        """Predict the cosine of one person's clusters, by the Spearman-Brown formula."""
        rho = min(self.correlation / settings.max_cosine, 1)
        n, m = pairs.first_size, pairs.second_size
        return self.correlation * np.sqrt(n * m / (1 + (n - 1) * rho) / (1 + (m - 1) * rho))

    def _convert_to_single(self, pairs: Similarities, settings: CalibrationSettings) -> np.ndarray:
        """Scale the cosines to those of single tracks, by Fisher's transformation."""
        ratio = np.arctanh(self.correlation) / np.arctanh(self._predict_cosine(pairs, settings))
        size = np.minimum(pairs.first_size, pairs.second_size)
        ratio **= 1 + settings.large_exponent * size / (size + settings.large_size)
        return np.tanh(np.arctanh(pairs.cosine.clip(-0.999, 0.999)) * ratio)


def estimate_negative_std(cosines: np.ndarray) -> float:
    """Estimate the deviation of two people's cosines from those below 0; 0.15 without any."""
    cosines = cosines[cosines < 0]
    return float(np.sqrt((cosines @ cosines + 5 * 0.15**2) / (len(cosines) + 5)))


def _discretize_normal(mean: float, std: float) -> np.ndarray:
    return softmax(-0.5 * ((COSINES - mean) / std) ** 2)


def _build_histogram(cosines: np.ndarray, weight: np.ndarray, prior: np.ndarray) -> np.ndarray:
    index = np.rint((cosines.clip(-1, 1) + 1) / 2 * (len(COSINES) - 1)).astype(int)
    counts = np.bincount(index, weight, len(COSINES)) + prior
    return counts / counts.sum()


def _fit_logistic(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Fit the bias and the slope to two histograms over `COSINES`, by Newton's method."""
    basis, total = np.stack([np.ones_like(COSINES), COSINES], 1), positive + negative
    coefficients, ridge = np.zeros(2), 1e-7
    for _ in range(20):
        probability = expit(basis @ coefficients)
        hessian = (basis.T * total * probability * (1 - probability)) @ basis + ridge * np.eye(2)
        gradient = basis.T @ (positive - total * probability) - ridge * coefficients
        coefficients += np.linalg.solve(hessian, gradient)
    return coefficients
