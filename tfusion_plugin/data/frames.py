"""Parsing and validation of a manifest's box columns, for images that are full frames."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import ExifTags, Image

from tfusion_plugin.data import boxes
from tfusion_plugin.data.foreground import (
    MIN_SAMPLE_COUNT,
    SAMPLE_COUNT,
    Background,
    is_significantly_higher,
    make_thumbnail,
)
from tfusion_plugin.data.images import ListedPath, check_images, read_image
from tfusion_plugin.errors import InputError, format_error_list

MAX_CROP_HEIGHT = 600
"""A portrait image up to this height, with a box mostly outside it, is taken for a crop."""


def read_boxes(
    table: pd.DataFrame, paths: Sequence[ListedPath], is_image: np.ndarray, source: str | Path
) -> np.ndarray | None:
    """Parse the boxes [N, 4] of the rows in the mask `is_image`; other rows get zeros.

    The result is None if no row has a box, or if most images are already crops.
    """
    names = boxes.find_box_columns(table.columns)
    if not (has_box := is_image & table[names].ne("").any(axis=1).to_numpy()).any():
        return None
    cells = table.loc[has_box, names].apply(lambda column: column.str.replace(",", "."))
    numbers = cells.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    box = boxes.convert_to_boxes(np.where(np.abs(numbers) < 2**24, numbers, np.nan), names)
    size = _read_image_sizes([paths[row] for row in np.flatnonzero(has_box).tolist()])
    is_outside = ~(
        boxes.compute_area(boxes.clip_boxes(box, size)) > boxes.compute_area(box) / 2
    ) | boxes.is_empty(box)
    is_small = (size[:, 0] < size[:, 1]) & (size[:, 1] <= MAX_CROP_HEIGHT)
    if np.mean((np.abs(box[:, 2:] - size) <= 2).all(1) | (is_outside & is_small)) > 0.5:
        logging.getLogger(__name__).warning(
            "%s: the images are crops already, so %s are not used.", source, ", ".join(names)
        )
        return None
    if boxes.are_corners(box, size):
        raise InputError(
            f"{source}, line {cells.index[0]} and all others: the boxes seem to be two corners. "
            "Name their columns x1, y1, x2 and y2."
        )
    if names[0] in boxes.AMBIGUOUS_COLUMNS and not np.isnan(box).any():
        rows = table.loc[has_box, ["camera"]].assign(path=np.array(paths)[has_box])
        if boxes.are_centers(box, size) or _do_centers_fit_better(rows, box, size):
            logging.getLogger(__name__).warning(
                "%s: %s and %s are the centres of the boxes, and are read so.", source, *names[:2]
            )
            box = boxes.from_centers(box)
    visible = boxes.clip_boxes(box, size)
    checks = {
        "lacks a number": np.isnan(box).any(1),
        "is empty": boxes.is_empty(box),
        "is outside its image": boxes.is_empty(visible) & ~boxes.is_empty(box),
    }
    if errors := sorted(
        (line, problem) for problem, rows in checks.items() for line in cells.index[rows]
    ):
        lines = format_error_list([f"line {line}: the box {problem}" for line, problem in errors])
        raise InputError(f"{source} has invalid boxes. Give {', '.join(names)} in pixels:{lines}")
    column = np.zeros((len(table), 4), np.float32)
    column[has_box] = box
    return column


def _do_centers_fit_better(rows: pd.DataFrame, box: np.ndarray, size: np.ndarray) -> bool:
    """Test whether `box` [N, 4] fits the foreground better as centres, for the busiest camera."""
    rows = rows.assign(width=size[:, 0], height=size[:, 1]).reset_index(drop=True)
    groups = rows.groupby(["camera", "width", "height"])
    rows = max((group for _, group in groups), key=lambda group: group["path"].nunique())
    paths = rows["path"].unique()
    if len(paths := paths[:: -(-len(paths) // SAMPLE_COUNT)]) < MIN_SAMPLE_COUNT:
        return False
    try:
        thumbnails = [make_thumbnail(np.asarray(read_image(path))) for path in paths]
    except InputError:  # `check_images` reports it later
        return False
    background = Background.from_thumbnails(thumbnails, tuple(size[rows.index[0]]))
    contrasts = []
    for path, thumbnail in zip(paths, thumbnails, strict=True):
        _, is_foreground = background.compute_masks(thumbnail)
        image_boxes = box[rows.index[rows["path"] == path]]
        hypotheses = boxes.from_centers(image_boxes), image_boxes
        contrasts.append([background.measure_contrast(is_foreground, b) for b in hypotheses])
    return is_significantly_higher(*np.transpose(contrasts))


def _read_image_sizes(paths: Sequence[ListedPath]) -> np.ndarray:
    """Read each image's width and height [N, 2] from its header, after EXIF rotation."""
    sizes = {}
    for path in dict.fromkeys(paths):
        try:
            with Image.open(path) as image:
                is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                sizes[path] = image.size[::-1] if is_transposed else image.size
        except OSError, SyntaxError, ValueError, Image.DecompressionBombError:
            check_images(paths)  # lists all unreadable images, not only this one
            raise
    return np.array([sizes[path] for path in paths])
