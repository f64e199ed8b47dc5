"""The loss that trains a variance to predict the squared error of its mean."""

from torch import Tensor
from torch.nn.functional import normalize

from tfusion_plugin.losses.gaussian import Gaussian


def residual_loss(posterior: Gaussian, centres: Tensor) -> Tensor:
    """Compute the negative log-likelihood of each identity's centroid under the posterior.

    The loss is minimal where the variance equals the expected squared error. Images are compared by
    cosine, so the error is measured between directions, scaled to a mean square of 1 per dimension.
    Only the variance receives a gradient.

    Args:
        posterior: One Gaussian per image, shape [B, D].
        centres: The centroid of each image's identity, shape [B, D].

    Returns:
        The mean over images and dimensions, a scalar.
    """
    mean, variance = (part.float() for part in posterior)
    error = mean.shape[1] * (normalize(mean) - normalize(centres)).square().detach()
    return (error / variance + variance.log()).mean() / 2
