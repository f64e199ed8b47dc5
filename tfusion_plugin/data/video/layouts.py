"""Inferring the role of each column of a tracks file, from its header or its values."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.boxes import find_box_columns
from tfusion_plugin.errors import InputError

BOX = ["left", "top", "width", "height"]
MOT = ["frame", "id", *BOX, "confidence", "class", "visibility"]
AI_CITY = ["camera", "id", "frame", *BOX]
VERTICES = [f"{axis}{number}" for number in range(1, 5) for axis in "xy"]
ORIENTED = ["frame", "id", *VERTICES, "confidence", "class"]
"""boxmot's and MMOT's lines. A thirteenth column holds the index of the detection."""
HEADER_PATTERNS = {
    "frame": r"frame(_?(index|idx|id|number|num|no))?",
    "id": r"(tracker|track|object|obj|target)_?id",
    "confidence": r"conf(idence)?|score",
    "class": r"class(_?id)?|cls|category_?id",
    "class_name": r"(class|category)_?name|label|category|object_?(type|class)",
    "camera": r"cam(era)?_?id",
    "visibility": r"visibility",
}
SUPPORTED_FORMATS = (
    "Give MOTChallenge's lines (frame,id,left,top,width,height,…), AI City's of 2023 or 2024, "
    'supervision\'s CSV written with custom_data={"frame": index}, or a label directory.'
)


def normalize_header(header: list[str]) -> list[str]:
    """Return the names of `header` in lower case, with underscores between their words."""
    return [re.sub(r"\W+", "_", name.lower()).strip("_") for name in header]


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Return `cells` as floats, with NaN for text. A comma is a decimal mark."""
    if cells.dtype.kind not in "fi":
        cells = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce")
    return cells.astype(float)


def find_named_columns(path: Path, names: list[str]) -> dict[str, int]:
    """Return the index of each role's column.

    Args:
        path: The file, for the error message.
        names: Its normalized header.
    """
    if {*VERTICES} <= {*names}:
        indices = {name: names.index(name) for name in VERTICES}
    else:
        indices = dict(zip(BOX, map(names.index, find_box_columns(names)), strict=True))
    for role, pattern in (*HEADER_PATTERNS.items(), ("id", "id")):
        if matches := [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]:
            indices.setdefault(role, matches[0])
    # Ultralytics' `to_csv` has the class's name beside its number. Elsewhere it is a person's name.
    if "class" in indices and "name" in names:
        indices.setdefault("class_name", names.index("name"))
    if missing_roles := [role for role in ("frame", "id") if role not in indices]:
        raise InputError(
            f"{path}, line 1: no column holds the {missing_roles[0]} of a box. {SUPPORTED_FORMATS}"
        )
    return indices


def find_unnamed_columns(path: Path, cells: pd.DataFrame, separator: str) -> dict[str, int]:
    """Return the index of each role's column in a file without a header.

    Args:
        path: The file, for the error message.
        cells: Its lines, with columns numbered from 0.
        separator: The character between its cells.
    """
    column_count = int(cells.notna().any().sum())
    sample = cells.iloc[:: len(cells) // 1000 + 1].apply(parse_numbers).to_numpy()
    if column_count == 11 and (sample[:, :4] % 1 == 0).all() and (sample[:, 7:10] > 0).all():
        raise InputError(
            f"{path} has the lines of AI City 2025, which are 3D boxes in metres and name no "
            "camera, so no crop can be cut. Give each camera's 2D tracks as MOTChallenge's lines."
        )
    if column_count in (12, 13) and _are_parallelograms(sample[:, 2:10]):
        names = ORIENTED
    elif column_count in (7, 9) and _is_ai_city(cells, separator):
        names = AI_CITY
    else:  # Of ten numbers, the last three are world coordinates.
        names = MOT[: column_count if column_count in (8, 9) else min(column_count, 7)]
    return {name: index for index, name in enumerate(names)}


def _are_parallelograms(vertices: np.ndarray) -> bool:
    """Whether the diagonals of most quadrilaterals [N, 8] bisect each other, within rounding."""
    first, second, third, fourth = np.split(vertices, 4, axis=1)
    return bool(np.mean(np.abs(first + third - second - fourth).max(1) <= 2) > 0.5)


def _is_ai_city(cells: pd.DataFrame, separator: str) -> bool:
    """Return whether headerless lines are in AI City's format rather than MOTChallenge's."""
    # The seventh number is a height in the former, and a confidence in the latter.
    if not parse_numbers(cells[6]).median() > 1 or parse_numbers(cells[2]).mod(1).median() != 0:
        return False
    # Read as MOTChallenge's, these lines would have most ids twice in a frame.
    is_repeated = cells.duplicated([0, 1]) & ~cells.duplicated([0, 1, 2])
    return separator == " " or (is_repeated & (parse_numbers(cells[1]) >= 0)).mean() >= 0.5
