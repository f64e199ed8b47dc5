"""`timm_<name>`: any of timm's models, on images of any size. timm is an optional extra."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tfusion_plugin.models.pooled import PooledNetwork, get_last_map

PREFIX = "timm_"
DYNAMIC_SIZE_OPTIONS: dict[tuple[str, ...], dict[str, bool]] = {
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True, "dynamic_img_pad": True},
    ("swin_transformer",): {"strict_img_size": False},
}
"""The arguments that let each model family take any input size. They change no tensor's shape."""


class TimmNetwork(PooledNetwork):
    """A timm model with timm's own embedding, such as a ViT's class token."""

    body: Any

    def __init__(self, name: str, classes: int, loss: str, pretrained: bool) -> None:
        import timm

        model = name.removeprefix(PREFIX)
        options: dict[str, Any] = {}
        for modules, family_options in DYNAMIC_SIZE_OPTIONS.items():
            options |= family_options if timm.models.is_model_in_modules(model, modules) else {}
        body: Any = timm.create_model(model, pretrained, num_classes=0, **options)
        native_size = tuple(body.pretrained_cfg["input_size"][1:])
        is_fixed = body.pretrained_cfg.get("fixed_input_size") and not options
        self.fixed_size = native_size if is_fixed else None
        super().__init__(name.partition(".")[0], body, classes, loss, [native_size])

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute feature maps [B, C, h, w] and embeddings [B, D]."""
        if self.fixed_size:
            images = interpolate(images, self.fixed_size, mode="bilinear")
        maps = self.body.forward_features(images)
        maps, embeddings = get_last_map(maps), self.body.forward_head(maps, pre_logits=True)
        if maps.ndim == 3:
            patches = maps[:, getattr(self.body, "num_prefix_tokens", 0) :]
            return _reshape_to_grid(patches, *images.shape[2:]), embeddings
        channels_last = getattr(self.body, "output_fmt", "") == "NHWC"
        return maps.movedim(3, 1) if channels_last else maps, embeddings

    def _probe_input(self, sizes: Sequence[tuple[int, int]]) -> Tensor:
        return torch.zeros(1, 3, *sizes[0])


def list_timm_names() -> list[str]:
    """List the `model.name` of every timm architecture and every pretrained `architecture.tag`."""
    import timm

    return [PREFIX + name for name in (*timm.list_models(), *timm.list_pretrained())]


def get_pretrained_normalization(name: str) -> tuple[list[float], list[float]]:
    """Return the mean and std that the weights of `name` expect, or [] twice if not timm's."""
    with suppress(ImportError, RuntimeError):  # building the model reports the error
        if model := re.fullmatch(f"(?:sigma_|siamese_)?{PREFIX}(.+)", name):
            import timm

            if pretrained_config := timm.models.get_pretrained_cfg(model[1]):
                return [*map(float, pretrained_config.mean)], [*map(float, pretrained_config.std)]
    return [], []


def _reshape_to_grid(patches: Tensor, height: int, width: int) -> Tensor:
    """Reshape tokens [B, N, C] to the map [B, C, H, W] nearest to the image's aspect ratio."""
    count, aspect_ratio = int(patches.shape[1]), int(height) / int(width)
    divisors = (rows for rows in range(1, count + 1) if count % rows == 0)
    rows = min(divisors, key=lambda rows: abs(rows - (count * aspect_ratio) ** 0.5))
    return patches.transpose(1, 2).unflatten(2, (rows, count // rows))
