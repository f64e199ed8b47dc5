"""Filtering a tracker's boxes by class, by default to those of people."""

import logging
import re
from pathlib import Path

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError

PERSON_NAMES = (
    r"(?:person|people|pedestrian|human|(?:wo)?m[ae]n|adult|child|children|player|goalkeeper"
    r"|referee|customer|shopper|visitor|staff|employee|worker)s?"
)
PERSON_NUMBERS = 0, 1
"""COCO's detectors number people 0. MOTChallenge and torchvision number them 1."""
_CLASSES_HINT = "List the classes to read in the manifest's column `classes`, as in: {}"

_log = logging.getLogger(__name__)


def select_people(
    path: Path, labels: pd.DataFrame, requested: str = "", is_ground_truth: bool = False
) -> np.ndarray:
    """Return which boxes to keep, shape [box_count], and log the classes that are left out.

    Args:
        path: The tracker's file, for messages.
        labels: The class columns of the tracked boxes, names before numbers. There may be none.
        requested: The manifest's `classes` cell: names or numbers, separated by `;` or `,`.
        is_ground_truth: Whether the classes are those of MOTChallenge's annotations.

    Raises:
        InputError: No class is known to mean people, or none is among the `requested`.
    """
    columns = [_normalize_labels(labels[name]) for name in labels]
    columns = [column for column in columns if column.ne("").any()]
    if requested and len(labels):
        return _select_requested(path, columns, requested)
    if not columns:
        return np.ones(len(labels), bool)
    label = columns[0]
    is_numeric = label.str.fullmatch(r"\d*").all()
    if is_numeric:
        person_number = next((str(n) for n in PERSON_NUMBERS if label.eq(str(n)).any()), "")
        is_person = label.isin([person_number, ""])
    else:
        is_person = label.str.fullmatch(f"{PERSON_NAMES}|")
    if not (is_person & label.ne("")).any():
        raise InputError(
            f"{path} has only the classes {_list_labels(label)}, and none is known to mean people. "
            + _CLASSES_HINT.format(label[label != ""].iloc[0])
        )
    is_assumed = is_numeric and not is_ground_truth and not label.eq("0").all()
    if is_assumed or not is_person.all():
        _log.warning(
            "%s: the classes %s are read as people, and %s are left out. %s",
            *(path, _list_labels(label[is_person]), _list_labels(label[~is_person]) or "none"),
            _CLASSES_HINT.format(";".join(label[label != ""].unique()[:2])),
        )
    return is_person.to_numpy(bool)


def _select_requested(path: Path, columns: list[pd.Series], requested: str) -> np.ndarray:
    names = _normalize_labels(pd.Series(re.split("[;,|]", requested)))
    is_selected = np.any([column.isin(names[names != ""]) for column in columns], axis=0)
    if not np.any(is_selected):
        raise InputError(
            f'{path} has no box of the `classes` "{requested}". '
            f"Its classes are: {_list_labels(columns[0]) if columns else 'none'}. Correct the cell."
        )
    return np.asarray(is_selected)


def _normalize_labels(cells: pd.Series) -> pd.Series:
    """Return lower-case names and integers as text, and "" for a box without a class."""
    codes, distinct_values = pd.factorize(cells, use_na_sentinel=False)
    names = pd.Series([str(name).strip().lower() for name in distinct_values], dtype=object)
    numbers = pd.to_numeric(names.str.replace(",", "."), errors="coerce")
    names = names.mask(numbers.notna(), numbers.map("{:.0f}".format))
    names = names.mask(names.eq("nan") | (numbers < 0), "")
    if (numbers.mod(1) > 0).any():  # a score or a coordinate, in a file without classes
        names[:] = ""
    return pd.Series(names.to_numpy()[codes], cells.index, dtype=object)


def _list_labels(label: pd.Series) -> str:
    return ", ".join(sorted(label[label != ""].unique())[:20])
