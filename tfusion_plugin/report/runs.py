"""Formats a summary of runs as mean ± standard deviation, for a terminal or a paper."""

import re

import pandas as pd
from tabulate import tabulate

from tfusion_plugin.evaluation.runs import METRIC_TITLES
from tfusion_plugin.report.formats import format_table

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # `\\` would take them as arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def format_run_summary(summary: pd.DataFrame, table_format: str = "table") -> str:
    """Format a table of `summarize_runs` or `summarize_results`.

    Args:
        summary: The table.
        table_format: `table`, `markdown` or `latex`, whose cells are "mean ± deviation" with one
            decimal, or `csv`, which has a numeric column for each of the two.
    """
    if table_format == "csv":
        return format_table(summary.round(4), "csv")
    table = summary.filter(["run", "target", "method", "seeds", "folds"])
    for title in METRIC_TITLES.values():
        if summary[title].notna().any():
            table[title] = [
                *map(_format_cell, summary[title], summary[f"{title} std"], strict=True)
            ]
    if table_format != "latex":
        return format_table(table, table_format)
    cells = table.astype(str).map(_escape_latex).to_numpy()
    return tabulate(cells, list(table), "latex_raw", disable_numparse=True) + "\n"


def _format_cell(mean: float, std: float) -> str:
    if pd.isna(mean):
        return ""
    return f"{mean:.1f}" if pd.isna(std) else f"{mean:.1f} ± {std:.1f}"


def _escape_latex(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).translate(LATEX_ESCAPES)
