"""Column conventions and geometry of boxes [N, 4], held as left, top, width and height."""

import re
from collections.abc import Collection

import numpy as np

_CENTERS = (
    "cx cy",
    "xc yc",
    "x_c y_c",
    "x_center y_center",
    "xcenter ycenter",
    "center_x center_y",
    "x_centre y_centre",
    "centre_x centre_y",
)
_COLUMN_SETS = (
    "x y w h",
    "x y width height",
    "left top width height",
    "left top w h",
    "bb_left bb_top bb_width bb_height",
    "bbox_left bbox_top bbox_width bbox_height",
    "bbox_x bbox_y bbox_w bbox_h",
    "bbox_x bbox_y bbox_width bbox_height",
    "x_min y_min x_max y_max",
    "xmin ymin xmax ymax",
    "x1 y1 x2 y2",
    "left top right bottom",
    "x_min y_min width height",
    "xmin ymin width height",
    "x1 y1 w h",
    *(f"{center} {size}" for center in _CENTERS for size in ("w h", "width height")),
)
BOX_COLUMNS = tuple(dict.fromkeys(" ".join(_COLUMN_SETS).split()))
AMBIGUOUS_COLUMNS = "x", "bbox_x"
"""A box that begins with one of these is a corner in COCO's convention, and a centre in YOLO's."""
MIN_CLIPPED_COUNT = 3
MIN_SIDE = 2
"""In pixels. A box with a shorter side is empty, which includes all normalized coordinates."""

Size = tuple[int, int]
"""An image's width and height."""


def find_box_columns(names: Collection[str]) -> list[str]:
    """Return the four of `names` that describe a box, or an empty list."""
    return next((columns for columns in map(str.split, _COLUMN_SETS) if {*columns} <= {*names}), [])


def convert_to_boxes(numbers: np.ndarray, columns: list[str]) -> np.ndarray:
    """Convert values [N, 4] to boxes, by the convention that their `columns` names imply."""
    if " ".join(columns[:2]) in _CENTERS:
        return from_centers(numbers)
    return from_corners(numbers) if re.search("max|2|right", columns[2]) else numbers


def from_corners(corners: np.ndarray) -> np.ndarray:
    """Convert left, top, right and bottom [N, 4] to boxes."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def from_centers(box: np.ndarray) -> np.ndarray:
    """Convert centre x, centre y, width and height [N, 4] to boxes."""
    return np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, 2:]])


def to_corners(box: np.ndarray) -> np.ndarray:
    """Convert boxes [N, 4] to left, top, right and bottom."""
    return np.hstack([box[:, :2], box[:, :2] + box[:, 2:]])


def clip_boxes(box: np.ndarray, size: Size | np.ndarray) -> np.ndarray:
    """Clip boxes [N, 4] to an image `size`, or to one size [N, 2] each."""
    return from_corners(to_corners(box).clip(0, np.tile(size, 2)))


def cut_box(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the part of an image [H, W, …] within a box [4] rounded to integer pixels."""
    left, top, right, bottom = to_corners(box[None])[0].round().clip(0, 2**31).astype(int)
    return pixels[top:bottom, left:right]


def compute_area(box: np.ndarray) -> np.ndarray:
    """Compute the area [N] of each box, which is 0 if a side is negative."""
    return box[:, 2:].clip(0).prod(1)


def compute_intersection_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the intersection area [N] of each box of `first` with the same row of `second`."""
    first_corners, second_corners = to_corners(first), to_corners(second)
    starts, ends = (
        np.maximum(first_corners[:, :2], second_corners[:, :2]),
        np.minimum(first_corners[:, 2:], second_corners[:, 2:]),
    )
    return (ends - starts).clip(0).prod(1)


def is_empty(box: np.ndarray) -> np.ndarray:
    """Return the mask [N] of boxes with a side shorter than `MIN_SIDE`."""
    return box[:, 2:].min(1) < MIN_SIDE


def are_corners(box: np.ndarray, size: Size | np.ndarray) -> bool:
    """Detect whether the width and height columns actually hold right and bottom edges.

    All values then exceed the left and top. Read as edges, they give boxes whose size varies much
    less, or boxes that fit the image where most did not.
    """
    as_corners = from_corners(box)
    if not len(box) or is_empty(as_corners).any():
        return False
    has_lower_size_std = as_corners[:, 2:].std(0).sum() < box[:, 2:].std(0).sum() / 2
    clipped_fractions = [
        np.mean(compute_area(clip_boxes(b, size)) < 0.9 * compute_area(b))
        for b in (box, as_corners)
    ]
    return bool(has_lower_size_std or clipped_fractions[0] - clipped_fractions[1] > 0.5)


def are_centers(box: np.ndarray, size: Size | np.ndarray) -> bool:
    """Detect from the image borders whether the left and top columns actually hold centres.

    Detectors clip boxes to the image. Read as centres, all boxes then lie inside it, and several
    that would cross its right or bottom edge end exactly there.
    """
    corners = to_corners(from_centers(box))
    margin = np.hstack([corners[:, :2], size - corners[:, 2:]])
    is_clipped = (np.abs(margin[:, 2:]) <= 0.5).any(1)
    clipped_count = len(np.unique(box[is_clipped], axis=0))
    # A corner box that leaves the image passes through that position too, but only briefly.
    crossing_count = np.count_nonzero((to_corners(box)[:, 2:] > np.add(size, 1)).any(1))
    return bool(
        (margin >= -1).all() and clipped_count >= max(MIN_CLIPPED_COUNT, crossing_count / 4)
    )
