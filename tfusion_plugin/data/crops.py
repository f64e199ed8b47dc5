"""Reading each sighting's crop: an image file, a box in an image, or a box in a video frame."""

import logging
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from PIL import Image

from tfusion_plugin.data.boxes import cut_box
from tfusion_plugin.data.images import read_image
from tfusion_plugin.data.video.decoding import open_video
from tfusion_plugin.errors import InputError, format_error_list
from tfusion_plugin.sightings import Sightings

Columns = Mapping[str, np.ndarray]
"""The columns of `Sightings`, of which `path`, `frame` and `box` locate a crop."""


def read_crops(sightings: Sightings, rows: ArrayLike) -> list[Image.Image | None]:
    """Read the RGB crops of `rows`, with None for each that can no longer be read.

    Pass all rows in one call, so that each video is decoded once.
    """
    columns = sightings.take(np.asarray(rows, int)).get_columns()
    crops: list[Image.Image | None] = [None] * len(columns["features"])
    for file_rows in (
        _group_rows_by_file(columns, sort_for_reading(columns)) if "path" in columns else ()
    ):
        try:
            for row, crop in zip(file_rows, _cut_from_file(columns, file_rows), strict=True):
                crops[row] = crop
        except InputError:  # moved or deleted since the extraction
            continue
    return crops


def sort_for_reading(columns: Columns) -> np.ndarray:
    """Return the row order that reads each file once, in ascending frame order."""
    file = pd.factorize(columns["path"])[0]
    return np.lexsort((columns.get("frame", file), file))


def cut_crops(columns: Columns, rows: np.ndarray) -> Iterator[Image.Image | None]:
    """Yield the crop of each row, or None for a corrupt frame. Use `sort_for_reading` order."""
    for file_rows in _group_rows_by_file(columns, rows):
        yield from _cut_from_file(columns, file_rows)


def report_corrupt_frames(columns: Columns, is_decoded: np.ndarray) -> None:
    """Log each video's rows and tracks that were not decoded, or raise InputError if none was."""
    if is_decoded.all():
        return
    table = pd.DataFrame({name: columns[name] for name in ("path", "frame", "track")})
    is_track_lost = ~table["track"].isin(table["track"][is_decoded])
    errors = [
        f"{path}: {len(lost_rows)} views from frame {lost_rows['frame'].min()} "
        f"to {lost_rows['frame'].max()}, "
        f"and with them {lost_rows['track'][is_track_lost].nunique()} whole tracks"
        for path, lost_rows in table[~is_decoded].groupby("path")
    ]
    if not is_decoded.any():
        raise InputError(
            f"Every view is in a damaged stretch. Copy these again:{format_error_list(errors)}"
        )
    logging.getLogger(__name__).warning("Damaged frames are left out:%s", format_error_list(errors))


def _group_rows_by_file(columns: Columns, rows: np.ndarray) -> Iterator[list[int]]:
    return (list(file_rows) for _, file_rows in groupby(rows, columns["path"].__getitem__))


def _cut_from_file(columns: Columns, rows: list[int]) -> Iterator[Image.Image | None]:
    path = str(columns["path"][rows[0]])
    boxes = columns["box"][rows] if "box" in columns else np.zeros((len(rows), 4))
    if "frame" not in columns or columns["frame"][rows[0]] < 0:
        image = read_image(path)
        yield from (_cut_crop(np.asarray(image), box) if box.any() else image for box in boxes)
        return
    video, frame_indices = open_video(path), columns["frame"][rows]
    frames, decoded_index, pixels = (
        video.read_frames(frame_indices[frame_indices < len(video)]),
        -1,
        np.empty(0),
    )
    for frame_index, box in zip(frame_indices, boxes, strict=True):
        while decoded_index < frame_index:
            decoded_index, pixels = next(frames, (frame_indices[-1] + 1, pixels))
        yield _cut_crop(pixels, box) if decoded_index == frame_index else None


def _cut_crop(pixels: np.ndarray, box: np.ndarray) -> Image.Image:
    if not (crop := cut_box(pixels, box)).size:
        raise InputError(f"The box {box} is outside its image, which has changed. Extract again.")
    return Image.fromarray(crop.copy())
