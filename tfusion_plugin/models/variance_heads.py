"""Heads that map a feature map [B, C, H, W] to a variance [B, D] before its softplus."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

REDUCTION = 4
DROPOUT = 0.5


class UncertaintyFusion(nn.Module):
    """Fig. 2b: the four products of two maps' local minima and maxima, reduced to one map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(
            nn.Dropout2d(DROPOUT), *_build_projection(4 * channels, channels)
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Fuse two maps [B, C, H, W] into one with half their height and width."""
        first_extrema, second_extrema = _pool_extrema(first), _pool_extrema(second)
        return self.reduce(
            torch.cat([a * b for a in first_extrema for b in second_extrema], 1)
        ).relu()


class SigmaNet(nn.Module):
    """Fig. 2a: a first-order shortcut plus a second-order branch.

    Without `fusion`, the two maps are simply multiplied: the bilinear model of Table 5.
    """

    def __init__(self, channels: int, dimension: int, fusion: bool = True) -> None:
        super().__init__()
        hidden_channels = channels // REDUCTION
        self.branches = nn.Sequential(*_build_projection(channels, 2 * hidden_channels), nn.Tanh())
        self.fuse = UncertaintyFusion(hidden_channels) if fusion else torch.mul
        self.second_order = _build_output_layer(hidden_channels, dimension)
        self.first_order = _build_output_layer(
            channels, dimension
        )  # a 1x1 convolution commutes with pooling

    def forward(self, maps: Tensor) -> Tensor:
        """Compute the variance [B, D], before its softplus, from `maps` [B, C, H, W]."""
        fused = self.fuse(*self.branches(maps).chunk(2, 1))
        return self.first_order(maps.mean((2, 3))) + self.second_order(fused.mean((2, 3)))


def build_variance_head(name: str, channels: int, dimension: int) -> nn.Module:
    """Build the head `name`: "sigma", "bilinear", "mlp" or the single layer "distnet"."""
    if name in ("sigma", "bilinear"):
        return SigmaNet(channels, dimension, fusion=name == "sigma")
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    if name == "distnet":
        return nn.Sequential(*pooling, _build_output_layer(channels, dimension))
    hidden_channels = channels // REDUCTION
    hidden = (
        nn.Linear(channels, hidden_channels, bias=False),
        nn.BatchNorm1d(hidden_channels),
        nn.ReLU(),
    )
    return nn.Sequential(*pooling, *hidden, _build_output_layer(hidden_channels, dimension))


def _pool_extrema(maps: Tensor) -> tuple[Tensor, Tensor]:
    return -max_pool2d(-maps, 3, 2, 1), max_pool2d(maps, 3, 2, 1)


def _build_projection(channels: int, out_channels: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)


def _build_output_layer(channels: int, dimension: int) -> nn.Linear:
    """Build a zero-initialized layer, so that an untrained head gives a constant variance."""
    layer = nn.Linear(channels, dimension)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
