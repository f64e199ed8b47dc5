"""Gaussians with diagonal covariance, and the divergences between them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    """A batch of Gaussians with diagonal covariance.

    Attributes:
        mean: Shape [N, D].
        variance: Positive, shape [N, D].
    """

    mean: Tensor
    variance: Tensor

    def concatenate_mean_std(self) -> Tensor:
        """Concatenate the mean and the standard deviation.

        Returns:
            Vectors of shape [N, 2D] whose squared Euclidean distance is Σ-net's Eq. 8.
        """
        return torch.cat([self.mean, self.variance.sqrt()], 1)

    def prepare_for_priors(self) -> Gaussian:
        """Return the Gaussians to compare with the priors, which for this class are `self`."""
        return self


class PredictiveGaussian(Gaussian):
    """A Gaussian whose variance predicts its mean's error. Only `residual_loss` trains it."""

    __slots__ = ()

    def prepare_for_priors(self) -> Gaussian:
        """Replace the variance by 1, the priors' initial one, so that it cannot encode identity.

        Returns:
            Gaussians with the same means, shape [N, D].
        """
        return Gaussian(self.mean, torch.ones_like(self.variance))


def gaussian_kl(posterior: Gaussian, prior: Gaussian) -> Tensor:
    """Compute KL(posterior ‖ prior) for every pair, in float32 (Σ-net, A.2).

    Args:
        posterior: Shape [B, D].
        prior: Shape [K, D].

    Returns:
        The divergences, shape [B, K].
    """
    mean, variance = (part.float() for part in posterior)
    entropy = (variance.log() + 1).sum(1, keepdim=True) / 2
    return _compute_cross_entropy(mean, variance, prior) - entropy


def gaussian_nll(points: Tensor, prior: Gaussian) -> Tensor:
    """Compute −log N(point; prior) for every pair, in float32.

    Args:
        points: Shape [B, D].
        prior: Shape [K, D].

    Returns:
        The negative log-likelihoods, shape [B, K].
    """
    return (
        _compute_cross_entropy(points.float(), 0, prior) + points.shape[1] * math.log(math.tau) / 2
    )


def compute_wasserstein_distances(gaussians: Gaussian) -> Tensor:
    """Compute the squared 2-Wasserstein distance of every pair (Σ-net's Eq. 8).

    Args:
        gaussians: Shape [K, D].

    Returns:
        The distances, shape [K, K].
    """
    points = gaussians.concatenate_mean_std().float()
    points = points - points.mean(0)  # a common offset would cost float32 precision
    with torch.autocast(points.device.type, enabled=False):
        return torch.cdist(points, points).square().fill_diagonal_(0)


def _compute_cross_entropy(mean: Tensor, variance: Tensor | float, prior: Gaussian) -> Tensor:
    """Compute −E log prior(z) for z ~ N(`mean`, `variance`), without the log 2π term."""
    # Expanded into matrix products, because a [B, K, D] tensor takes 400 MB on Market-1501.
    with torch.autocast(mean.device.type, enabled=False):
        prior_mean, precision = prior.mean.float(), 1 / prior.variance.float()
        prior_term = (prior_mean.square() * precision - precision.log()).sum(1)
        return ((mean.square() + variance) @ precision.T + prior_term) / 2 - mean @ (
            prior_mean * precision
        ).T
