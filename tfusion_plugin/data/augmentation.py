"""torchreid's augmentations, for whole batches on any device.

Each step draws its parameters on the host, so that one seed gives the same augmentations on every
device. Applying a step does not synchronize with the host. Images are [batch, height, width, 3].
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tfusion_plugin.data.preprocessing import Preprocessing, tile_channels

Size = tuple[int, int]
LUMA_WEIGHTS = 0.299, 0.587, 0.114
"""ITU-R 601-2, with which Pillow computes the mean that a contrast change keeps."""


class Step(Protocol):
    """One random transformation."""

    def draw_parameters(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Draw the parameters of `count` images of `size`, shape [count, parameter_count]."""

    def transform_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Transform each image with its row of `parameters`."""


@dataclass(frozen=True)
class Flip:
    """`RandomHorizontalFlip`. Its parameter says whether an image is mirrored."""

    probability: float

    def draw_parameters(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Draw whether each image is mirrored, shape [count, 1]."""
        return rng.random((count, 1)) < self.probability

    def transform_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Mirror the images whose parameter is true."""
        mirrored = images.movedim(3, 1).flip(3).movedim(1, 3)  # the CPU's vectorised case
        return _select_images(parameters[:, 0], mirrored, images)


@dataclass(frozen=True)
class Translation:
    """`Random2DTranslation`. Its parameters are whether it applies, and the crop's top and left."""

    probability: float
    scale: float = 1.125

    def draw_parameters(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Draw each image's flag, top and left, shape [count, 3]."""
        margins = np.subtract(self._enlarge_size(size), size)
        corners = np.round(rng.random((count, 2)) * margins)
        return np.column_stack([rng.random(count) < self.probability, corners]).astype(np.int64)

    def transform_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Enlarge the flagged images by `scale` and crop them back to their size."""
        count, height, width, _ = images.shape
        enlarged = _upsample_pixels(images, self._enlarge_size((height, width)))
        windows = enlarged.flatten(2).unfold(1, height, 1).unfold(2, 3 * width, 3)
        is_applied, top, left = parameters.unbind(1)
        crops = windows[torch.arange(count, device=images.device), top, left]
        return _select_images(is_applied, crops.reshape(images.shape), images)

    def _enlarge_size(self, size: Size) -> Size:
        return round(self.scale * size[0]), round(self.scale * size[1])


@dataclass(frozen=True)
class Jitter:
    """`ColorJitter` of brightness and contrast, each a range of factors, in random order.

    Its parameters are three factors: of the brightness, the contrast, and the brightness again.
    One of the two brightness factors is 1.
    """

    brightness: tuple[float, float]
    contrast: tuple[float, float]

    def draw_parameters(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Draw each image's three factors, shape [count, 3]."""
        brightness, is_first = rng.uniform(*self.brightness, count), rng.random(count) < 0.5
        before, after = np.where(is_first, brightness, 1), np.where(is_first, 1, brightness)
        return np.column_stack([before, rng.uniform(*self.contrast, count), after]).astype("f4")

    def transform_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Apply the three factors in order to images of uint8."""
        before, contrast, after = parameters.T[:, :, None, None]
        # Pillow rounds to bytes after every adjustment.
        rows = (images.flatten(2) * before).clamp_(max=255).round_()
        channel_means = rows.mean(1).unflatten(1, (-1, 3)).mean(1).unbind(1)
        luma = torch.stack([w * mean for w, mean in zip(LUMA_WEIGHTS, channel_means, strict=True)])
        gray = luma.sum(0).round()[:, None, None]
        rows = rows.sub_(gray).mul_(contrast).add_(gray).clamp_(0, 255).round_()
        return rows.mul_(after).clamp_(max=255).round_().byte().view(images.shape)


@dataclass(frozen=True)
class Erasing:
    """`RandomErasing`. Its parameters are a box's top, left, bottom and right; it may be empty."""

    probability: float
    area_range: tuple[float, float]
    min_aspect_ratio: float
    fill: tuple[float, ...]
    max_attempts: int = 100

    def draw_parameters(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Draw each image's box by rejection sampling, shape [count, 4]."""
        extents = np.zeros((count, 2), np.int64)
        pending = np.flatnonzero(rng.random(count) < self.probability)
        for _ in range(self.max_attempts):
            area = rng.uniform(*self.area_range, len(pending)) * size[0] * size[1]
            ratio = rng.uniform(self.min_aspect_ratio, 1 / self.min_aspect_ratio, len(pending))
            candidates = np.sqrt([area * ratio, area / ratio]).round().T
            fits = (candidates < size).all(1)
            extents[pending[fits]], pending = candidates[fits], pending[~fits]
            if not len(pending):
                break
        corners = rng.integers(size - extents, endpoint=True)
        return np.hstack([corners, corners + extents])

    def transform_images(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Overwrite each image's box with `fill`."""
        _, height, width, _ = images.shape
        top, left, bottom, right = parameters.T[:, :, None, None]
        row = torch.arange(height, device=images.device)[:, None]
        column = torch.arange(3 * width, device=images.device) // 3
        mask = ((row >= top) & (row < bottom)) & ((column >= left) & (column < right))
        fill = tile_channels(self.fill, width, images.device)
        return torch.where(mask, fill, images.flatten(2)).view(images.shape)


@dataclass(frozen=True)
class Augmentation:
    """A training transform: steps on bytes, normalisation, then steps on normalised values."""

    preprocessing: Preprocessing
    pixel_steps: tuple[Step, ...] = ()
    value_steps: tuple[Step, ...] = ()

    def draw_parameters(self, count: int, rng: np.random.Generator) -> list[Tensor]:
        """Draw each step's parameters for `count` images, on the CPU, shape [count, …]."""
        steps, size = (*self.pixel_steps, *self.value_steps), self.preprocessing.size
        return [torch.from_numpy(step.draw_parameters(count, size, rng)) for step in steps]

    def transform_images(self, pixels: Tensor, parameters: list[Tensor]) -> Tensor:
        """Compute a network's inputs, shape [batch, 3, height, width].

        Args:
            pixels: Resized images of uint8, shape [batch, height, width, 3].
            parameters: These images' rows of `draw_parameters`, on the device of `pixels`.
        """
        step_parameters = iter(parameters)
        for step in self.pixel_steps:
            pixels = step.transform_images(pixels, next(step_parameters))
        images = self.preprocessing.normalize_pixels(pixels).movedim(1, 3)
        for step in self.value_steps:
            images = step.transform_images(images, next(step_parameters))
        return images.movedim(3, 1)


def _select_images(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` for whole images, which a gather does several times faster on a CPU."""
    count = len(condition)
    index = torch.arange(count, device=condition.device) + count * condition
    return torch.cat([if_false, if_true]).index_select(0, index)


def _upsample_pixels(pixels: Tensor, size: Size) -> Tensor:
    """Bilinear interpolation of bytes, for which only the CPU has a kernel."""
    planes = pixels.movedim(3, 1)
    if pixels.device.type == "cpu":
        return interpolate(planes, size, mode="bilinear").movedim(1, 3)
    return interpolate(planes.float(), size, mode="bilinear").round_().byte().movedim(1, 3)
