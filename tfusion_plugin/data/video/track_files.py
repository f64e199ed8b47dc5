"""Reading a tracker's output: a text file with or without a header, or a label directory."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.boxes import (
    AMBIGUOUS_COLUMNS,
    convert_to_boxes,
    find_box_columns,
    from_corners,
)
from tfusion_plugin.data.table import TITLE_LINES, read_text
from tfusion_plugin.data.video.classes import select_people
from tfusion_plugin.data.video.label_directories import read_label_directory
from tfusion_plugin.data.video.layouts import (
    BOX,
    MOT,
    SUPPORTED_FORMATS,
    VERTICES,
    find_named_columns,
    find_unnamed_columns,
    normalize_header,
    parse_numbers,
)
from tfusion_plugin.errors import InputError, format_error_list

SEPARATORS = ";\t|, "
"""In the order tried. The comma comes after `;`, as it may be a decimal mark."""
_NUMBER = r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|-?inf)"
_CLASS_COLUMNS = "class_name", "class"


@dataclass(frozen=True, eq=False)
class TrackFile:
    """A tracker's boxes, and the format details needed to write a copy with other ids.

    Attributes:
        path: The tracks file or label directory.
        table: The boxes, indexed by line: `frame`, `id`, `left`, `top`, `width` and `height`, and
            `confidence`, `visibility` and `camera` if the file has them. `id` is -1 for a box that
            is in no track or is not of a selected class.
        first_frame: The number that the file gives to a video's first frame.
        separator: The character between two cells.
        id_column: The index of the id's column.
        may_hold_centers: False if the format or header specifies that `left`, `top` is a corner.
        is_ultralytics: Whether boxes are fractions of the frame, with the video's stem in `source`.
    """

    path: Path
    table: pd.DataFrame
    first_frame: int = 1
    separator: str = ","
    id_column: int = 1
    may_hold_centers: bool = True
    is_ultralytics: bool = False

    @property
    def has_several_cameras(self) -> bool:
        """Whether the file holds the boxes of more than one camera."""
        return "camera" in self.table and len(self._get_distinct_values("camera")) > 1

    def select_video(self, camera: str, video: str) -> pd.DataFrame:
        """Return the lines of one video.

        If the file holds several cameras, the last number in `camera` selects one, or else the
        last number in the video's stem or in the name of its directory.

        Args:
            camera: The manifest's name of the video's camera.
            video: The video's path.
        """
        if self.is_ultralytics:
            return self._select_source(Path(video).stem)
        if not self.has_several_cameras:
            return self.table
        for name in (camera, Path(video).stem, Path(video).parent.name):
            if numbers := re.findall(r"\d{1,15}", name):
                lines = self.table[self.table["camera"] == int(numbers[-1])]
                if len(lines) or name is camera:
                    return lines
        camera_numbers = ", ".join(
            f"{number:g}" for number in self._get_distinct_values("camera")[:20]
        )
        raise InputError(
            f'{self.path} holds the cameras {camera_numbers}, and "{camera}" names none. '
            "End the camera's name in its number."
        )

    def _get_distinct_values(self, name: str) -> list:
        """Return a column's distinct values, including those whose label files are all empty."""
        return self.table[name].astype("category").cat.categories.tolist()

    def _select_source(self, stem: str) -> pd.DataFrame:
        sources = self._get_distinct_values("source")
        if sources == [""]:  # the labels of numbered images
            return self.table
        if stem not in sources:
            raise InputError(
                f"{self.path} has labels of {', '.join(sources[:20])}, but no file named like "
                f"{stem}_1.txt. Keep the video's name as it was tracked, or remove its row if "
                "nobody was detected."
            )
        return self.table[self.table["source"] == stem]


def read_tracks(path: Path, classes: str = "") -> TrackFile:
    """Read a tracker's output, inferring the format from the content, and validate each line.

    Args:
        path: A tracker's file, or a directory with a label file for each frame.
        classes: The classes to keep, separated by `;`. By default, those that mean people.
    """
    tracks = _read_directory(path) if path.is_dir() else _read_file(path)
    table = tracks.table
    _check_numbers(path, table)
    table = table.astype({"frame": np.int64, "id": np.int64})
    if len(table) and (table["id"] < 0).all():
        hint = (
            "Run a tracker on them, as in: trackers track --detections FILE --mot-output TRACKS.txt"
        )
        if path.is_dir():
            hint = "Use Ultralytics' `track` mode, or DeepStream's kitti-track-output-dir."
        raise InputError(
            f"{path}, line {table.index[0]} and all others: the boxes have no ids, so these are "
            f"detections. {hint}"
        )
    first_frame = 0 if (table["frame"] == 0).any() else tracks.first_frame
    return replace(tracks, table=_untrack_non_people(path, table, classes), first_frame=first_frame)


def _read_directory(path: Path) -> TrackFile:
    table, is_ultralytics = read_label_directory(path)
    return TrackFile(
        path, table, int(is_ultralytics), may_hold_centers=False, is_ultralytics=is_ultralytics
    )


def _read_file(path: Path) -> TrackFile:
    text = io.StringIO(read_text(path)[0], newline=None)
    if not text.getvalue().strip():
        return TrackFile(path, pd.DataFrame(columns=MOT[:6], dtype=float))
    line, separator, first_cells = _find_first_line(path, text)
    header = normalize_header(first_cells)
    cells = _read_cells(path, text, line, separator, len(header))
    if box_names := find_box_columns(header):
        cells = cells[cells[0].astype(str).str.lstrip("# ") != str(cells[0].iloc[0]).lstrip("# ")]
        indices = find_named_columns(path, header)
    else:
        indices = find_unnamed_columns(path, cells, separator)
    table = pd.DataFrame(
        {
            name: cells[index] if name in _CLASS_COLUMNS else parse_numbers(cells[index])
            for name, index in indices.items()
        }
    )
    table["id"] = table["id"].mask(cells[indices["id"]].isna(), -1)
    if is_oriented := VERTICES[0] in table:
        vertices = table[VERTICES].to_numpy().reshape(-1, 4, 2)
        table[BOX] = from_corners(np.hstack([vertices.min(1), vertices.max(1)]))
    elif box_names:
        table[BOX] = convert_to_boxes(table[BOX].to_numpy(), box_names)
    # supervision leaves the counting to its user, whose `enumerate` starts at 0.
    first_frame = int("camera" not in table and "x_min" not in header)
    may_hold_centers = not is_oriented and (not box_names or box_names[0] in AMBIGUOUS_COLUMNS)
    return TrackFile(path, table, first_frame, separator, indices["id"], may_hold_centers)


def _find_first_line(path: Path, text: io.StringIO) -> tuple[int, str, list[str]]:
    """Return the number, separator and cells of the header, or without one of the first box."""
    if re.match(r'\s*(\[\s*)?\{\s*"', text.getvalue()):
        raise InputError(
            f"{path} is JSON, like the ground truth of AI City 2025, which is not a supported "
            f"tracks format. {SUPPORTED_FORMATS}"
        )
    for number, line in enumerate(islice(text, TITLE_LINES), 1):
        for separator in () if line.startswith("# ") else SEPARATORS:
            row = next(
                csv.reader([line[:9999].strip()], delimiter=separator, skipinitialspace=True)
            )
            cells = [cell.strip() for cell in row]
            is_box = sum(bool(re.fullmatch(_NUMBER, cell)) for cell in cells[:6]) >= 4
            if is_box and _is_label_line(path, cells):
                raise InputError(
                    f"{path} holds the labels of a single frame. Name its directory in `tracks`."
                )
            if is_box and len(cells) < 6:
                raise InputError(
                    f"{path}, line {number}: there are too few numbers. {SUPPORTED_FORMATS}"
                )
            if is_box or find_box_columns(normalize_header(cells)):
                return number, separator, cells
    raise InputError(f"{path}, line 1: this is not a tracks file. {SUPPORTED_FORMATS}")


def _is_label_line(path: Path, cells: list[str]) -> bool:
    """Whether a line is Ultralytics' or DeepStream's, in a file that is named after its frame."""
    has_fractions = all(re.fullmatch(r"0\.\d+", cell) for cell in cells[1:3])
    return path.stem[-1:].isdigit() and (has_fractions or cells[2:5] == ["0.0", "0", "0.0"])


def _read_cells(
    path: Path, text: io.StringIO, line: int, separator: str, column_count: int
) -> pd.DataFrame:
    """Read from `line` on, by line and by column, without empty lines and comments."""
    text.seek(0)
    try:
        cells = pd.read_csv(
            text,
            sep=r"\s+" if separator == " " else separator,
            names=range(column_count),
            usecols=range(column_count),
            skiprows=line - 1,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"{path} cannot be read ({error}). Check its double quotes.") from error
    cells = cells.set_axis(cells.index + line).dropna(how="all")
    if cells[0].dtype.kind in "fi":
        return cells
    is_comment = cells[0].str.match("#(?![A-Z/0]+[!?]?$)", na=False)  # but not a #VALUE!
    return cells[~is_comment | (cells.index == line)]


def _check_numbers(path: Path, table: pd.DataFrame) -> None:
    is_valid = table[MOT[:6]].abs() < 2**53
    is_valid[["frame", "id"]] &= table[["frame", "id"]].mod(1) == 0
    is_valid["frame"] &= table["frame"] >= 0
    if len(invalid_lines := is_valid[~is_valid.all(axis=1)]):
        errors = [f"line {line}: the {name}" for line, name in invalid_lines.idxmin(axis=1).items()]
        raise InputError(
            f"{path} has missing or invalid numbers. Correct or remove:{format_error_list(errors)}"
        )


def _untrack_non_people(path: Path, table: pd.DataFrame, classes: str) -> pd.DataFrame:
    """Give the id -1 to other classes, and to boxes that ground truth flags as ignored."""
    is_person, is_ground_truth = table["id"].to_numpy() >= 0, False
    if "visibility" in table:
        is_flagged = "confidence" in table and table["confidence"].isin([0, 1]).all()
        if is_ground_truth := is_flagged and table["visibility"].between(0, 1).all():
            is_person &= table.pop("confidence").to_numpy() == 1
        else:  # boxmot has the detection's index there
            del table["visibility"]
    labels = table.loc[is_person, [name for name in _CLASS_COLUMNS if name in table]]
    is_person[is_person] = select_people(path, labels, classes, is_ground_truth)
    return table.assign(id=table["id"].where(is_person, -1))
