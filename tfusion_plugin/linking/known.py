"""The names that a user has given to some rows."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tfusion_plugin.columns import NEGATIVE_NUMBER_PATTERN
from tfusion_plugin.errors import InputError

type Known = Mapping[int, Any] | Sequence[Any] | np.ndarray | pd.DataFrame | None
"""A name for each of some row numbers, or one for every row, which is empty or negative if unknown.
`identify` also takes a table of corrections."""

NOT_A_PERSON = "not a person"
"""The reserved name, in any case, of the rows that get the identity -1."""

PLACEHOLDER = re.compile(
    rf"(?i:unknown|n/a|<na>)|nan|NaN|NaT|NA|None|none|null|NULL|-|\?|#N/A|#[A-Z/0]+[!?]|{NEGATIVE_NUMBER_PATTERN}"
    rf"|{2**32 - 1}|{2**64 - 1}"
)
"""The spellings of a missing value. `Nan`, `Na`, `Nat` and `Null` are people's names."""


def normalize_name(name: str) -> str:
    """Return one spelling for names that differ only in whitespace or in how accents are stored."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def encode_names(name: np.ndarray) -> np.ndarray:
    """Give each of the `name`s [N] an index; -1 for an empty one and for `NOT_A_PERSON`."""
    return np.where(np.isin(name, ["", NOT_A_PERSON]), -1, np.unique(name, return_inverse=True)[1])


def expand_known_names(known: Known, count: int) -> np.ndarray:
    """Convert `known` to a name [N] for each of `count` rows, which is empty for none."""
    if known is None:
        return np.full(count, "")
    if isinstance(known, pd.DataFrame):
        raise InputError("`known` must be names here. Give a table of corrections to `correct`.")
    if isinstance(known, Mapping):
        for row in known:
            if not isinstance(row, int | np.integer) or not 0 <= row < count:
                raise InputError(f"`known` names row {row!r}. The rows are 0 to {count - 1}.")
        known = pd.Series(known, dtype=object).reindex(range(count)).to_numpy()
    if (shape := np.asarray(known).shape) != (count,):
        raise InputError(
            f"`known` has the shape {shape}, and there are {count} rows. "
            "Give one name for each row, or a dictionary from row numbers to names."
        )
    names = np.where(pd.isna(known := np.asarray(known)), "", known.astype(str))
    distinct, inverse = np.unique(names, return_inverse=True)
    texts = [normalize_name(name) for name in distinct.tolist()]
    texts = [NOT_A_PERSON if text.lower() == NOT_A_PERSON else text for text in texts]
    return np.array(["" if PLACEHOLDER.fullmatch(text) else text for text in texts], str)[inverse]
