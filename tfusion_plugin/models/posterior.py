"""The Gaussians of Σ-net's Fig. 1: each image's posterior and each identity's prior."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tfusion_plugin.losses.gaussian import Gaussian, PredictiveGaussian, gaussian_kl
from tfusion_plugin.models.variance_heads import build_variance_head
from tfusion_plugin.settings import SigmaSettings

MIN_VARIANCE = 1e-4
"""Added to every variance, so that its logarithm is finite even for a tracklet of equal frames."""


class Posterior(nn.Module):
    """Σ-net's head, which computes one Gaussian for each image or tracklet."""

    def __init__(self, channels: int, dimension: int, settings: SigmaSettings) -> None:
        super().__init__()
        self.channels, self.settings = channels, settings
        self.norm = nn.BatchNorm1d(dimension)
        self.head: nn.Module | None = None
        if settings.head not in ("temporal", "none"):
            self.head = build_variance_head(settings.head, channels, dimension)
            if settings.published:
                self.head = nn.Sequential(self.head, nn.BatchNorm1d(dimension))

    def forward(self, maps: Tensor, embeddings: Tensor) -> Gaussian:
        """Compute Gaussians [B, D] from S frames' maps [B, S, C, H, W] and embeddings [B, S, D]."""
        frames = self.normalize_frames(embeddings)
        is_predictive = self.head is not None and not self.settings.published
        if self.head is None:
            is_temporal = self.settings.head == "temporal"
            variance = is_temporal * frames.var(1, correction=0)
        else:
            maps = maps.detach() if is_predictive else maps  # no gradient reaches the backbone
            variance = softplus(self.head(maps.amax(1)).float())
        gaussian_class = PredictiveGaussian if is_predictive else Gaussian
        return gaussian_class(frames.mean(1), variance + MIN_VARIANCE)

    def compute_features(self, gaussian: Gaussian) -> Tensor:
        """Return the matching features: the mean, plus the deviation if `sigma.published`."""
        return gaussian.concatenate_mean_std() if self.settings.published else gaussian.mean

    def normalize_frames(self, embeddings: Tensor) -> Tensor:
        """Apply the batch norm to each frame's embedding [B, S, D], in float32."""
        return self.norm(embeddings.flatten(0, 1).float()).view_as(embeddings)


class ClassPriors(nn.Module):
    """A trainable Gaussian for each training identity, used as the classifier."""

    def __init__(self, class_count: int, dimension: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(0.01 * torch.randn(class_count, dimension))
        self.log_variance = nn.Parameter(torch.zeros(class_count, dimension))

    def forward(self, posterior: Gaussian) -> Tensor:
        """Compute the logits [B, K] of Eq. 4: the negative KL divergence to each prior."""
        return -gaussian_kl(posterior, self.gaussians())

    def gaussians(self) -> Gaussian:
        """Return the priors, shape [K, D]."""
        return Gaussian(self.mean, self.log_variance.exp())
