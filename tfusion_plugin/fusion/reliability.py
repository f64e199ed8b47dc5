"""The reliability of an image's appearance, given the variance that its network reports."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from tfusion_plugin.appearance.pairs import CandidatePairs
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.transit.significance import BLOCK_COUNT, is_significant

EPSILON = 1e-12


@dataclass(frozen=True)
class ReliabilityModel:
    """A similarity s counts as r · s + (1 − r²) · neutral, for the pair's product of weights r.

    That is the log-likelihood ratio if negative pairs scatter about 0, and matches about r times
    their mean similarity. The default gives every image the weight 1.
    """

    exponent: float = 0.0
    """weight = (variance / reference_variance) ** -exponent"""
    reference_variance: float = 1.0
    """The geometric mean of the training variances."""
    neutral_similarity: float = 0.0
    """The similarity that is no evidence either way."""

    @classmethod
    def fit(
        cls,
        variance: np.ndarray,
        pairs: CandidatePairs,
        probability: np.ndarray,
        params: FusionHyperparameters,
    ) -> Self:
        """Regress the similarity of `pairs` on their rows' log `variance` [N].

        Each pair is weighted by its match `probability` [P]. Unless the similarity falls
        significantly with the variance, the default model is returned.
        """
        log_variance = np.log(variance.clip(EPSILON))
        mean_log_variance, total = float(log_variance.mean()), probability.sum() + EPSILON
        uncertainty = log_variance[pairs.first] + log_variance[pairs.second] - 2 * mean_log_variance
        uncertainty = uncertainty - probability @ uncertainty / total
        mean_similarity = float(probability @ pairs.similarity / total)
        decrease = probability * uncertainty * (mean_similarity - pairs.similarity)
        block, threshold = pairs.first * BLOCK_COUNT // len(variance), params.significance_threshold
        if mean_similarity <= 0 or not is_significant(decrease, block, threshold, std_offset=0):
            return cls()
        exponent = float(decrease.sum() / (probability @ uncertainty**2) / mean_similarity)
        neutral_similarity = params.neutral_similarity_fraction * mean_similarity
        return cls(exponent, math.exp(mean_log_variance), neutral_similarity)

    def compute_weights(self, sightings: Sightings, bounds: tuple[float, float]) -> np.ndarray:
        """Compute each sighting's weight [N] within `bounds`. It is 1 without a variance."""
        if not self.exponent or (variance := sightings.compute_uncertainty()) is None:
            return np.ones(len(sightings), np.float32)
        log_weight = -self.exponent * np.log(variance.clip(EPSILON) / self.reference_variance)
        return np.exp(log_weight.clip(*np.log(bounds))).astype(np.float32)


def discount_similarity[Values: (np.ndarray, Tensor)](
    similarity: Values, reliability: Values, neutral_similarity: float
) -> Values:
    """Apply `ReliabilityModel`'s formula, where `reliability` is each pair's product of weights."""
    return reliability * (similarity - neutral_similarity * reliability) + neutral_similarity
