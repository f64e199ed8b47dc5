"""Reading and validation of a manifest: a list of images and videos with cameras and times."""

import os
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.columns import MISSING_LABEL_PATTERN, SPLITS, find_missing_labels
from tfusion_plugin.data.boxes import BOX_COLUMNS
from tfusion_plugin.data.frames import read_boxes
from tfusion_plugin.data.images import ListedPath, find_image_errors
from tfusion_plugin.data.names import MARKET_NAME
from tfusion_plugin.data.table import read_table
from tfusion_plugin.data.timestamps import UNKNOWN, has_zones, infer_time_zone, parse_timestamps
from tfusion_plugin.data.video.decoding import MAX_FRAMES
from tfusion_plugin.data.video.layouts import parse_numbers
from tfusion_plugin.data.video.rows import expand_video_rows
from tfusion_plugin.data.video.sequences import INFO_NAME, find_sequence_info
from tfusion_plugin.errors import InputError, format_error_list
from tfusion_plugin.sightings import check_cameras

REQUIRED_COLUMNS = "path", "camera", "time"
OPTIONAL_COLUMNS = (
    "recording",
    "track",
    "person",
    "split",
    "tracks",
    "stride",
    "classes",
    *BOX_COLUMNS,
)
MAX_PRECHECKED_IMAGES = 10_000
"""An invalid manifest has up to this many images decoded, so that one message lists all errors."""
MARKET_DIRECTORIES = {
    "bounding_box_train": "train",
    "query": "query",
    "bounding_box_test": "gallery",
}
IMAGE_SUFFIXES = ".jpg", ".jpeg", ".png", ".bmp", ".webp"
VIDEO_SUFFIXES = ".mp4", ".mov", ".mkv", ".avi", ".webm", ".ts", ".h264", ".hevc", ".dav"


@dataclass(frozen=True, eq=False)
class Manifest:
    """A validated manifest, with one row per image and one per sampled frame of a video's track.

    Attributes:
        columns: The keyword arguments of `Sightings`, except `features`; each has N rows.
        paths: Each row's absolute path, with its row index and its line in the CSV file.
        zoned: Whether the date-times had time zones.
        time_zone: Their commonest UTC offset, or None.
    """

    columns: dict[str, np.ndarray]
    paths: list[ListedPath]
    zoned: bool
    time_zone: str | None = None

    def get_image_paths(self) -> list[ListedPath]:
        """Return the paths of the rows that are images, not video frames."""
        frame = self.columns.get("frame", np.full(len(self.paths), -1))
        return [self.paths[row] for row in np.flatnonzero(frame < 0)]


def read_manifest(source: str | Path, date_format: str = "") -> Manifest:
    """Read and validate a CSV file, a MOTChallenge sequence or a Market-style directory."""
    source = Path(source).expanduser()
    if info_path := find_sequence_info(source):
        return parse_manifest(_make_sequence_table(info_path), info_path.parent, source)
    if source.is_dir():
        return parse_manifest(_make_market_table(source), source, source)
    return parse_manifest(
        read_table(source, REQUIRED_COLUMNS, OPTIONAL_COLUMNS), source.parent, source, date_format
    )


def parse_manifest(
    table: pd.DataFrame, directory: Path, source: str | Path, date_format: str = ""
) -> Manifest:
    """Validate a manifest's table and convert it to columns.

    Args:
        table: Text cells, indexed by line number.
        directory: The base of relative paths.
        source: The manifest's name in error messages.
        date_format: The `strptime` format of the `time` column. If empty, it is inferred.
    """
    try:
        time = parse_timestamps(table["time"], date_format)
    except InputError as error:
        raise InputError(f"{source}, {error}") from error
    root = str(directory.absolute())
    paths = [
        ListedPath.from_row(resolve_path(root, cell), row, line)
        for row, (line, cell) in enumerate(zip(table.index.tolist(), table["path"], strict=True))
    ]
    if not any(map(os.path.exists, paths)):
        first = table["path"].iloc[0][:200]
        raise InputError(
            f'{source}: none of its files is there. Paths are relative to {root}, so "{first}" '
            f"(line {paths[0].line}) is no file. Make them relative to it, or absolute."
        )
    table = table.assign(camera=table["camera"].str.replace("\xa0", " "))
    if "split" in table:
        table = table.assign(split=table["split"].str.lower())
    track_cells = table["tracks"] if "tracks" in table else [""] * len(table)
    tracks = np.array([cell and resolve_path(root, cell) for cell in track_cells])
    if errors := _find_row_errors(table, paths, tracks, time, date_format):
        raise InputError(
            f"{source} has invalid rows. Correct or remove them:{format_error_list(errors)}"
        )

    columns = {name: _parse_labels(table[name]) for name in ("recording", "track") if name in table}
    columns |= {name: table[name].to_numpy(str) for name in ("camera", "split") if name in table}
    if "person" in table:
        columns["person"] = _parse_person_ids(table["person"])
    check_cameras(columns["camera"])
    columns |= {"time": time, "path": np.array(paths)}
    if (box := read_boxes(table, paths, tracks == "", source)) is not None:
        columns["box"] = box
    if (tracks != "").any():
        columns |= {"tracks": tracks, "stride": parse_strides(table).fillna(0).to_numpy()}
        if "classes" in table:
            columns["classes"] = table["classes"].to_numpy(str)
        columns, source_rows = expand_video_rows(columns, paths, source)
        paths = [
            ListedPath.from_row(paths[source_row], row, paths[source_row].line)
            for row, source_row in enumerate(source_rows)
        ]
    zoned = has_zones(table["time"], date_format)
    return Manifest(
        columns, paths, zoned, infer_time_zone(table["time"], date_format) if zoned else None
    )


def resolve_path(directory: str, cell: str) -> str:
    """Join a manifest's `directory` and a `cell`, whose separators may be those of Windows."""
    return os.path.join(directory, cell.replace("\\", "/"))


def _find_row_errors(
    table: pd.DataFrame,
    paths: list[ListedPath],
    tracks: np.ndarray,
    time: np.ndarray,
    date_format: str,
) -> list[str]:
    """Return a message for each invalid cell, in line order."""
    missing = {path for path in set(paths) if not os.path.isfile(path)}
    # `open_video` explains a directory that has tracks but is no sequence.
    tracked = {paths[row] for row in np.flatnonzero(tracks != "").tolist()}
    directories = set(filter(os.path.isdir, missing))
    sequences = {path for path in directories if path in tracked or find_sequence_info(path)}
    missing -= sequences
    checks = {
        "path": (np.array([path in missing for path in paths]), "is no file"),
        "camera": (table["camera"] == "", "is empty"),
        "time": (
            np.isnan(time) & (table["time"].str.lower() != UNKNOWN),
            f'is no time like {date_format or "the others"}; write "{UNKNOWN}" for none',
        ),
    }
    if "split" in table:
        checks["split"] = ~table["split"].isin(SPLITS), f"is not one of {', '.join(SPLITS)}"
    if "tracks" in table:
        checks["tracks"] = (tracks != "") & ~np.array([*map(os.path.exists, tracks)]), "is no file"
    if "stride" in table:
        is_set = (tracks != "") & ~table["stride"].str.fullmatch(f"{MISSING_LABEL_PATTERN}|")
        checks["stride"] = is_set & parse_strides(table).isna(), "is no number of 1 or more"
    has_suffix = table["path"].str.lower().str.endswith((*VIDEO_SUFFIXES, INFO_NAME)).to_numpy()
    is_sequence = np.array([path in sequences for path in paths])
    untracked = (tracks == "") & (has_suffix | is_sequence)
    untracked_check = (
        "path",
        (
            untracked,
            "is a video: use `tfusion run`, or name its tracker's file in a column `tracks`",
        ),
    )
    errors = [
        (line, f'line {line}: the {name} "{cell[:200]}" {message}')
        for name, (rows, message) in (*checks.items(), untracked_check)
        for line, cell in table[name][rows].items()
    ]
    if errors:
        images = np.flatnonzero((tracks == "") & ~untracked)[:MAX_PRECHECKED_IMAGES]
        image_paths = (paths[row] for row in images if paths[row] not in missing)
        errors += [(path.line, message) for path, message in find_image_errors(image_paths).items()]
    return [message for _, message in sorted(errors)]


def parse_strides(table: pd.DataFrame) -> pd.Series:
    """Return each row's `stride`, with NaN where it is absent or invalid."""
    stride = parse_numbers(table.get("stride", pd.Series("", table.index)))
    return stride.where(stride.between(1, MAX_FRAMES))


def _parse_labels(cells: pd.Series) -> np.ndarray:
    """Parse cells as integers (-1 if missing) if all are, so that 10 sorts after 9; else text."""
    codes, distinct = pd.factorize(cells)
    names = ["" if re.fullmatch(MISSING_LABEL_PATTERN, name) else name for name in distinct]
    if all(re.fullmatch(r"(?i)(-?\d+([.,]\d*)?(e\+\d\d?)?)?", name) for name in names):
        numbers = [Decimal(name.replace(",", ".") or -1) for name in names]
        if all(abs(number) < 10**18 and number % 1 == 0 for number in numbers):
            return np.array(numbers, np.int64)[codes]
    return np.array(names)[codes]


def _parse_person_ids(cells: pd.Series) -> np.ndarray:
    """Convert `person` cells to integer ids, with -1 for a missing label."""
    labels = _parse_labels(cells)
    if labels.dtype.kind == "i":
        return labels
    return np.where(find_missing_labels(labels), -1, np.unique(labels, return_inverse=True)[1])


def _make_sequence_table(info_path: Path) -> pd.DataFrame:
    directory = info_path.absolute().parent
    if not (directory / "gt/gt.txt").is_file():
        raise InputError(
            f"{directory} is a MOTChallenge sequence without gt/gt.txt. List it in a manifest, "
            "with a tracker's file in the column `tracks`."
        )
    cells = {"path": str(directory), "camera": directory.name, "time": "0", "tracks": "gt/gt.txt"}
    return pd.DataFrame(cells, index=[1], dtype=object)


def _make_market_table(directory: Path) -> pd.DataFrame:
    """List a directory's images, with the columns that their Market-style names encode."""
    if any(directory.glob(f"*/{INFO_NAME}")):
        raise InputError(
            f"{directory} holds MOTChallenge sequences. Name one of them, or list each in a "
            "manifest with its camera, time and tracks."
        )
    split_directories = (
        path for path in sorted(directory.rglob("*/")) if path.name in MARKET_DIRECTORIES
    )
    splits = {
        split_directory: MARKET_DIRECTORIES[split_directory.name]
        for split_directory in split_directories
    }
    rows = [
        (str(path.relative_to(directory)), path.name, splits.get(split_directory))
        for split_directory in splits or [directory]
        for path in sorted(split_directory.rglob("[!.]*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
    ]
    table = pd.DataFrame(rows, range(1, len(rows) + 1), ["path", "name", "split"], dtype=object)
    table = table.join(table.pop("name").str.extract(f"^{MARKET_NAME}"))
    if table.empty or table["time"].isna().any():
        invalid_names = format_error_list(table["path"][table["time"].isna()].tolist())
        raise InputError(
            f"{directory} must hold images that are all named like 0002_c1s1_000451_03.jpg. "
            f"For others, pass a CSV with {', '.join(REQUIRED_COLUMNS)}.{invalid_names}"
        )
    return table.dropna(axis=1)
