"""Rendering of a simulated site as small images whose file names contain the ground truth."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from tfusion_plugin.data.simulator import Site, simulate

WIDTH, HEIGHT = 32, 64
# Left, top, right and bottom of each body part, for a person at the centre of the image.
BODY_PART_BOXES = {
    "trousers": (10, 35, 22, 61),
    "shirt": (8, 14, 24, 35),
    "stripe": (8, 21, 24, 25),
    "bag": (21, 28, 27, 38),
    "head": (12, 3, 20, 13),
}


class DrawnCrop(NamedTuple):
    """The ground truth of one drawn image."""

    person: int
    camera: int
    recording: int
    track: int
    time: float

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Parse the file name that `draw_site` gave the image."""
        person, camera, recording, track, time = path.stem.split("_")
        return cls(int(person), int(camera), int(recording), int(track), float(time))


class Outfit(NamedTuple):
    """The RGB colours of a site, scaled to [0, 1].

    Attributes:
        clothes: Each person's body parts, shape [person_count, part_count, 3].
        backdrop: Each camera's background, shape [camera_count, 3].
        light: Each camera's channel gains, which are about 1, shape [camera_count, 3].
    """

    clothes: np.ndarray
    backdrop: np.ndarray
    light: np.ndarray

    @classmethod
    def from_seed(cls, site: Site, rng: np.random.Generator) -> Self:
        """Draw random colours for the people and cameras of `site`."""
        # Groups of `site.look_alikes` people wear one outfit in slightly different shades.
        outfits = rng.uniform(
            0.1, 0.9, (max(1, site.people // site.look_alikes), len(BODY_PART_BOXES), 3)
        )
        return cls(
            rng.choice(outfits, site.people)
            + rng.normal(0, 0.08, (site.people, len(BODY_PART_BOXES), 3)),
            rng.uniform(0.35, 0.65, (site.cameras, 3)),
            rng.lognormal(0, 0.2 * site.lighting, (site.cameras, 3)),
        )


def draw_site(site: Site, directory: Path) -> None:
    """Create `directory` atomically, with one subdirectory of images for each split."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        for split, crop, image in _draw_images(site):
            path = Path(
                temporary_directory, directory.name, split, "_".join(map(str, crop)) + ".png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
        Path(temporary_directory, directory.name).rename(directory)


def draw_figure(image: Image.Image, clothes: np.ndarray, corner: ArrayLike) -> None:
    """Draw a person in `clothes` [part_count, 3] with the box's top left at `corner` (x, y)."""
    canvas = ImageDraw.Draw(image)
    for box, colour in zip(BODY_PART_BOXES.values(), clothes, strict=True):
        canvas.rounded_rectangle(
            (box + np.tile(corner, 2)).tolist(), radius=2, fill=convert_to_rgb(colour)
        )


def convert_to_rgb(colour: np.ndarray) -> tuple[int, ...]:
    """Convert a colour [3] in [0, 1] to 8-bit channels."""
    return tuple(int(channel) for channel in 255 * colour.clip(0, 1))


def _draw_images(site: Site) -> Iterator[tuple[str, DrawnCrop, Image.Image]]:
    rng = np.random.default_rng(site.seed)
    outfit, columns = Outfit.from_seed(site, rng), simulate(site).get_columns()
    for split, *labels in zip(
        *(columns[n].tolist() for n in ("split", *DrawnCrop._fields)), strict=True
    ):
        crop = DrawnCrop(*labels)
        image = Image.new("RGB", (WIDTH, HEIGHT), convert_to_rgb(outfit.backdrop[crop.camera]))
        draw_figure(image, outfit.clothes[crop.person], rng.integers(-3, 4, 2))
        pixels = np.asarray(image, float)[:, :: rng.choice([1, -1])] * outfit.light[crop.camera]
        pixels *= rng.lognormal(0, 0.08 * site.noise)
        pixels += rng.normal(0, 10 * site.noise, pixels.shape)
        yield split, crop, Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
