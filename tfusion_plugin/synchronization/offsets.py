"""One offset for each camera and recording, which puts all tracks on a common clock for linking."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from tfusion_plugin.labels import encode_clocks
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.clocks import Clocks

SAMPLE_SIZE = 16_000
"""Where each camera has one clock, a period of this many tracks determines its offset."""

TimeEstimator = Callable[[Sightings], np.ndarray]
"""Returns the times [N] of some sightings on a common clock, or NaN where it cannot align them."""


def estimate_offsets(
    tracks: Sightings, features: np.ndarray, estimate_times: TimeEstimator
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate what to add to each track's timestamps.

    A clock that `estimate_times` cannot align keeps its timestamps. That is safe, because linking
    tests for itself whether time deltas are informative.

    Args:
        tracks: A row for each of M tracks. Their features are not read.
        features: Shape [M, D]. They come separately, as `Sightings` would copy them to float32.
        estimate_times: Aligns the clocks.

    Returns:
        The offsets [M], and the index of the timeline [M] that each puts its track on.
    """
    timestamps = tracks.get_timestamps()
    names, clock = encode_clocks(tracks)
    if np.isnan(timestamps).all() or len(names) == 1:
        return np.zeros(len(tracks)), np.zeros(len(tracks), int)
    clocks = Clocks.from_timestamps(names, clock, timestamps)
    clocks = replace(clocks, timeline=np.arange(len(names))).assume_synchronized()
    default = pd.Series(clocks.align_timestamps(clock, timestamps) - timestamps)
    rows = np.arange(len(tracks))
    if len(names) == len({*names[:, 0]}) and len(rows) > SAMPLE_SIZE:
        by_time = timestamps.argsort()[: np.isfinite(timestamps).sum()]
        rows = by_time[max(len(by_time) - SAMPLE_SIZE, 0) // 2 :][:SAMPLE_SIZE]
    times = estimate_times(replace(tracks.take(rows), features=features[rows]))
    estimated = pd.Series(times - timestamps[rows], rows).reindex(default.index)
    estimated = estimated.groupby(clock).transform("median")

    # An unaligned clock moves with the aligned ones of its timeline, or else beyond all of them.
    by_timeline = (estimated - default).groupby(clocks.timeline[clock])
    shift = by_timeline.transform("quantile", 0.5, "lower")
    isolating_shift = np.nan_to_num(estimated.max() - default.min() + 10 * clocks.max_time_delta)
    completed = estimated.fillna(default + shift.fillna(isolating_shift))
    offset = completed.groupby(clock).transform("median").fillna(0).to_numpy()

    time = timestamps + offset
    order = time.argsort()
    starts_timeline = np.diff(time[order], prepend=np.nan) > clocks.max_time_delta
    timeline = (starts_timeline.cumsum() * (tracks.recording is not None))[order.argsort()]
    return offset - offset[np.nanargmin(time)], timeline
