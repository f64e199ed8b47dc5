"""Background subtraction, to measure how well boxes fit the moving objects of a fixed camera."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from tfusion_plugin.data.boxes import Size, to_corners

THUMBNAIL_SIDE = 320
"""Pixels. A person who is large enough to be re-identified in a Full HD frame stays visible."""
NOISE_LEVELS = 12
"""In 8-bit intensity levels. Compression and sensor noise change a thumbnail's pixel by less."""
SAMPLE_COUNT = 24
"""The number of frames on which interpretations of the boxes are compared."""
MIN_SAMPLE_COUNT = 6
MIN_T_STATISTIC = 4.0
"""The threshold of a paired t-test. It is high because many hypotheses use the same frames."""
MIN_CONTRAST = 0.2
"""The minimum of `measure_contrast`. A person fills about half of a correct box."""


@dataclass(frozen=True, eq=False)
class Background:
    """The per-pixel median of a camera's frames, as a thumbnail [h, w, 3] of a frame of `size`."""

    pixels: np.ndarray
    size: Size
    has_motion: bool

    @classmethod
    def from_thumbnails(cls, thumbnails: Sequence[np.ndarray], size: Size) -> Self:
        """Estimate the background from `make_thumbnail` of frames of `size` (width, height)."""
        median = np.median(thumbnails, axis=0).astype(np.int16)
        has_motion = any(np.abs(frame - median).max() > NOISE_LEVELS for frame in thumbnails)
        return cls(median, size, has_motion)

    def compute_masks(self, thumbnail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks [h, w]: the changed pixels, and the foreground among them.

        They differ where the whole frame has changed, through lighting or camera motion.
        """
        difference = thumbnail - self.pixels
        is_changed = np.abs(difference).max(2) > NOISE_LEVELS
        distance = np.abs(difference - np.median(difference[::4, ::4], axis=(0, 1))).max(2)
        return is_changed, distance > max(NOISE_LEVELS, 3 * np.median(distance[::4, ::4]))

    def rasterize_boxes(self, box: np.ndarray) -> np.ndarray:
        """Return the mask [h, w] of the union of boxes [N, 4], given in pixels of the frame."""
        mask = np.zeros(self.pixels.shape[:2], bool)
        scale = np.tile(np.divide(mask.shape[::-1], self.size), 2)
        corners = (to_corners(box) * scale).round().clip(0, THUMBNAIL_SIDE).astype(int)
        for left, top, right, bottom in corners:
            mask[top:bottom, left:right] = True
        return mask

    def measure_contrast(self, is_foreground: np.ndarray, box: np.ndarray) -> float:
        """Return the foreground's fraction within boxes [N, 4] minus that around them, -1 to 1."""
        inside = self.rasterize_boxes(box)
        around = (
            self.rasterize_boxes(np.hstack([box[:, :2] - box[:, 2:] / 2, 2 * box[:, 2:]])) & ~inside
        )
        if not inside.any() or not around.any():
            return 0.0
        return float(is_foreground[inside].mean() - is_foreground[around].mean())


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduce an RGB frame [H, W, 3] to at most `THUMBNAIL_SIDE` pixels a side."""
    factor = -(-max(pixels.shape[:2]) // THUMBNAIL_SIDE)
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def is_significantly_higher(contrast: np.ndarray, baseline: np.ndarray) -> bool:
    """Compare two hypotheses' contrasts on the same samples [S]. NaN marks an unreadable frame."""
    gain = (contrast - baseline)[~np.isnan(contrast - baseline)]
    if len(gain) < MIN_SAMPLE_COUNT or np.nanmean(contrast) < MIN_CONTRAST:
        return False
    return bool(gain.mean() * np.sqrt(len(gain)) > MIN_T_STATISTIC * gain.std(ddof=1))
