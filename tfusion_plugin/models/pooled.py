"""Turning any module that returns a feature map into a network with torchreid's conventions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from tfusion_plugin.errors import InputError

PROBE_SIZES = (256, 128), (224, 224), (384, 128), (384, 192), (256, 256), (128, 64), (64, 32)
"""Input sizes to try in order. Only a forward pass reveals a map's channel count."""
MIN_CHANNEL_COUNT = 8
"""A shorter last axis is not channels, but the width of a map that is pooled into stripes."""


class PooledNetwork(nn.Module):
    """A network whose embedding is the spatial mean of the feature map that `body` returns.

    In eval mode it returns embeddings [B, D]. In training it returns logits for the loss "softmax",
    and logits and embeddings for "triplet".
    """

    def __init__(
        self,
        name: str,
        body: nn.Module,
        classes: int,
        loss: str,
        sizes: Sequence[tuple[int, int]] = PROBE_SIZES,
    ) -> None:
        super().__init__()
        if loss not in ("softmax", "triplet"):
            raise InputError(f"{name} has no loss {loss}. Build sigma_{name} or siamese_{name}.")
        self.name, self.body, self.loss = name, body, loss
        with torch.no_grad():
            maps, embeddings = self.eval().encode_images(self._probe_input(sizes))
        self.channels = maps.shape[1]
        self.dimension = self.feature_dim = embeddings.shape[1]
        self.classifier = nn.Linear(self.dimension, classes)
        self.train()

    def forward(self, images: Tensor) -> Any:
        """Compute the outputs of the current mode and `loss` for `images` [B, 3, H, W]."""
        embeddings = self.encode_images(images)[1]
        if not self.training:
            return embeddings
        logits = self.classifier(embeddings)
        return logits if self.loss == "softmax" else (logits, embeddings)

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute feature maps [B, C, h, w] and embeddings [B, D]."""
        maps = get_last_map(self.body(images))
        maps = maps.movedim(3, 1) if self.channels_last else maps
        return maps, average_pool(maps)

    def _probe_input(self, sizes: Sequence[tuple[int, int]]) -> Tensor:
        """Return an input of the first of `sizes` that `body` accepts, and detect its layout."""
        device, failures = next(self.body.parameters(), torch.empty(0)).device, []
        for size in sizes:
            images = torch.zeros(1, 3, *size, device=device)
            try:
                maps = get_last_map(self.body(images))
            except (AssertionError, RuntimeError, ValueError) as error:
                failures.append(error)
                continue
            if not (isinstance(maps, Tensor) and maps.ndim == 4):
                actual = list(maps.shape) if isinstance(maps, Tensor) else type(maps).__name__
                raise InputError(
                    f"{self.name} gives {actual}, but must give a feature map [B, C, H, W]. "
                    "Leave out its pooling and head, or lay its tokens out on their grid."
                )
            self.channels_last = _has_channels_last(maps, size)
            return images
        raise InputError(
            f"{self.name} cannot take images of {sizes[0][0]} x {sizes[0][1]} ({failures[0]}). "
            "Give register_backbone its size=(height, width)."
        ) from failures[0]


def get_last_map(maps: Any) -> Any:
    """Return the last of a list of per-stage feature maps, or a single map unchanged."""
    return maps[-1] if isinstance(maps, tuple | list) else maps


def average_pool(maps: Tensor) -> Tensor:
    """Average `maps` [B, C, H, W] over space, giving [B, C]."""
    return adaptive_avg_pool2d(maps, 1).flatten(1)  # its gradient stays channels-last


def _has_channels_last(maps: Tensor, size: tuple[int, int]) -> bool:
    """Detect a [B, H, W, C] map, such as Swin's, by which axes match the image's aspect ratio."""
    channels_first_error, channels_last_error = (
        abs(math.log(height / width * size[1] / size[0]))
        for height, width in (maps.shape[2:], maps.shape[1:3])
    )
    return channels_last_error < channels_first_error and maps.shape[3] >= MIN_CHANNEL_COUNT
