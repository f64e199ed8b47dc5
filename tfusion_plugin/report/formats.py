"""Serializes a table for a terminal, a spreadsheet, a program or a Markdown page."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from tabulate import tabulate

from tfusion_plugin.errors import InputError
from tfusion_plugin.storage.atomic import write_text

SEPARATORS = {"csv": ",", "tsv": "\t"}
FORMULA_PATTERN = r"^(?=\s*[=+\-@]|[\t\r])(?!-?\d+$)"
"""Matches at the start of a cell that a spreadsheet would evaluate as a formula."""
CONTROL_CHARACTER_PATTERN = r"[\x00-\x1f\x7f-\x9f]"
MARKDOWN_SYNTAX_PATTERN = r"([\\`*<>|\[\]]|\b_|_\b)"


def format_table(table: pd.DataFrame, table_format: str) -> str:
    """Serialize `table`, with text cells escaped so that no format interprets them.

    Args:
        table: The table. Its index is not written.
        table_format: `csv`, `tsv`, `json`, `markdown`, or `table` for aligned plain text.
    """
    if table_format == "json":
        return table.to_json(orient="records", date_format="iso", date_unit="us", indent=2) + "\n"
    if table_format in SEPARATORS:
        table = _replace_in_text_cells(table, FORMULA_PATTERN, "'")
        return table.to_csv(sep=SEPARATORS[table_format], index=False, lineterminator="\r\n")

    table = _replace_in_text_cells(table, CONTROL_CHARACTER_PATTERN, " ")
    if table_format == "markdown":
        table = _replace_in_text_cells(table, MARKDOWN_SYNTAX_PATTERN, r"\\\1")
    cells = table.astype(object).map(_format_cell).to_numpy()
    layout = "github" if table_format == "markdown" else "simple"
    return tabulate(cells, list(table), layout, disable_numparse=True) + "\n"


def infer_table_format(path: Path, requested_format: str | None = None) -> str:
    """Return the table format that the suffix of `path` implies, else `requested_format` or CSV."""
    suffix_format = path.suffix[1:].lower()
    if suffix_format not in (*SEPARATORS, "json"):
        return requested_format or "csv"
    if requested_format not in (None, suffix_format):
        raise InputError(
            f"{path} cannot hold --format {requested_format}. Omit --format, or change the suffix."
        )
    return suffix_format


def write_table(table: pd.DataFrame, table_format: str, path: Path) -> None:
    """Write `table` to `path` atomically, in one of the formats of `format_table`."""
    write_text(format_table(table, table_format), path)


def _replace_in_text_cells(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    text_columns = table.select_dtypes(exclude=["number", "bool", "datetime"])
    return table.assign(**text_columns.replace(re.compile(pattern), replacement, regex=True))


def _format_cell(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return f"{cell:.13g}" if isinstance(cell, float) else str(cell)
