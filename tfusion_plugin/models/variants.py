"""The differences between torchreid's backbones and those of reid-strong-baseline and fast-reid.

No tensor reveals them, but weights from those libraries give wrong features without them.
"""

from typing import Any

from torch import nn

from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.posterior import ClassPriors, Posterior
from tfusion_plugin.models.siamese import add_verifier

STRONG_BASELINE, FAST_REID = "strong_baseline", "fast_reid"


def apply_variant(network: Any, variant: str) -> None:
    """Change `network` in place to compute what the library `variant` computes.

    A backbone that is the same in both libraries is left unchanged.
    """
    layers = dict(network.named_children())
    is_resnet = {"relu", "maxpool", "layer4"} <= layers.keys()
    is_osnet = {"conv5", "fc", "global_avgpool"} <= layers.keys()
    has_instance_norm = any(isinstance(layer, nn.InstanceNorm2d) for layer in network.modules())
    if variant == STRONG_BASELINE and is_resnet and not has_instance_norm:
        network.relu = nn.Identity()  # its plain ResNets have no ReLU after the first convolution
    elif variant == FAST_REID and is_resnet:
        network.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)  # torchreid pads by 1
    elif variant == FAST_REID and is_osnet:
        _remove_projection(network)
    else:
        return
    network.variant = variant


def get_variant(network: nn.Module) -> str:
    """Return the variant by which `apply_variant` has changed `network`, or ""."""
    return vars(network).get("variant", "")


def _remove_projection(network: Any) -> None:
    """Remove OSNet's `fc`, and resize the heads from its output to the feature map's channels."""
    backbone = Backbone(network)
    channels, classifier = backbone.channels, network.classifier
    network.feature_dim = network.feature_dim * channels // backbone.dimension
    network.fc = None
    if isinstance(classifier, ClassPriors):
        network.classifier = ClassPriors(len(classifier.mean), channels)
    else:
        network.classifier = nn.Linear(channels, classifier.out_features)
    if backbone.is_gaussian:
        network.posterior = Posterior(channels, channels, network.posterior.settings)
    if backbone.is_siamese:
        add_verifier(network)
