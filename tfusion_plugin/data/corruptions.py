"""The query corruptions of Σ-net's robustness protocols (Tables 4 and 6 to 8)."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

ERASING_FILL = 125, 123, 114
"""The grey of torchreid's random erasing."""
ERASING_ASPECT_RANGE = 0.3, 1 / 0.3


def _apply_gaussian_blur(pixels: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (int(size), int(size)), 0)


def _apply_motion_blur(pixels: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    return cv2.blur(pixels, (int(size), 1) if rng.random() < 0.5 else (1, int(size)))


def _reduce_resolution(pixels: np.ndarray, ratio: float, rng: np.random.Generator) -> np.ndarray:
    size = pixels.shape[1::-1]
    return cv2.resize(cv2.resize(pixels, [max(round(ratio * side), 1) for side in size]), size)


def _erase_rectangle(
    pixels: np.ndarray, area_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    height, width = pixels.shape[:2]
    area = area_fraction * height * width
    rows = np.clip(np.sqrt(area * rng.uniform(*ERASING_ASPECT_RANGE)), area / width, height)
    rows, columns = round(rows), round(area / rows)
    top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
    pixels[top : top + rows, left : left + columns] = ERASING_FILL
    return pixels


CorruptionFunction = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
PROTOCOLS: dict[str, tuple[CorruptionFunction, tuple[float, ...]]] = {
    "gaussian_blur": (_apply_gaussian_blur, (3, 5, 7)),
    "motion_blur": (_apply_motion_blur, (5, 10, 15)),
    "low_resolution": (_reduce_resolution, (0.75, 0.5, 0.25)),
    "erasing": (_erase_rectangle, (0.1, 0.2, 0.3, 0.4)),
}
"""Each corruption with the paper's levels: a kernel size, a scale factor or an area fraction."""


@dataclass(frozen=True)
class Corruption:
    """An image transform of `PROTOCOLS`, whose randomness depends only on `seed` and the pixels."""

    protocol: str
    level: float
    seed: int = 0

    def __call__(self, image: Image.Image) -> Image.Image:
        """Return a corrupted copy of an RGB image."""
        rng = np.random.default_rng([self.seed, zlib.crc32(image.tobytes())])
        return Image.fromarray(PROTOCOLS[self.protocol][0](np.array(image), self.level, rng))
