"""Selection of sightings by the `time` column of a `--known` file."""

import numpy as np
import pandas as pd

from tfusion_plugin.data.timestamps import parse_timestamps
from tfusion_plugin.errors import InputError
from tfusion_plugin.sightings import Sightings, convert_to_timestamps

MARGIN_STEPS, MAX_MARGIN_SECONDS = 3, 60.0
"""A time that matches no sighting selects the id's nearest one within both of these distances."""
RECURRENCE_STEPS, RECURRENCE_SECONDS = 1000, 600.0
"""An id that is absent for longer may have been reused. Numeric times count in steps."""


def parse_intervals(cells: pd.Series, sightings: Sightings) -> pd.DataFrame:
    """Return the `start` and `end` of the interval that each non-empty cell was rounded from."""
    cells = cells[~cells.str.lower().isin(["", "unknown", "nan", "nat"])]
    if not len(cells) or sightings.time is None:
        return pd.DataFrame({"start": [], "end": []})
    is_dated = sightings.time.dtype.kind == "M"
    try:
        times = parse_timestamps(cells)
    except InputError:
        times = np.full(len(cells), np.nan)
    if (invalid_mask := np.isnan(times) | (is_dated != (times.dtype.kind == "M"))).any():
        line = cells.index[invalid_mask][0]
        expected = "date-times like 2026-03-16 09:00:21" if is_dated else "plain numbers"
        raise InputError(f"line {line}: cannot read the time {cells[line]!r}. Give {expected}.")
    timestamps = convert_to_timestamps(times)
    decimals = cells.str.extract(r":\d\d[.,](\d+)" if is_dated else r"[.,](\d+)$")[0]
    resolution = 10.0 ** -decimals.fillna("").str.len().to_numpy(float)
    if is_dated:
        resolution = np.maximum(resolution, 1e-5)
        resolution[(timestamps % 60 == 0) & ~cells.str.contains(r":\d\d:|\d{6}$")] = 60
        resolution[(resolution == 60) & ~cells.str.contains(":")] = 86_400
    resolution = np.maximum(resolution, 4 * np.spacing(np.abs(timestamps)))
    bounds = {"start": timestamps - np.minimum(resolution, 1) / 2, "end": timestamps + resolution}
    return pd.DataFrame(bounds, cells.index)


def match_times(
    intervals: pd.DataFrame, matches: pd.DataFrame, sightings: Sightings, exact: bool
) -> np.ndarray:
    """Return whether each match's sighting lies at its line's time.

    Args:
        intervals: The result of `parse_intervals`, indexed by line.
        matches: The `line` and the sighting's `index` of each candidate.
        sightings: The sightings that `index` refers to.
        exact: Compare with the sighting's own `time`, without its span and without a margin.
    """
    lines, indices = matches["line"].to_numpy(), matches["index"].to_numpy()
    start, end = intervals.reindex(lines).to_numpy(float).T
    first, last = (sightings.get_timestamps(),) * 2 if exact else _get_spans(sightings)
    distance = np.maximum(first[indices] - end, start - last[indices])
    agrees = np.isnan(start) | (distance < 0)
    if exact:
        return agrees
    margin = MARGIN_STEPS * _estimate_step(sightings)
    margin = min(margin, MAX_MARGIN_SECONDS) if _is_dated(sightings) else margin
    is_nearest = distance == pd.Series(distance).groupby(lines).transform("min").to_numpy()
    return agrees | (is_nearest & (distance <= margin))


def find_recurring_lines(matches: pd.DataFrame, sightings: Sightings) -> np.ndarray:
    """Return the lines whose sightings lie in several recordings, or around a long absence."""
    indices = matches["index"].to_numpy()
    first, last = _get_spans(sightings)
    recording = 0 if sightings.recording is None else sightings.recording[indices]
    table = matches.assign(first=first[indices], last=last[indices], recording=recording)
    table = table.sort_values("first")
    absence = table["first"] - table.groupby("line")["last"].cummax().groupby(table["line"]).shift()
    limit = RECURRENCE_STEPS * _estimate_step(sightings) or np.inf
    limit = RECURRENCE_SECONDS if _is_dated(sightings) else limit
    recurs = (absence > limit) | (table.groupby("line")["recording"].transform("nunique") > 1)
    return np.unique(table["line"][recurs])


def _is_dated(sightings: Sightings) -> bool:
    return sightings.time is not None and sightings.time.dtype.kind == "M"


def _get_spans(sightings: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Return the first [N] and last [N] timestamp that each sighting covers."""
    timestamps = sightings.get_timestamps()
    if sightings.span is None:
        return timestamps, timestamps
    first, last = convert_to_timestamps(sightings.span).T
    return np.fmin(first, timestamps), np.fmax(last, timestamps)


def _estimate_step(sightings: Sightings) -> float:
    """Return the median span or, without spans, the median time delta within a track."""
    first, last = _get_spans(sightings)
    steps = last - first
    if sightings.span is None and sightings.track is not None:
        table = pd.DataFrame({"camera": sightings.camera, "track": sightings.track, "time": first})
        steps = table.sort_values("time").groupby(["camera", "track"])["time"].diff().to_numpy()
    return float(np.quantile(steps[steps > 0], 0.5, method="lower")) if (steps > 0).any() else 0.0
