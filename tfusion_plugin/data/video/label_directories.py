"""Directories with one label file for each frame, as Ultralytics and DeepStream write them."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.table import MAX_ROWS, read_text
from tfusion_plugin.data.video.layouts import BOX
from tfusion_plugin.errors import InputError

_FILE_NAME = re.compile(r"(?P<source>.*?)_?(?P<frame>\d{1,15})")
_DEEPSTREAM_SOURCE = re.compile(r"\d\d_\d{3}")
_DEEPSTREAM_LINE = re.compile(r"(?P<label>.*?) ?(?P<id>\d+)? 0\.0 0 0\.0 (?P<numbers>.*)")
_UNTRACKED_ID = 2**64 - 1
_POSE_NUMBER_COUNTS = 4 + 17 * 2, 4 + 17 * 3
"""A box and COCO's keypoints, without or with their visibility."""
_COLUMNS = ["id", *BOX, "confidence", "class"]

type _Box = tuple[float, float, float, float, float, float, float | str]


def read_label_directory(path: Path) -> tuple[pd.DataFrame, bool]:
    """Read every label file of the directory `path`, or of its subdirectory `labels`.

    Returns:
        The boxes, indexed by text such as "3 of door_17.txt", and whether Ultralytics wrote them.
        Its boxes are fractions of the frame, with the video's stem in `source`. DeepStream's are
        pixels, with the stream's number in `camera`.
    """
    directory = path / "labels" if (path / "labels").is_dir() else path
    files = {
        file: match
        for file in sorted(directory.glob("[!.]*.txt"))
        if (match := _FILE_NAME.fullmatch(file.stem))
    }
    if not files and any(directory.iterdir()):
        raise InputError(
            f"{path} is a directory without label files such as door_17.txt (Ultralytics) or "
            "00_000_000017.txt (DeepStream). Name the labels' directory, or the tracker's file."
        )
    is_ultralytics = not all(_DEEPSTREAM_SOURCE.fullmatch(m["source"]) for m in files.values())
    parse_line: Callable[[str], _Box] = _parse_ultralytics if is_ultralytics else _parse_deepstream
    rows = {}
    for file, match in files.items():
        for number, line in enumerate(read_text(file)[0].splitlines(), 1):
            try:
                if line.strip():
                    box = parse_line(line.rstrip())
                    rows[f"{number} of {file.name}"] = match["source"], int(match["frame"]), *box
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}.") from error
        if len(rows) > MAX_ROWS:
            raise InputError(f"{path} exceeds the limit of {MAX_ROWS:,} boxes. Split the video.")
    table = pd.DataFrame(list(rows.values()), list(rows), ["source", "frame", *_COLUMNS])
    sources = sorted({match["source"] for match in files.values()})
    if is_ultralytics:
        table["source"] = pd.Categorical(table["source"], sources)
        # Without an id, a confidence that is rounded to 1 is the last number of its line.
        if (table["confidence"] < 1).any():
            table["id"] = table["id"].mask(table["confidence"].isna(), -1)
    else:
        stream = table.pop("source").astype(str).str[-3:].astype(int)
        table["camera"] = pd.Categorical(stream, sorted({int(name[-3:]) for name in sources}))
    return table.astype(dict.fromkeys(["frame", *_COLUMNS[:-1]], float)), is_ultralytics


def _parse_ultralytics(line: str) -> _Box:
    """Parse `class x_center y_center width height [keypoints…] [confidence] [id]`."""
    try:
        label, *numbers = map(float, line.split())
    except ValueError:
        raise ValueError("expected only numbers, as in Ultralytics' labels") from None
    counts = (count for count in (4, *_POSE_NUMBER_COUNTS) if 0 <= len(numbers) - count <= 2)
    if (count := next(counts, None)) is None:
        raise ValueError(
            f"its {len(numbers) + 1} numbers are not a box. If they are a polygon of a "
            "segmentation or OBB model, track with a detection or pose model"
        )
    (x, y, width, height), trailing_numbers = numbers[:4], numbers[count:]
    has_id = len(trailing_numbers) == 2 or (len(trailing_numbers) == 1 and trailing_numbers[0] >= 1)
    confidence = trailing_numbers[0] if len(trailing_numbers) > has_id else np.nan
    return (
        trailing_numbers[-1] if has_id else -1,
        x - width / 2,
        y - height / 2,
        width,
        height,
        confidence,
        label,
    )


def _parse_deepstream(line: str) -> _Box:
    """Parse `label [id] 0.0 0 0.0 left top right bottom`, 7 other numbers and `[confidence]`."""
    match = _DEEPSTREAM_LINE.fullmatch(line)
    if not match or len(cells := match["numbers"].split()) < 11:
        raise ValueError(
            "expected a complete line of DeepStream's KITTI output. Correct or remove it"
        )
    left, top, right, bottom = map(float, cells[:4])
    confidence = float(cells[11]) if cells[11:] else np.nan
    track_id = int(match["id"] or -1)
    track_id = -1 if track_id == _UNTRACKED_ID else track_id
    # With `useUniqueID`, the upper 32 bits are one random number for the whole stream.
    track_id = track_id if track_id < 0 else track_id % 2**32
    return track_id, left, top, right - left, bottom - top, confidence, match["label"]
