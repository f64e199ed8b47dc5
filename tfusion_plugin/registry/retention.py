"""The retention period, and the ages of the stored tracklets.

A tracklet ages on the machine's clock from `added`, and on the site time from `aged_from`. The site
time, stored as `now`, is the latest timestamp that most cameras have reached, in seconds.
"""

import logging
import re
import time
from datetime import timedelta

import numpy as np
import pandas as pd

from tfusion_plugin.errors import InputError
from tfusion_plugin.registry.config import DAY
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.table import READ_BATCH_SIZE, Columns, TrackletTable

logger = logging.getLogger(__name__)

PERIOD_UNITS = {"s": 1, "min": 60, "h": 3600, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
PERIOD_PATTERN = r"(\d+\.?\d*) ?(s|min|h|d|w|y)(?:ec|econd|ute|our|ay|eek|ear)?s?"
TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": DAY}

Period = float | str | timedelta | np.timedelta64
"""Seconds, a duration, or text such as `7 days`, `12h` or `forever`."""


def parse_period(period: Period) -> float:
    """Convert a retention period to seconds, which are infinite for `forever`."""
    seconds = 0.0
    if isinstance(period, timedelta | np.timedelta64):
        seconds = pd.Timedelta(period).total_seconds()
    elif isinstance(period, int | float | np.number) and not isinstance(period, bool):
        seconds = float(period)
    elif (text := str(period).strip().lower()) == "forever":
        seconds = np.inf
    elif match := re.fullmatch(PERIOD_PATTERN, text):
        seconds = float(match[1]) * PERIOD_UNITS[match[2]]
    if not seconds > 0:
        raise InputError(
            f"{period!r} is not a retention period. Give one like 7days, 12h or forever."
        )
    return seconds


def parse_time_unit(time_unit: float | str) -> float:
    """Return the seconds in one unit of numeric times, from a symbol, a frame rate or a number."""
    text = str(time_unit).strip().lower()
    try:
        seconds = TIME_UNITS.get(text) or (
            1 / float(text.removesuffix("fps")) if text.endswith("fps") else float(text)
        )
    except ValueError, ZeroDivisionError:
        seconds = 0
    if not 0 < seconds < np.inf:
        raise InputError(
            f"{time_unit!r} is not a time unit. Give one of {', '.join(TIME_UNITS)}, "
            "or a frame rate such as 25fps."
        )
    return seconds


def format_period(seconds: float) -> str:
    """Format a period so that it can follow the word "for"."""
    return "ever" if seconds == np.inf else f"{seconds / DAY:g} days"


def get_period(file: RegistryFile) -> float:
    """Return the retention period in seconds, which is infinite if none is set."""
    return file["retention"] or np.inf


def get_time_unit(file: RegistryFile) -> float:
    """Return the seconds in one unit of the file's timestamps, or NaN if that is unknown."""
    return 1.0 if file["dated"] else file["time_unit"] or np.nan


def get_second(file: RegistryFile) -> float:
    """Return the length of a second in the stored times, assuming seconds if no unit is set."""
    return 1 if np.isnan(seconds := get_time_unit(file)) else 1 / seconds


def set_time_unit(table: TrackletTable, seconds: float) -> None:
    """Store the unit of numeric times, and recompute `aged_from` and the site time in it."""
    file = table.file
    if file["dated"]:
        raise InputError(f"{file.path} stores date-times, which need no time unit. Leave it out.")
    if seconds == file["time_unit"]:
        return
    file["time_unit"], file["now"] = seconds, None
    indices = np.arange(len(table))
    timestamps = add_age_columns(table, {"last": table["last"]})["aged_from"]
    table["aged_from"][:] = timestamps
    advance_site_time(table, indices)
    # A clock that restarts or lags must not make its recent tracklets expire.
    clock_end = pd.Series(timestamps).groupby(table["clock"]).transform("max").to_numpy()
    lag = np.fmax(np.float64(file["now"]) - clock_end, 0)
    table.update(indices, aged_from=timestamps + lag)


def add_age_columns(table: TrackletTable, new: Columns) -> Columns:
    """Give `new` tracklets their `added` and `aged_from` columns.

    Late footage ages from the current site time, and so do timestamps that jump into the future.
    """
    now, site_time = time.time(), np.float64(table.file["now"])
    timestamp = new["last"] * get_time_unit(table.file)
    ordered = np.sort(np.append(timestamp, site_time))
    is_jump = (np.diff(ordered) > _get_max_jump(table)) & (ordered[1:] > now + DAY)
    timestamp[timestamp >= ordered[1:][is_jump].min(initial=np.inf)] = np.nan
    return new | {"added": np.full(len(timestamp), now), "aged_from": np.fmax(timestamp, site_time)}


def advance_site_time(table: TrackletTable, indices: np.ndarray) -> None:
    """Update the site time after the tracklets at `indices` have been inserted."""
    file, config, timestamp = table.file, table.config, table["aged_from"]
    max_jump, site_time = _get_max_jump(table), np.float64(file["now"])
    latest = np.fmax.reduce(timestamp[indices], initial=-np.inf)
    if latest > (file["now"] or -np.inf) + config.expiry_grace * max_jump:
        has_jumped = timestamp > site_time + max_jump / 2
        if has_jumped.sum() < min(config.min_jump_count, (~has_jumped).sum()):
            timestamp = np.where(has_jumped, site_time, timestamp)
        camera_time = pd.Series(timestamp).groupby(table["camera"], sort=False).max()
        file["now"] = float(np.fmax(camera_time.quantile(0.5, "lower"), site_time))


def warn_if_expired(table: TrackletTable, indices: np.ndarray) -> None:
    """Log how many of the new tracklets at `indices` are already past the retention period."""
    if expired_count := (compute_ages(table, indices) > 1).sum():
        logger.warning(
            "%d of these tracks are past the retention of %s, so their identities will not last.",
            expired_count,
            table.file.path,
        )


def prepare_expiry(table: TrackletTable, expired_mask: np.ndarray) -> None:
    """Log the deletion, and move each expiring name to its identity's oldest remaining tracklet."""
    logger.warning(
        "Deleting %d of the %d tracks in %s, which keeps tracks for %s.",
        expired_mask.sum(),
        len(table),
        table.file.path,
        format_period(get_period(table.file)),
    )
    identity, name = table["identity"], table["name"]
    named_mask = (name != "") & (identity >= 0)
    orphan_mask = named_mask & ~np.isin(identity, identity[named_mask & ~expired_mask])
    names = dict(zip(identity[orphan_mask], name[orphan_mask], strict=True))
    remaining = np.flatnonzero(~expired_mask & np.isin(identity, [*names]))
    identities, first_indices = np.unique(identity[remaining], return_index=True)
    table.update(remaining[first_indices], name=[names[number] for number in identities])


def compute_ages(table: TrackletTable, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Compute ages as fractions of the retention period, ignoring timestamps of unknown unit."""
    return _compute_age(table.file, table["added"][indices], table["aged_from"][indices])


def compute_first_age(file: RegistryFile) -> float:
    """Compute the age of the file's first tracklet, which need not be cached."""
    row = file.connection.execute(
        "SELECT added, aged_from FROM tracks ORDER BY id LIMIT 1"
    ).fetchone()
    return float(_compute_age(file, *np.array(row, float))) if row else 0


def delete_expired_evicted(table: TrackletTable) -> np.ndarray:
    """Delete the expired tracklets that are in the file alone, and return their ids."""
    file, query = table.file, "SELECT id, added, aged_from FROM tracks WHERE id <= ?"
    cursor, expired = file.connection.execute(query, [table.evicted_id]), [np.empty(0, int)]
    while rows := cursor.fetchmany(READ_BATCH_SIZE):
        ids, added, aged_from = np.array(rows, float).T
        expired.append(ids[_compute_age(file, added, aged_from) > 1].astype(int))
    ids = np.setdiff1d(np.concatenate(expired), table["id"])
    file.connection.executemany("DELETE FROM tracks WHERE id = ?", ids[:, None].tolist())
    table.evicted_count -= len(ids)
    return ids


def _compute_age(file: RegistryFile, added: np.ndarray, aged_from: np.ndarray) -> np.ndarray:
    age = time.time() - added
    if np.isfinite(get_time_unit(file)):
        age = np.fmax(age, np.float64(file["now"]) - aged_from)
    return age / get_period(file)


def _get_max_jump(table: TrackletTable) -> float:
    return min(get_period(table.file), table.config.max_time_jump)
