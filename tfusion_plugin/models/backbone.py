"""One interface to every network: torchreid's, timm's or a user's, with any head or wrapper."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tfusion_plugin.errors import InputError
from tfusion_plugin.losses.gaussian import Gaussian
from tfusion_plugin.models.mixins import NetworkMixin
from tfusion_plugin.models.modes import use_eval_mode
from tfusion_plugin.models.onnx_network import OnnxNetwork
from tfusion_plugin.models.pooled import PROBE_SIZES, PooledNetwork, average_pool, get_last_map
from tfusion_plugin.models.posterior import ClassPriors, Posterior

POSTERIOR = "posterior"
"""Name of the submodule that Σ-net adds to a backbone."""
NECK, GEM = "neck", "gem"
"""Names of the submodules that `model.neck` and `model.pooling gem` add."""


@dataclass(frozen=True)
class Backbone:
    """An adapter that gives `network` the interface that torchreid's networks do not share."""

    network: Any

    @classmethod
    def from_network(cls, model: nn.Module) -> Self:
        """Adapt `model`, unwrapping `DataParallel`, `DistributedDataParallel` and `compile`."""
        if isinstance(model, nn.DataParallel | DistributedDataParallel):
            return cls.from_network(model.module)
        compiled = dict(model.named_children()).get("_orig_mod")
        return cls(model) if compiled is None else cls.from_network(compiled)

    @property
    def name(self) -> str:
        """The architecture's name in messages and fingerprints."""
        if isinstance(self.network, PooledNetwork):
            return "sigma_" * self.is_gaussian + self.network.name
        return type(self.network).__name__

    @property
    def is_gaussian(self) -> bool:
        """Whether the network is a Σ-net, which returns a variance and takes whole tracklets."""
        return isinstance(getattr(self.network, POSTERIOR, None), Posterior)

    @property
    def is_onnx(self) -> bool:
        """Whether onnxruntime runs the network."""
        return isinstance(self.network, OnnxNetwork)

    @property
    def is_siamese(self) -> bool:
        """Whether the network has TFusion's verification head."""
        return hasattr(self.network, "verifier")

    @property
    def has_neck(self) -> bool:
        """Whether `add_neck` has put a batch norm before the classifier."""
        return self._has_mixin and isinstance(getattr(self.network, NECK, None), nn.BatchNorm1d)

    @property
    def has_gem(self) -> bool:
        """Whether `add_gem_pooling` has replaced the final average pooling."""
        return self._has_mixin and hasattr(self.network, GEM)

    @property
    def new_layers(self) -> tuple[str, ...]:
        """Names of the added submodules, which are trained whenever the classifier is."""
        return (POSTERIOR,) * self.is_gaussian + (NECK,) * self.has_neck + (GEM,) * self.has_gem

    @property
    def has_one_embedding(self) -> bool:
        """Whether training gives a single embedding. PCB and HACNN give several."""
        return isinstance(getattr(self.network, "classifier", None), nn.Linear | ClassPriors)

    @property
    def has_feature_map(self) -> bool:
        """Whether the last feature map is accessible, which `encode_images` requires."""
        if isinstance(self.network, PooledNetwork) or hasattr(self.network, "featuremaps"):
            return True
        return isinstance(getattr(self.network, "features", None), nn.Module)

    @property
    def pools_feature_map(self) -> bool:
        """Whether the embedding is the pooled feature map, or the result of `fc` on it."""
        if not self.has_feature_map:
            return False
        if isinstance(self.network, PooledNetwork):
            return self.dimension == self.channels
        return self.is_gaussian or self.dimension == self.network.classifier.in_features

    @cached_property
    def channels(self) -> int:
        """The channel count of the last feature map."""
        if self.is_gaussian:
            return self.network.posterior.channels
        if isinstance(self.network, PooledNetwork):
            return self.network.channels
        if self.has_gem:  # `forward` asks, and must not run the backbone a second time
            return self.network.gem.channels
        images = torch.zeros(1, 3, *PROBE_SIZES[0], device=next(self.network.parameters()).device)
        with torch.no_grad(), use_eval_mode(self.network):
            return self._compute_feature_map(images).shape[1]

    @property
    def dimension(self) -> int:
        """The length of the embedding that `encode_images` returns."""
        if isinstance(self.network, PooledNetwork):
            return self.network.dimension
        return self._projection[-1].out_features if self._projection else self.channels

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute feature maps [B, C, h, w] and embeddings [B, D] of `images` [B, 3, H, W]."""
        if isinstance(self.network, PooledNetwork):
            maps, embeddings = self.network.encode_images(images)
            return maps, self.network.get_submodule(GEM)(maps) if self.has_gem else embeddings
        maps = self._compute_feature_map(images)
        pooled = self.network.gem(maps) if self.has_gem else average_pool(maps)
        return maps, self.network.fc(pooled) if self._projection else pooled

    def compute_columns(self, images: Tensor) -> dict[str, Tensor]:
        """Compute a feature file's columns in eval mode: `features` and Σ-net's `variance`."""
        if self.is_onnx:
            return self.network.compute_columns(images)
        if not self.is_gaussian:
            return {"features": self.network(images)}
        gaussian = self.network.gaussian(images)
        is_constant = self.network.posterior.settings.head == "none"
        variance = {} if is_constant else {"variance": gaussian.variance}
        return {"features": self.compute_features(gaussian), **variance}

    def compute_features(self, outputs: Any) -> Tensor:
        """Extract the matching features from training `outputs`: a `Gaussian`, or a tuple."""
        if isinstance(outputs, Gaussian):
            return self.network.posterior.compute_features(outputs)
        return outputs[1]

    def set_training_loss(self, loss: str) -> None:
        """Select the training outputs that `loss` needs. It is a `loss.name`, or "features"."""
        needs_neck_output = self.has_neck and loss in ("features", "siamese")
        if loss == "features":
            if not self.has_one_embedding:
                raise InputError(
                    f"{self.name} has several embeddings, and adaptation needs one. "
                    "Choose another model, such as osnet_x0_25."
                )
            loss = "distribution" if self.is_gaussian else "triplet"
        if loss not in ("softmax", "triplet"):
            prefix = "siamese" if loss == "siamese" else "sigma"
            if not (self.is_siamese if prefix == "siamese" else self.is_gaussian):
                raise InputError(
                    f"The {loss} loss needs a head that {self.name} lacks. "
                    f"Put {prefix}_ before the model's name."
                )
        if needs_neck_output:
            self.network.loss = "features"
        else:
            self.network.loss = "triplet" if loss == "siamese" else loss

    @property
    def _has_mixin(self) -> bool:
        """Distinguishes the plugin's submodules from a user's of the same name."""
        return isinstance(self.network, NetworkMixin)

    def _compute_feature_map(self, images: Tensor) -> Tensor:
        if hasattr(self.network, "featuremaps"):
            return get_last_map(self.network.featuremaps(images))
        return self.network.features(images).relu()  # DenseNet leaves its last ReLU to `forward`

    @cached_property
    def _projection(self) -> list[nn.Linear]:
        """The linear layers of `fc`, if it projects the pooled map. MuDeep's `fc` does not."""
        fc = getattr(self.network, "fc", None) or nn.Identity()
        layers = [layer for layer in fc.modules() if isinstance(layer, nn.Linear)]
        return layers if layers and layers[0].in_features == self.channels else []
