"""`sigma_<backbone>`: a network whose embeddings are Gaussians."""

from typing import Any

from torch import Tensor, nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.mixins import NetworkMixin, add_mixin
from tfusion_plugin.models.posterior import ClassPriors, Posterior
from tfusion_plugin.settings import SigmaSettings


class GaussianNetwork(NetworkMixin):
    """The mixin that `make_gaussian` adds to a backbone's class. It takes images or tracklets.

    In eval mode it returns features [B, D]. In training, the attribute `loss` selects the outputs,
    as in torchreid: logits for "softmax", logits and features for "triplet", and else the
    `Gaussian`.
    """

    class_prefix = "Sigma"
    loss: str
    posterior: Posterior
    classifier: ClassPriors | nn.Linear

    def forward(self, images: Tensor) -> Any:
        """Compute the outputs of the current mode and `loss`."""
        if not (self.training or self.posterior.settings.published):  # the variance is not needed
            return self.posterior.normalize_frames(self._encode_frames(images)[1]).mean(1)
        gaussian = self.gaussian(images)
        features = self.posterior.compute_features(gaussian)
        if not self.training:
            return features
        if self.loss not in ("softmax", "triplet"):
            return gaussian
        has_priors = isinstance(self.classifier, ClassPriors)
        logits = self.classifier(gaussian.prepare_for_priors() if has_priors else gaussian.mean)
        return logits if self.loss == "softmax" else (logits, features)

    def gaussian(self, images: Tensor) -> Gaussian:
        """Compute the posteriors [B, D] of images [B, C, H, W] or tracklets [B, S, C, H, W]."""
        return self.posterior(*self._encode_frames(images))

    def _encode_frames(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute maps [B, S, C, h, w] and embeddings [B, S, D]. An image has S = 1."""
        maps, embeddings = Backbone(self).encode_images(images.flatten(0, -4))
        leading_shape = images.shape[0], -1
        return maps.unflatten(0, leading_shape), embeddings.unflatten(0, leading_shape)


def make_gaussian(
    network: Any, class_count: int, loss: str, settings: SigmaSettings
) -> GaussianNetwork:
    """Turn `network` into a Σ-net in place: add `posterior`, and replace `classifier` by priors.

    Its class is changed instead of wrapped, so every tensor keeps its name and plain weights load.
    """
    backbone = Backbone(network)
    if not backbone.has_feature_map:
        raise InputError(
            f"{backbone.name} does not expose its feature map, which Σ-net reads. "
            "Choose another backbone, such as sigma_resnet50 or sigma_osnet_x1_0."
        )
    channels, dimension = backbone.channels, backbone.dimension
    add_mixin(network, GaussianNetwork)
    network.loss, network.feature_dim = loss, 2 * dimension if settings.published else dimension
    network.posterior = Posterior(channels, dimension, settings)
    network.classifier = (
        ClassPriors(class_count, dimension)
        if settings.priors
        else nn.Linear(dimension, class_count)
    )
    return network.train()
