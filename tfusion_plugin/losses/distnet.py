"""The loss of DistributionNet (Yu et al., 2019), which Σ-net is compared with."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tfusion_plugin.losses.gaussian import Gaussian

SAMPLE_WEIGHT = 0.1
ENTROPY_WEIGHT = 0.001
MAX_REWARDED_STD = 5.0
"""Entropy is rewarded up to that of this standard deviation in every dimension."""


class DistNetLoss(nn.Module):
    """Cross-entropy of the mean and of one sample, plus a hinge that rewards entropy.

    Args:
        smoothing: Label smoothing of both cross-entropies.
    """

    def __init__(self, smoothing: float = 0.1) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(
        self, posterior: Gaussian, classifier: Callable[[Tensor], Tensor], people: Tensor
    ) -> Tensor:
        """Compute the loss of a batch.

        Args:
            posterior: One Gaussian per image, shape [B, D].
            classifier: Maps features [B, D] to logits [B, K].
            people: Identity labels, shape [B].

        Returns:
            The mean loss, a scalar.
        """
        mean, std = posterior.mean, posterior.variance.sqrt()
        mean_loss, sample_loss = (
            cross_entropy(classifier(features), people, label_smoothing=self.smoothing)
            for features in (mean, mean + std * torch.randn_like(mean))
        )
        entropy_deficit = (math.log(MAX_REWARDED_STD) - std.log().mean(1)).relu().mean()
        return mean_loss + SAMPLE_WEIGHT * sample_loss + ENTROPY_WEIGHT * entropy_deficit
