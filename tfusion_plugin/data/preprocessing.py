"""Resizing and normalization of person crops into a network's inputs."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate

from tfusion_plugin.columns import convert_column
from tfusion_plugin.data.boxes import cut_box
from tfusion_plugin.data.images import read_image
from tfusion_plugin.errors import InputError

Crop = np.ndarray | Image.Image | str | os.PathLike[str]
"""RGB bytes [H, W, 3], a PIL image, or an image's path."""


class Preprocessing:
    """torchreid's test transform, with the same result in a third of the time."""

    def __init__(self, size: tuple[int, int], mean: Sequence[float], std: Sequence[float]) -> None:
        self.size = size
        self.mean, self.std = (
            tuple(torch.as_tensor(part).flatten().expand(3).tolist()) for part in (mean, std)
        )

    def __call__(self, crop: Crop) -> Tensor:
        """Convert one crop to an input of shape [3, H, W]."""
        return self.normalize_pixels(resize_crops([crop], self.size))[0]

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert uint8 [B, H, W, 3] to channels-last inputs [B, 3, H, W] on the same device."""
        mean, std = (tile_channels(c, self.size[1], pixels.device) for c in (self.mean, self.std))
        rows = pixels.flatten(2).float().div_(255).sub_(mean).div_(std)
        return rows.view(pixels.shape).movedim(3, 1)


def resize_crops(crops: Sequence[Crop], size: tuple[int, int]) -> Tensor:
    """Decode `crops` and resize them to `size` as Pillow does: uint8 [B, H, W, 3] on the CPU."""
    resized = torch.empty(len(crops), *size, 3, dtype=torch.uint8)
    for image, pixels in zip(resized, [*map(_load_pixels, crops)], strict=True):
        planes = torch.from_numpy(pixels)[None].movedim(3, 1)
        image.copy_(interpolate(planes, size, mode="bilinear", antialias=True)[0].movedim(0, 2))
    return resized


def tile_channels(values: tuple[float, ...], width: int, device: torch.device) -> Tensor:
    """Repeat one value for each channel along an image row, shape [3 * width].

    Broadcasting over a last axis of 3 would defeat the CPU's vector instructions.
    """
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True).repeat(width)


def cut_frame(frame: Crop, boxes: Iterable[ArrayLike]) -> list[np.ndarray | None]:
    """Copy each box out of a frame, as `tfusion extract` does.

    Args:
        frame: RGB bytes [H, W, 3], a PIL image, or an image's path.
        boxes: Left, top, width and height in pixels, shape [box_count, 4]. They may be fractional
            and reach past the frame's edge.

    Returns:
        An RGB crop for each box, or None for a box that covers no pixel of the frame.
    """
    rows = boxes.tolist() if isinstance(boxes, Tensor) else list(boxes)
    array = convert_column("box", rows) if rows else np.empty((0, 4))
    pixels = _load_pixels(frame)
    return [crop.copy() if (crop := cut_box(pixels, box)).size else None for box in array]


def _load_pixels(crop: Any) -> np.ndarray:
    """Convert a `Crop` to an upright RGB array [H, W, 3] of uint8, or raise InputError."""
    if isinstance(crop, str | os.PathLike):
        crop = read_image(os.fspath(crop))
    elif isinstance(crop, Image.Image) and not crop.mode.startswith(("I", "F")):
        crop = ImageOps.exif_transpose(crop) if "exif" in crop.info else crop
        crop = crop if crop.mode == "RGB" else crop.convert("RGBA").convert("RGB")
    pixels = np.array(crop, order="C")
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise InputError(
            f"A crop is {[*pixels.shape]} of {pixels.dtype}, but must be RGB [height, width, 3] of "
            "uint8, and not empty. Pass a list of such arrays, of PIL images or of paths."
        )
    return pixels
