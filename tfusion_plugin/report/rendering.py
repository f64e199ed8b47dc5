"""Renders a template to one HTML file that holds all its resources and makes no request."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from tfusion_plugin.report.formats import format_table
from tfusion_plugin.report.thumbnails import encode_data_url
from tfusion_plugin.report.units import format_number
from tfusion_plugin.storage.atomic import write_text

PACKAGE = "tfusion_plugin.report"
MAX_TABLE_ROW_COUNT = 60
"""A longer table is truncated on the page, and complete in its CSV."""


def write_page(template: str, path: Path, scripts: Sequence[str] = (), **context: Any) -> None:
    """Render `template` with `context`, and write it to `path` atomically.

    `scripts` names JavaScript files among the templates. They are joined into one inline module,
    whose hash is the only script source that the page's Content-Security-Policy allows.
    """
    environment = Environment(
        loader=PackageLoader(PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "integer": "{:,.0f}".format,
        "number": format_number,
        "percent": format_percent,
        "csv_url": _encode_csv_url,
        "bar_path": _format_bar_path,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = "\n".join(files(PACKAGE).joinpath("templates", s).read_text("utf-8") for s in scripts)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    context |= {"script": script, "script_hash": script_hash, "limit": MAX_TABLE_ROW_COUNT}
    write_text(environment.get_template(template).render(context), path)


def format_percent(probability: float) -> str:
    """Format `probability` as a percentage that is never 0% or 100%, as no match is certain."""
    return "<1%" if probability < 0.01 else ">99%" if probability > 0.99 else f"{probability:.0%}"


def _encode_csv_url(table: pd.DataFrame) -> str:
    return encode_data_url("text/csv;charset=utf-8", format_table(table, "csv").encode())


def _format_bar_path(heights: Sequence[float], max_height: float) -> str:
    """Format an SVG path of adjacent bars of width 1, which stand on y = 100."""
    tops = 100 - 100 * np.asarray(heights, float) / (max_height or 1)
    return "M0 100" + "".join(f"V{top:.4g}h1" for top in tops) + "V100z"
