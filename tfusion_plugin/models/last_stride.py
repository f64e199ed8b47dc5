"""Stride 1 in a ResNet's last stage, which doubles the map's resolution and changes no tensor."""

from torch import nn

from tfusion_plugin.errors import InputError
from tfusion_plugin.models.backbone import Backbone


def remove_last_stride(network: nn.Module) -> None:
    """Set the stride of the last stage of `network` to 1. It must be a ResNet."""
    layers = _get_strided_layers(network)
    if not layers or not all(isinstance(layer, nn.Conv2d) for layer in layers):
        raise InputError(
            "model.last_stride is for ResNets that downsample by convolution, and "
            f"{Backbone(network).name} is not one. Set model.last_stride 2."
        )
    for layer in layers:
        layer.stride = (1, 1)


def has_changed_last_stride(network: nn.Module) -> bool:
    """Return whether the last stride is 1 in a network that torchreid builds with stride 2."""
    # PCB and the fc512 models are built with stride 1.
    has_native_stride_1 = hasattr(network, "parts") or isinstance(
        getattr(network, "fc", None), nn.Sequential
    )
    strides = {layer.stride for layer in _get_strided_layers(network)}
    return strides == {(1, 1)} and not has_native_stride_1


def _get_strided_layers(network: nn.Module) -> list[nn.Conv2d | nn.AvgPool2d]:
    """Return the convolutions and average pools in the first block of `layer4`."""
    layers = dict(network.named_modules())
    block = layers.get("layer4.0", layers.get("body.layer4.0", nn.Identity()))
    return [layer for layer in block.modules() if isinstance(layer, nn.Conv2d | nn.AvgPool2d)]
