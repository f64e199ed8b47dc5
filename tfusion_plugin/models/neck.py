"""A batch-norm neck and generalized-mean (GeM) pooling, for any backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.mixins import NetworkMixin, add_mixin
from tfusion_plugin.models.pooled import average_pool

MIN_ACTIVATION = 1e-6
"""GeM clamps its input here, because a fractional power of a negative number is undefined."""
CLASSIFIER_STD = 0.001
"""Initial scale of the classifier behind a neck (Luo et al., 2019)."""


class GeMPooling(nn.Module):
    """The power mean over space (Radenović et al., 2018), with one trainable `exponent`.

    An exponent of 1 is average pooling, and a large one approaches max pooling.
    """

    def __init__(self, channels: int, exponent: float) -> None:
        super().__init__()
        self.channels = channels
        self.exponent = nn.Parameter(torch.tensor([float(exponent)]))

    def forward(self, maps: Tensor) -> Tensor:
        """Pool `maps` [B, C, H, W] to [B, C], in float32 because the powers overflow float16."""
        powers = maps.float().clamp(min=MIN_ACTIVATION).pow(self.exponent)
        return average_pool(powers).pow(1 / self.exponent)


class BatchNormNeck(nn.BatchNorm1d):
    """Batch norm whose bias is not trained, so that features stay centred for cosine distance."""

    def __init__(self, dimension: int) -> None:
        super().__init__(dimension)
        # A frozen parameter would not do: torchreid unfreezes all parameters in every epoch.
        del self.bias
        self.register_buffer("bias", torch.zeros(dimension))


class NeckNetwork(NetworkMixin):
    """The mixin for a network with the submodule `neck`, `gem` or both.

    In eval mode it returns the neck's output [B, D]. In training it returns logits for the loss
    "softmax". For "triplet" it adds the embeddings from before the neck, as in Luo et al. (2019),
    and for "features" those from after it.
    """

    class_prefix = "Neck"
    loss: str
    neck: nn.Module
    classifier: nn.Linear

    def forward(self, images: Tensor) -> Any:
        """Compute the outputs of the current mode and `loss` for `images` [B, 3, H, W]."""
        embeddings = self._compute_embeddings(images)
        features = self.neck(embeddings.float())
        if not self.training:
            return features
        logits = self.classifier(features)
        if self.loss == "softmax":
            return logits
        return logits, embeddings if self.loss == "triplet" else features

    def _compute_embeddings(self, images: Tensor) -> Tensor:
        if (backbone := Backbone(self)).has_gem:
            return backbone.encode_images(images)[1]
        # The backbone returns its embedding if its own flag is off. Its layers keep their mode.
        is_training, self.training = self.training, False
        try:
            return super().forward(images)
        finally:
            self.training = is_training


def add_neck(network: Any) -> nn.Module:
    """Put a batch norm between the embedding and a new classifier without bias, in place.

    A `sigma_` network is returned unchanged, because its mean already has a batch norm.
    """
    backbone = Backbone(network)
    if backbone.is_gaussian or backbone.has_neck:
        return network
    if not backbone.has_one_embedding:
        raise InputError(
            f"{backbone.name} has several embeddings, and model.neck needs one. "
            "Set model.neck False, or choose another model."
        )
    _add_neck_mixin(network)
    dimension, class_count = network.classifier.in_features, network.classifier.out_features
    network.neck = BatchNormNeck(dimension).train(network.training)
    network.classifier = nn.Linear(dimension, class_count, bias=False)
    nn.init.normal_(network.classifier.weight, std=CLASSIFIER_STD)
    return network


def add_gem_pooling(network: Any, exponent: float = 3.0) -> nn.Module:
    """Replace the final average pooling by GeM with the initial `exponent`, in place."""
    backbone = Backbone(network)
    is_supported = backbone.is_gaussian or backbone.has_one_embedding
    if not (is_supported and backbone.pools_feature_map):
        raise InputError(
            f"model.pooling is gem, but the embedding of {backbone.name} is not an accessible "
            "pooled feature map. Set model.pooling avg, or choose a ResNet or an OSNet."
        )
    if not backbone.is_gaussian:
        _add_neck_mixin(network)
    network.gem = GeMPooling(backbone.channels, exponent)
    return network


def _add_neck_mixin(network: nn.Module) -> None:
    if not isinstance(network, NeckNetwork):
        add_mixin(network, NeckNetwork)
        network.neck = nn.Identity()
