"""Hubness correction: a common outfit resembles many people, so its cosines count for less."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.retrieval.topk import select_largest


@dataclass(frozen=True)
class HubnessSettings:
    """Hyperparameters of the hubness correction."""

    cohort_size: int = 768
    """The maximum number of people in a cohort, which bounds the cost."""
    neighbour_count: int = 10
    """A vector's hubness is its mean cosine to this many nearest people of the cohort."""
    cohort_prior: float = 30.0
    """The cohort size at which the correction has half its weight, since a small cohort is
    noisy."""


DEFAULT_HUBNESS = HubnessSettings()


@dataclass(frozen=True, eq=False)
class Cohort:
    """People against whom a vector is measured, as in adaptive score normalisation."""

    means: np.ndarray
    """[K, D], of unit length."""
    mean_hubness: float = 0.0

    @classmethod
    def fit(
        cls,
        means: np.ndarray,
        vectors: np.ndarray,
        rng: np.random.Generator,
        settings: HubnessSettings = DEFAULT_HUBNESS,
    ) -> Self:
        """Draw a cohort from people's `means` [P, D], centred on their tracklets' `vectors`."""
        means, vectors = (
            rows[rng.permutation(len(rows))[: settings.cohort_size]] for rows in (means, vectors)
        )
        return cls(means, float(cls(means).compute_hubness(vectors, settings).mean()))

    def compute_hubness(
        self, vectors: np.ndarray, settings: HubnessSettings = DEFAULT_HUBNESS
    ) -> np.ndarray:
        """Compute the hubness [G] of unit `vectors`, without each one's nearest (own) person."""
        if len(self.means) <= settings.neighbour_count:
            return np.zeros(len(vectors), np.float32)
        cosine = compute_inner_products(torch.from_numpy(vectors), torch.from_numpy(self.means))
        nearest = select_largest(cosine, settings.neighbour_count + 1)[0].numpy()
        weight = len(self.means) / (len(self.means) + settings.cohort_prior)
        hubness = weight * (nearest.sum(1) - nearest.max(1)) / settings.neighbour_count
        return hubness - self.mean_hubness


EMPTY_COHORT = Cohort(np.empty((0, 0), np.float32))
