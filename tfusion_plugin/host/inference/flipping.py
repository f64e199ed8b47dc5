"""Flip averaging: the mean of a network's outputs for an image and for its mirror image."""

from collections.abc import Callable

from torch import Tensor

from tfusion_plugin.host.inference.precision import FastPath
from tfusion_plugin.host.inference.runtime import Columns

FINGERPRINT_SUFFIX = "-flip"
"""Keeps averaged features from being compared with the plain features of the same network."""


def embed_images(
    embed: Callable[[Tensor], Columns], images: Tensor, fast_path: FastPath, flip: bool
) -> Columns:
    """Call `embed` on `images` [..., C, H, W] and, if `flip`, average with the mirror images."""
    images = fast_path.move_to_device(images)
    columns = embed(images)
    if not flip:
        return columns
    mirrored = embed(fast_path.move_to_device(images.flip(-1)))
    return {name: (rows.float() + mirrored[name].float()) / 2 for name, rows in columns.items()}
