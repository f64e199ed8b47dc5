"""Σ-net's distribution loss (Eq. 4 to 7), and the GM loss that is its limit without variance."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tfusion_plugin.losses.gaussian import Gaussian, PredictiveGaussian, gaussian_kl, gaussian_nll
from tfusion_plugin.losses.residual import residual_loss

KL_WEIGHT_TIMES_DIMENSION = 0.08 * 512
"""The default λ is this value divided by the feature dimension. Eq. 6 sums over the dimensions and
the cross-entropy does not, so this keeps their ratio at the value tuned with 512 dimensions."""


class DistributionTerms(NamedTuple):
    """The unweighted parts of the distribution loss.

    Attributes:
        logits: Negative distances to the priors (Eq. 4), shape [B, K].
        classification: Cross-entropy of the logits (Eq. 5), a scalar.
        fit: Mean distance to the prior of the true identity (Eq. 6), a scalar.
        residual: `residual_loss` of a `PredictiveGaussian`, and None for any other posterior.
    """

    logits: Tensor
    classification: Tensor
    fit: Tensor
    residual: Tensor | None


class DistributionLoss(nn.Module):
    """Σ-net's loss: cross-entropy over −KL to every prior, plus λ times KL to the true prior.

    By default a `sigma_` network returns a `PredictiveGaussian`. Its variance is excluded from
    these two terms and is trained by a third, `residual_loss`.

    Args:
        weight: λ in Eq. 7. None means 40.96 divided by the feature dimension.
        smoothing: Label smoothing of the cross-entropy.

    Attributes:
        soft_labels: If set, a table of shape [K, K] whose rows replace the smoothed labels.

    Examples:
        >>> import torch
        >>> priors = Gaussian(torch.eye(2), torch.ones(2, 2))
        >>> round(DistributionLoss(smoothing=0)(priors, priors, torch.tensor([0, 1])).item(), 3)
        0.313
    """

    def __init__(self, weight: float | None = None, smoothing: float = 0.1) -> None:
        super().__init__()
        self.weight, self.smoothing = weight, smoothing
        self.soft_labels: Tensor | None = None

    def forward(self, posterior: Gaussian, priors: Gaussian, people: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            posterior: One Gaussian per image, shape [B, D].
            priors: One Gaussian per identity, shape [K, D].
            people: Identity labels, shape [B].

        Returns:
            The mean loss, a scalar.
        """
        terms = self.compute_terms(posterior, priors, people)
        loss = terms.classification + self.resolve_weight(priors) * terms.fit
        return loss if terms.residual is None else loss + terms.residual

    def resolve_weight(self, priors: Gaussian) -> float:
        """Determine λ in Eq. 7.

        Args:
            priors: One Gaussian per identity, shape [K, D].

        Returns:
            `weight`, or 40.96 / D if that is None.
        """
        if self.weight is None:
            return KL_WEIGHT_TIMES_DIMENSION / priors.mean.shape[1]
        return self.weight

    def compute_terms(
        self, posterior: Gaussian, priors: Gaussian, people: Tensor
    ) -> DistributionTerms:
        """Compute the parts of the loss separately, for logging.

        Args:
            posterior: One Gaussian per image, shape [B, D].
            priors: One Gaussian per identity, shape [K, D].
            people: Identity labels, shape [B].

        Returns:
            The logits and the unweighted terms.
        """
        residual = None
        if isinstance(posterior, PredictiveGaussian):
            residual = residual_loss(posterior, priors.mean[people])
        distances = self.compute_distances(posterior, priors)
        if self.soft_labels is None:
            classification = cross_entropy(-distances, people, label_smoothing=self.smoothing)
        else:
            classification = cross_entropy(-distances, self.soft_labels[people])
        fit = distances.gather(1, people[:, None]).mean()
        return DistributionTerms(-distances, classification, fit, residual)

    def compute_distances(self, posterior: Gaussian, priors: Gaussian) -> Tensor:
        """Compute the KL divergence of every posterior from every prior.

        Args:
            posterior: One Gaussian per image, shape [B, D].
            priors: One Gaussian per identity, shape [K, D].

        Returns:
            The divergences, shape [B, K].
        """
        return gaussian_kl(posterior.prepare_for_priors(), priors)


class GMLoss(DistributionLoss):
    """The paper's "+prior" loss (Eq. 2), which treats each image as a point without variance.

    Args:
        weight: λ, as in `DistributionLoss`.
        smoothing: Label smoothing of the cross-entropy.
    """

    def compute_distances(self, posterior: Gaussian | Tensor, priors: Gaussian) -> Tensor:
        """Compute the negative log-likelihood of every point under every prior.

        Args:
            posterior: Features, or Gaussians whose means are used, shape [B, D].
            priors: One Gaussian per identity, shape [K, D].

        Returns:
            The negative log-likelihoods, shape [B, K].
        """
        return gaussian_nll(posterior if isinstance(posterior, Tensor) else posterior.mean, priors)
