"""Building a network from its name and loading its initial weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from gdown.exceptions import DownloadError
from torch import nn

from tfusion_plugin.device import Device
from tfusion_plugin.errors import InputError
from tfusion_plugin.host.models.weights import find_imagenet_weights, load_weights
from tfusion_plugin.host.registration import get_model_builder
from tfusion_plugin.models.backbone import Backbone
from tfusion_plugin.models.last_stride import remove_last_stride
from tfusion_plugin.models.neck import add_gem_pooling, add_neck
from tfusion_plugin.models.variants import apply_variant
from tfusion_plugin.settings import SigmaSettings


def build_network(
    name: str,
    classes: int = 1,
    *,
    loss: str = "softmax",
    size: tuple[int, int] = (256, 128),
    pretrained: bool = False,
    weights: str | Path = "",
    new_layers: Collection[str] = (),
    fine_tuning: bool = False,
    last_stride: int = 2,
    neck: bool = False,
    pooling: str = "avg",
    gem_exponent: float = 3.0,
    variant: str = "",
    sigma: SigmaSettings | None = None,
    device: Device = "cpu",
) -> nn.Module:
    """Build a network in eval mode on `device`, and check that it accepts images of `size`.

    Args:
        name: The `model.name`.
        classes: Number of training identities.
        loss: Selects the training outputs, as in `Backbone.set_training_loss`.
        size: Input height and width.
        pretrained: Load ImageNet weights, unless `weights` is given.
        weights: Path of a weights file.
        new_layers: Submodules that `weights` may lack.
        fine_tuning: Accept `weights` that were trained with another last stride.
        last_stride: Stride of a ResNet's last stage, 1 or 2.
        neck: Add a batch-norm neck.
        pooling: "avg" for the backbone's own pooling, or "gem".
        gem_exponent: GeM's initial exponent, unless `weights` has one.
        variant: The library whose version of the backbone to build, or "" for torchreid's.
        sigma: The head of a `sigma_` network.
        device: Receives the network.
    """
    device = torch.device(device)
    options: dict[str, Any] = {"settings": sigma} if name.startswith("sigma_") else {}
    if pretrained and not weights:
        weights = find_imagenet_weights(name)
    try:
        network = get_model_builder(name)(
            num_classes=classes,
            loss="softmax",
            pretrained=pretrained and not weights,
            use_gpu=device.type == "cuda",
            **options,
        )
    except (OSError, DownloadError) as error:
        raise InputError(
            f"Cannot download the ImageNet weights of {name} ({error}). "
            "Pass a file as model.load_weights, or set model.pretrained False."
        ) from error
    apply_variant(network, variant)
    if pooling == "gem":
        add_gem_pooling(network, gem_exponent)
    if neck:
        add_neck(network)
    Backbone(network).set_training_loss(loss)
    if last_stride == 1:
        remove_last_stride(network)
    if weights:
        load_weights(network, weights, new_layers, 0 if fine_tuning else last_stride)
    return check_input_size(network.to(device), name, size)


@torch.no_grad()
def check_input_size(network: nn.Module, name: str, size: tuple[int, int]) -> nn.Module:
    """Return `network` in eval mode, or raise `InputError` if it rejects images of `size`."""
    try:
        network.eval()(torch.zeros(2, 3, *size, device=next(network.parameters()).device))
    except InputError:
        raise
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} cannot take images of {size[0]} x {size[1]} ({error}). "
            "Change data.height and data.width."
        ) from error
    return network
