"""Reading of the `--known` file, in which a user names sightings and corrects identities."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.data.known_keys import COPY_HINT, KEY_COLUMNS, NUMBER_PADDING, match_lines
from tfusion_plugin.data.table import read_table
from tfusion_plugin.errors import InputError
from tfusion_plugin.linking.answers import COLUMNS, parse_corrections
from tfusion_plugin.linking.known import expand_known_names
from tfusion_plugin.sightings import Sightings

logger = logging.getLogger(__name__)

NAME_COLUMNS = "name", "known_as", "person"
"""The first that the file has holds the names. Without these and `answer`, `identity` does."""
SELECTING_COLUMNS = "registry_row", "row", "path", "track", "tracker_id"
"""A line in which all of these are empty selects by its `identity`."""
INDEX_COLUMNS = (
    "row",
    "other_row",
    "registry_row",
    "other_registry_row",
    "identity",
    "other_identity",
)
AMBIGUOUS_THOUSAND = r"[1-9]\d{0,2}[.,]000"
FORMULA_ESCAPE = r"^'(?=[=+\-@])"


def read_corrections(
    path: Path, sightings: Sightings, registry_rows: np.ndarray | None = None
) -> pd.DataFrame:
    """Read a `--known` file as the result of `parse_corrections`, whose rows index `sightings`.

    Args:
        path: The CSV file. A line that names several sightings becomes a line for each.
        sightings: The N rows of a feature file, or tracks of a registry.
        registry_rows: The `row` [N] of each track, if `sightings` are a registry's.
    """
    table = _read_filled_lines(path)
    has_key = (~table.reindex(columns=SELECTING_COLUMNS, fill_value="").isin(["", "-1"])).any(
        axis=1
    )
    is_keyed = has_key | (table["identity"] == "")
    row = pd.Series(-1, table.index[~is_keyed])
    if is_keyed.any():
        if has_key.any() and len(blank := table.index[is_keyed & ~has_key]):
            raise InputError(
                f"{path}, line {blank[0]}: it has neither a `row` nor an `identity`. {COPY_HINT}."
            )
        matches = match_lines(path, table[is_keyed], sightings, registry_rows)
        row = pd.concat([row, matches.set_index("line")["index"]]).sort_index(kind="stable")
    other_row = _find_other_rows(path, table, len(sightings), registry_rows)
    lines = table.assign(identity=table["identity"].mask(is_keyed, ""), other_row=other_row).loc[
        row.index
    ]
    lines = lines.assign(row=row.to_numpy())
    # An answer applies to a line's middle sighting only, since it covers that one's track.
    by_line = lines.groupby(level=0)
    is_middle = by_line.cumcount().to_numpy() == by_line["row"].transform("size").to_numpy() // 2
    corrections = parse_corrections(
        lines.assign(answer=np.where(is_middle, lines["answer"], "")), str(path)
    )
    _check_unique_names(path, corrections)
    return corrections


def get_row_names(corrections: pd.DataFrame, row_count: int) -> np.ndarray:
    """Get the name [row_count] that the `corrections` give each row directly."""
    lines = corrections[(corrections["row"] >= 0) & (corrections["name"] != "")]
    name = np.full(row_count, "", object)
    name[lines["row"].to_numpy()] = lines["name"]
    return name.astype(str)


def _read_filled_lines(path: Path) -> pd.DataFrame:
    """Return the lines that have a name or an answer, with `name`, `answer` and `identity`."""
    table = _read_known_table(path).replace(FORMULA_ESCAPE, "", regex=True)
    _check_thousands(path, table)
    name_column = next(c for c in (*NAME_COLUMNS, "answer", "identity") if c in table)
    if name_column == "identity":
        table, name_cells = table.drop(columns="identity"), table["identity"]
    else:
        name_cells = table[name_column] if name_column != "answer" else table["answer"].str[:0]
    table = table.assign(name=expand_known_names(name_cells.to_numpy(str), len(table)))
    for column in ("answer", "round", "identity", "other_identity"):
        cells = table[column] if column in table else pd.Series("", table.index)
        table[column] = cells.str.replace(NUMBER_PADDING, "", regex=True)
    is_filled = (table["name"] != "") | (table["answer"] != "")
    if not is_filled.any():
        raise InputError(f"{path} names nobody: its column `{name_column}` is empty. Fill it in.")
    if len(placeholders := name_cells[~is_filled & name_cells.str.isalpha()]):
        logger.warning(
            "%s: %d lines name nobody, because %r stands for a missing value.",
            path,
            len(placeholders),
            placeholders.iloc[0],
        )
    return table[is_filled]


def _check_thousands(path: Path, table: pd.DataFrame) -> None:
    """Raise InputError for a number such as 1.000, which may be 1 or 1000."""
    for column in table.columns.intersection(INDEX_COLUMNS):
        if len(cells := table[column][table[column].str.fullmatch(AMBIGUOUS_THOUSAND)]):
            raise InputError(
                f"{path}, line {cells.index[0]}: {column} {cells.iloc[0]!r} is ambiguous. "
                "Write it without a thousands separator or decimals."
            )


def _read_known_table(path: Path) -> pd.DataFrame:
    """Read the CSV file, which must have a column of names or of answers."""
    errors, optional = [], [*NAME_COLUMNS, *COLUMNS, *KEY_COLUMNS, "other_registry_row", "time"]
    for column in (*NAME_COLUMNS, "answer", "identity"):
        try:
            return read_table(path, [column], optional)
        except InputError as error:
            errors.append(error)
    raise next((error for error in errors if "no column named" not in str(error)), errors[0])


def _find_other_rows(
    path: Path, table: pd.DataFrame, row_count: int, registry_rows: np.ndarray | None
) -> np.ndarray:
    """Find the index of the sighting that is each line's second subject; -1 for none."""
    has_registry_keys = registry_rows is not None and bool(
        {"registry_row", "other_registry_row"} & {*table}
    )
    column = "other_registry_row" if has_registry_keys else "other_row"
    if column not in table:
        return np.full(len(table), -1)
    rows = np.arange(row_count) if registry_rows is None else registry_rows
    cells = table[column].str.replace(NUMBER_PADDING, "", regex=True).replace("-1", "")
    index = pd.Index(rows.astype(str)).get_indexer(cells)
    if len(unmatched := cells[(cells != "") & (index < 0)]):
        line, cell = unmatched.index[0], unmatched.iloc[0]
        raise InputError(f"{path}, line {line}: no sighting has {column} {cell!r}. {COPY_HINT}.")
    return index


def _check_unique_names(path: Path, corrections: pd.DataFrame) -> None:
    named = corrections[(corrections["row"] >= 0) & (corrections["name"] != "")]
    named = named.rename_axis("line").reset_index()
    first = named.groupby(["round", "row"])[["line", "name"]].transform("first")
    if len(duplicates := named[named["name"] != first["name"]]):
        raise InputError(
            f"{path}, lines {first['line'][duplicates.index[0]]} and {duplicates['line'].iloc[0]}: "
            "one sighting has two names. Remove one of the lines."
        )
