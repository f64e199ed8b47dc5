"""The typical feature distances of matches and of negative pairs, estimated before linking.

A random pair of tracks is a match with any probability from 0 to 1, so the log cosine distances
are a mixture. Self-supervised labels and a prior make that mixture identifiable.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax

LOG_DISTANCES = np.linspace(np.log(0.02), np.log(1.6), 40)
MATCH_FRACTIONS = np.array([0.0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.27, 0.35, 0.5, 0.7, 1.0])
MATCH_FRACTION_PRIOR = np.array([20, 1, 1, 1, 1, 1, 1, 1, 2, 0.5, 3])
NEGATIVE_STDS = 0.12, 0.18, 0.27, 0.4
MATCH_STD_RATIO = 1.4
"""The grid of the negatives' deviations of log distance, and the factor for the matches'."""


@dataclass(frozen=True)
class SeparationSettings:
    """Priors of the mixture. Each is the mean and the standard deviation of a log ratio."""

    ratio_prior: tuple[float, float] = (math.log(2.0), 0.25)
    """Of the distance between two people to that between two tracks of one person."""
    shuffled_prior: tuple[float, float] = (math.log(0.75), 0.4)
    """Of the distance between two people to that between features with shuffled dimensions."""
    drift_prior: tuple[float, float] = (0.1, 0.6)
    """Of one person's distance across tracks to that within a track."""
    max_sample_size: float = 40.0
    """The maximum weight of a sample, in pairs, since the components are only roughly normal."""


class DistanceSample(NamedTuple):
    """The cosine distances of some pairs of tracklets."""

    distance: np.ndarray
    size: float
    """The number of independent pairs that they amount to."""


@dataclass(frozen=True)
class Separation:
    """Typical cosine distances between unit features, as the network gives them."""

    match_distance: float
    negative_distance: float
    match_fraction: float
    """The probability that two random tracks show one person."""

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        drift: np.ndarray,
        random: DistanceSample,
        negative: DistanceSample,
        adjacent: DistanceSample,
        adjacent_match_fraction: float,
        settings: SeparationSettings,
    ) -> Self:
        """Estimate the mixture from its posterior on a grid.

        Args:
            features: A sample of unit features, shape [M, D].
            drift: The distances between distant parts of one track.
            random: Random pairs of tracks.
            negative: Pairs that share a frame.
            adjacent: Pairs that follow each other in time.
            adjacent_match_fraction: The fraction of matches among those, estimated from times.
            settings: The hyperparameters.
        """
        match, other = LOG_DISTANCES[:, None], LOG_DISTANCES[None, :]
        shuffled_distance = max(1 - np.mean(features.sum(1) ** 2) / features.shape[1], 0.02)
        log_prior = _compute_log_normal(other - match, *settings.ratio_prior)
        # A network may be far better than the prior mean, but not much worse.
        is_better = other - match > settings.ratio_prior[0]
        log_prior = np.where(is_better, -np.log1p(-log_prior), log_prior)
        log_prior += _compute_log_normal(
            other - np.log(shuffled_distance), *settings.shuffled_prior
        )
        if (drift > 0).any():
            log_ratio = match - np.log(np.median(drift[drift > 0]))
            log_prior += -1.5 * np.log1p(-_compute_log_normal(log_ratio, *settings.drift_prior))

        mixtures = [
            _compute_log_likelihoods(sample, settings.max_sample_size)
            for sample in (random, adjacent, negative)
        ]
        # Adjacent pairs are at least as likely to match as random ones.
        minimum = np.maximum(MATCH_FRACTIONS, adjacent_match_fraction)
        is_allowed = minimum[:, None] <= MATCH_FRACTIONS
        best = mixtures[1].max(0)
        adjacent_term = np.tensordot(
            is_allowed / is_allowed.sum(1)[:, None], np.exp(mixtures[1] - best), 1
        )
        log_likelihood = mixtures[0] + best + np.log(adjacent_term + 1e-300) + mixtures[2][0]
        log_posterior = log_prior + logsumexp(log_likelihood, 1)
        posterior = softmax(log_posterior + np.log(MATCH_FRACTION_PRIOR)[:, None, None])
        median = posterior.sum((1, 2)).cumsum().searchsorted(0.5)
        weight = posterior[median] / posterior[median].sum()
        near, far = (float(np.exp((weight * value).sum())) for value in (match, other))
        return cls(near, far, float(MATCH_FRACTIONS[median]))

    @property
    def correlation(self) -> float:
        """The cosine of one person's tracks, once the population's mean is subtracted."""
        return max(1 - self.match_distance / self.negative_distance, 0.1)


def _compute_log_likelihoods(sample: DistanceSample, max_size: float) -> np.ndarray:
    """Compute the log-likelihood [match fraction, deviation, match distance, negative distance]."""
    return _tabulate_mixtures() @ _count_distances(sample, max_size)


@cache
def _tabulate_mixtures() -> np.ndarray:
    fractions = MATCH_FRACTIONS[:, None, None, None, None]
    matches, negatives = _tabulate_densities(MATCH_STD_RATIO), _tabulate_densities(1)
    return np.log(fractions * matches[:, :, None] + (1 - fractions) * negatives[:, None, :])


def _tabulate_densities(std_ratio: float) -> np.ndarray:
    """Tabulate P(bin | deviation, location), with heavy tails."""
    scale = std_ratio * np.array(NEGATIVE_STDS)[:, None, None]
    density = (1 + ((LOG_DISTANCES - LOG_DISTANCES[:, None]) / scale) ** 2 / 6) ** -3.5
    return density / density.sum(2, keepdims=True)


def _compute_log_normal(value: np.ndarray, mean: float, std: float) -> np.ndarray:
    return -0.5 * ((value - mean) / std) ** 2


def _count_distances(sample: DistanceSample, max_size: float) -> np.ndarray:
    """Count the distances in the bins of `LOG_DISTANCES`, scaled to the sample's effective size."""
    edges = (LOG_DISTANCES[1:] + LOG_DISTANCES[:-1]) / 2
    counts = np.bincount(np.exp(edges).searchsorted(sample.distance), minlength=len(LOG_DISTANCES))
    return counts * min(sample.size, max_size) / max(len(sample.distance), 1)
