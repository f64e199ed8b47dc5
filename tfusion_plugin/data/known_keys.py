"""Selection of sightings by the key columns of a `--known` file."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.columns import find_missing_labels
from tfusion_plugin.data.known_times import find_recurring_lines, match_times, parse_intervals
from tfusion_plugin.errors import InputError
from tfusion_plugin.sightings import Sightings

KEY_COLUMNS = "registry_row", "row", "path", "camera", "recording", "track", "tracker_id", "frame"
NUMBER_PADDING = r"[.,]0+$|^0+(?=\d)"
COPY_HINT = "Copy the values from the file that `link --out` writes"


def match_lines(
    path: Path, table: pd.DataFrame, sightings: Sightings, registry_rows: np.ndarray | None
) -> pd.DataFrame:
    """Pair each `line` of the `table` with the `index` of every sighting that it selects.

    Args:
        path: The file's name in error messages, and the base of relative paths.
        table: Text cells, indexed by line. A line selects sightings by `registry_row`, `row`,
            `path`, or a camera's `track`. Its other columns narrow the selection, and must not
            contradict it.
        sightings: The N rows of a feature file, or tracks of a registry.
        registry_rows: The `row` [N] of each track, if `sightings` are a registry's.
    """
    is_registry = registry_rows is not None
    columns = sightings.get_columns()
    columns["row"] = np.arange(len(sightings)) if registry_rows is None else registry_rows
    if registry_rows is not None:
        columns["registry_row"] = registry_rows
        if "tracker_id" in table:  # a registry's `track` is the tracker's own id
            table = table.drop(columns="track", errors="ignore")
            table = table.rename(columns={"tracker_id": "track"})
        if "registry_row" in table:  # these describe one sighting, and a registry holds tracks
            table = table.drop(columns=["row", "path", "frame"], errors="ignore")
    cells, values = _normalize_keys(path, table, columns)
    keys = _choose_keys(path, [*values])
    matches = cells[keys].assign(line=table.index)
    matches = matches.merge(values[keys].assign(index=np.arange(len(values))), "left", keys)
    if len(unmatched := matches[matches["index"].isna()]):
        line = unmatched["line"].iloc[0]
        raise InputError(f"{_describe_missing_sighting(path, cells, keys, line)}. {COPY_HINT}.")
    matches = matches.astype({"index": int})

    for key in [key for key in [*values, "time"] if key in table and key not in keys]:
        if key == "time":
            agrees = _compare_times(path, table, matches, sightings, keys, is_registry)
        else:
            agrees = _compare_column(key, table, cells, values, matches)
        if len(conflicts := matches["line"][~matches["line"].isin(matches["line"][agrees])]):
            line = conflicts.iloc[0]
            hint = ", where `row` is a feature file's and `registry_row` a registry's" * is_registry
            raise InputError(
                f"{_describe_missing_sighting(path, cells, keys, line)} and {key} "
                f"{table[key][line]!r}: the columns contradict one another. {COPY_HINT}{hint}."
            )
        matches = matches[agrees]

    if keys == ["path"]:
        _check_one_person(path, matches, sightings)
    elif len(keys) > 1 and len(recurring := find_recurring_lines(matches, sightings)):
        raise InputError(
            f"{path}, line {recurring[0]}: the tracker used this id on separate occasions, perhaps "
            "for different people. Select one by its exact `time`, `recording` or `row`."
        )
    return matches[["line", "index"]]


def _describe_missing_sighting(path: Path, cells: pd.DataFrame, keys: list[str], line: int) -> str:
    values = " and ".join(f"{key} {cells[key][line]!r}" for key in keys)
    return f"{path}, line {line}: no sighting has {values}"


def _choose_keys(path: Path, columns: list[str]) -> list[str]:
    """Return the columns by which sightings are looked up."""
    if "registry_row" in columns or "row" in columns:
        return ["registry_row" if "registry_row" in columns else "row"]
    track_keys = [key for key in ("track", "tracker_id") if key in columns]
    if "path" in columns or ("camera" in columns and track_keys):
        return ["camera" if "camera" in columns and track_keys else "path", *track_keys[:1]]
    raise InputError(
        f"{path} does not say which sightings it names. Beside `name`, give it the column "
        "`row`, or `path`, or `camera` and `track`, or `identity`, as in the file that "
        "`link --out` writes."
    )


def _compare_column(
    key: str, table: pd.DataFrame, cells: pd.DataFrame, values: pd.DataFrame, matches: pd.DataFrame
) -> np.ndarray:
    """Return whether each match agrees with its line in one column. An empty cell always does."""
    lines, indices = matches["line"], matches["index"].to_numpy()
    expected, actual = cells[key][lines].to_numpy(str), values[key].to_numpy(str)[indices]
    text = table[key][lines].to_numpy(str)
    agrees = (text == "") | (expected == actual)
    if key == "path":  # the file may have moved since `link` wrote it with relative paths
        agrees |= np.strings.endswith(actual, np.strings.add(os.sep, text))
    elif key in ("track", "tracker_id", "recording", "frame"):
        agrees |= find_missing_labels(expected) & find_missing_labels(actual)
    # A registry's track may be pooled from several of the tracker's ids, and keeps only one.
    return agrees | (key == "track" and "registry_row" in cells)


def _compare_times(
    path: Path,
    table: pd.DataFrame,
    matches: pd.DataFrame,
    sightings: Sightings,
    keys: list[str],
    is_registry: bool,
) -> np.ndarray:
    """Return whether each match agrees with its line's `time`."""
    try:
        intervals = parse_intervals(table["time"], sightings)
    except InputError as error:
        # Spreadsheets mangle date-times, which does not matter where the key is unambiguous.
        if keys in (["registry_row"], ["path"]) or (keys == ["row"] and not is_registry):
            return np.ones(len(matches), bool)
        raise InputError(f"{path}, {error}") from error
    return match_times(intervals, matches, sightings, exact=keys == ["row"])


def _check_one_person(path: Path, matches: pd.DataFrame, sightings: Sightings) -> None:
    """Raise InputError if a line selects several tracks or boxes by its `path` alone."""
    if sightings.box is None:
        return
    indices, matches = matches["index"].to_numpy(), matches.reset_index(drop=True)
    subject = pd.DataFrame(sightings.box[indices]).astype(str).agg(" ".join, axis=1)
    if sightings.track is not None:
        track = sightings.track[indices]
        subject = subject.where(find_missing_labels(track), track.astype(str))
    if len(ambiguous := matches[subject.groupby(matches["line"]).transform("nunique") > 1]):
        raise InputError(
            f"{path}, line {ambiguous['line'].iloc[0]}: {ambiguous['path'].iloc[0]} shows several "
            "tracks or boxes. Say which, in a column `row`, `track` or `tracker_id`."
        )


def _normalize_keys(
    path: Path, table: pd.DataFrame, columns: dict[str, np.ndarray]
) -> tuple[pd.DataFrame, ...]:
    """Return the key columns of the file and those of the sightings, as comparable text."""
    keys = [key for key in KEY_COLUMNS if key in table and key in columns]
    keys = [key for key in keys if (table[key] != "").any()]
    cells = table[keys].copy()
    rows = pd.DataFrame({key: columns[key].astype(str) for key in keys})
    for key in keys:
        if key == "path":
            directory = path.absolute().parent
            absolute_paths = cells[key].map(
                lambda cell, base=directory: os.path.normpath(base / cell)
            )
            cells[key] = cells[key].where(cells[key].isin(rows[key]), absolute_paths)
        else:  # spreadsheets write 7 as 7.0, and drop the zeros of 007
            unpadded = cells[key].str.replace(NUMBER_PADDING, "", regex=True)
            labels = rows[key].drop_duplicates()
            labels.index = pd.Index(labels.str.strip().str.replace(NUMBER_PADDING, "", regex=True))
            labels = labels[~labels.index.duplicated(keep=False)]
            cells[key] = cells[key].where(
                cells[key].isin(rows[key]), unpadded.map(labels).fillna(unpadded)
            )
    return cells.astype(str), rows
