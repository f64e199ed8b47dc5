"""Builds the table of tracks that all of the report's figures are computed from."""

import numpy as np
import pandas as pd

from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.linking.visits import assign_visits
from tfusion_plugin.report.units import DAY, TimeUnit
from tfusion_plugin.sightings import Sightings, convert_to_timestamps

MAX_DATE_DISTANCE = 365 * DAY
"""A date this far from all others comes from a clock that was never set."""


def build_track_table(sightings: Sightings, identities: Identities, unit: TimeUnit) -> pd.DataFrame:
    """Extend `identities.tracks`, with `camera` as text, by the following columns.

    - `first_row`: the index of one of the track's sightings, and `recording`: its name, or "" if
      there is only one.
    - `visit`: the index of the visit that the track belongs to.
    - `offset`: what aligns the track's timestamps with the clock that most tracks have.
    - `entry` and `exit`: its first and last local time on that clock; NaN if unknown. Recordings
      whose numeric times restart are laid end to end.
    """
    tracks = identities.tracks.reset_index(drop=True)
    track_indices, first_rows = np.unique(identities.track, return_index=True)
    first_rows = first_rows[track_indices >= 0]
    timestamps = convert_to_timestamps(tracks["first_seen"].to_numpy())
    offset = tracks["start"] - timestamps
    offset -= offset.groupby(tracks["timeline"]).transform("quantile", 0.5, "lower")
    offset = offset.fillna(0).round(6)
    recordings = np.full(len(sightings), "") if sightings.recording is None else sightings.recording
    recordings = recordings[first_rows].astype(str)
    if len({*recordings}) == 1:
        recordings[:] = ""
    if any(recordings) and not unit.is_datetime:
        entry = _concatenate_timelines(tracks)
    else:
        entry = _mask_unset_clocks(pd.Series(unit.convert_to_local(timestamps + offset)), unit)
    return tracks.assign(
        camera=tracks["camera"].astype(str),
        first_row=first_rows,
        recording=recordings,
        visit=assign_visits(tracks, unit.is_seconds),
        offset=offset,
        entry=entry,
        exit=entry + (tracks["end"] - tracks["start"]),
    )


def _mask_unset_clocks(timestamps: pd.Series, unit: TimeUnit) -> pd.Series:
    """Replace the date-times that are more than `MAX_DATE_DISTANCE` from the bulk with NaN."""
    low, high = timestamps.quantile([0.05, 0.95], "nearest")
    margin = MAX_DATE_DISTANCE + high - low if unit.is_datetime else np.inf
    return timestamps.where(timestamps.between(low - margin, high + margin))


def _concatenate_timelines(tracks: pd.DataFrame) -> pd.Series:
    """Compute each track's start if every timeline began where the previous one ends."""
    timelines = tracks.groupby("timeline")
    starts = timelines["start"].min()
    durations = (timelines["end"].max() - starts).fillna(0)
    return tracks["start"] + tracks["timeline"].map(durations.cumsum() - durations - starts)
