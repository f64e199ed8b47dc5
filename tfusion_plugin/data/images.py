"""Decoding of images to upright 8-bit RGB, and validation of image files before extraction."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from tfusion_plugin.errors import InputError, format_error_list

MAX_PIXELS = 40_000_000
"""The largest accepted image, which is larger than an 8K frame."""
WHITE_LEVELS = 1, 255, 65535
"""The value of white in float, 8-bit and 16-bit photographs."""
MIN_RANGE_FRACTION = 0.25
"""A photograph spans at least this fraction of the range from black to white."""
CLIPPED_FRACTION = 0.001
"""The fraction of pixels that contrast stretching clips at each end, to ignore dead pixels."""
FILE_MARKERS = (b"\xff\xd8\xff", b"\xff\xd9"), (b"\x89PNG", b"IEND\xaeB`\x82")
"""The first and last bytes of a JPEG file and of a PNG file."""


class ListedPath(str):
    """A path with its manifest row and line, for which torchreid's records have no field."""

    __slots__ = "line", "row"
    row: int
    line: int

    @classmethod
    def from_row(cls, path: str, row: int, line: int) -> Self:
        """Attach a row index and a CSV line number to `path`."""
        listed = cls(path)
        listed.row, listed.line = row, line
        return listed


def read_image(path: str | Path, draft: bool = False) -> Image.Image:
    """Decode an image to upright 8-bit RGB, or raise an InputError that names the file.

    Transparency is dropped, as in torchreid. With `draft`, a JPEG is read to its end but decoded at
    an eighth of its size.
    """
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"the limit is {MAX_PIXELS:,} pixels")
            if draft:
                image.draft(None, (1, 1))
            if _has_16_bit_colour(image):
                return _convert_to_8_bit(_read_16_bit_colour(path))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):
                return _convert_to_8_bit(np.asarray(image)).convert("RGB")
            return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    except UnidentifiedImageError as error:
        raise InputError(f"{path} (it is no image, or has an unsupported format)") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} ({getattr(error, 'strerror', None) or error})") from error


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    """Detect multi-channel 16-bit images, of which Pillow would keep only the high bytes."""
    raw_modes = (str(tile[3]) for tile in image.tile if image.format in ("PNG", "TIFF"))
    return len(image.getbands()) > 1 and any(";16" in raw_mode for raw_mode in raw_modes)


def _read_16_bit_colour(path: str | Path) -> np.ndarray:
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError("its 16-bit colours cannot be decoded")
    return pixels[..., ::-1]


def _convert_to_8_bit(pixels: np.ndarray) -> Image.Image:
    """Scale a photograph by its white level, and stretch sensor values such as temperatures."""
    if not np.isfinite(pixels := pixels.astype(np.float64)).all():
        raise ValueError("some of its pixels are NaN or infinite")
    low, high = np.quantile(pixels, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION])
    for white in WHITE_LEVELS:
        if low >= 0 and high <= white and high - low >= MIN_RANGE_FRACTION * white:
            low, high = 0, white
            break
    intensities = np.clip((pixels - low) / (high - low or 1), 0, 1)
    return Image.fromarray(np.round(255 * intensities).astype(np.uint8))


def check_images(paths: Iterable[str], quick: bool = False) -> None:
    """Decode all files and list the failures. `quick` skips an untruncated JPEG or PNG."""
    paths = filterfalse(_is_complete_file, paths) if quick else paths
    if errors := list(find_image_errors(paths).values()):
        raise InputError(
            f"Cannot read {len(errors)} of the images. "
            f"Replace or remove:{format_error_list(errors)}"
        )


@contextmanager
def report_unreadable_images(paths: Iterable[str]) -> Iterator[None]:
    """On an InputError in the block, check all `paths` and list every unreadable image."""
    try:
        yield
    except InputError:
        check_images(paths)
        raise


def _is_complete_file(path: str) -> bool:
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
        start = file.read(8)
        file.seek(-8, os.SEEK_END)
        end = file.read()
        return any(start.startswith(first) and end.endswith(last) for first, last in FILE_MARKERS)
    return False


def find_image_errors[PathType: str](paths: Iterable[PathType]) -> dict[PathType, str]:
    """Map each path that cannot be decoded to its error message."""
    errors = {}
    for path in tqdm(dict.fromkeys(paths), "Checking images", leave=False, disable=None):
        try:
            read_image(path, draft=True)
        except InputError as error:
            prefix = f"line {path.line}: " if isinstance(path, ListedPath) else ""
            errors[path] = f"{prefix}{error}"
    return errors
