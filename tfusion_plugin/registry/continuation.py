"""Tracks that continue in a later call: find the stored tracklet of each, and extend it."""

import numpy as np

from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.geometry.trajectories import has_boxes
from tfusion_plugin.registry.table import Columns, TrackletTable, hash_clocks
from tfusion_plugin.tracklets.detections import DUPLICATE_COSINE
from tfusion_plugin.tracklets.splitting import ABSENCE_STEPS


def find_continued_tracklets(table: TrackletTable, new: Columns) -> np.ndarray:
    """Find the index of the stored tracklet that each `new` one continues, or -1.

    The two have the same clock and tracker id, with no absence in between. Without boxes they are
    pooled into one tracklet, which the linker cannot split again, so they must also be similar.
    """
    continued, is_boxed = np.full(len(new["size"]), -1), has_boxes(new["knots"])
    clock = hash_clocks(new["camera"], new["recording"])
    median_duration = _compute_median_duration(table)
    for key in np.unique(clock):
        same_clock = np.flatnonzero(table["clock"] == key)
        tracker_ids = table["tracker"][same_clock]
        stored_ids = set(tracker_ids) - {""}
        for row in np.flatnonzero(clock == key).tolist():
            if new["tracker"][row] not in stored_ids:
                continue
            same_id = same_clock[tracker_ids == new["tracker"][row]]
            pause = np.maximum(
                new["first"][row] - table["last"][same_id],
                table["first"][same_id] - new["last"][row],
            )
            index, pause = same_id[pause.argsort()[0]], np.fmin.reduce(pause)
            step = np.fmax(_compute_mean_step(table, index), _compute_mean_step(new, row))
            max_pause = np.fmax(ABSENCE_STEPS * step, median_duration)
            names = {table["name"][index], new["name"][row]} - {""}
            if (
                len(names) < 2
                and (pause <= max_pause or (pause > 0 and not max_pause))
                and (is_boxed[row] or is_similar(table, index, new["features"][row], max_pause))
            ):
                continued[row] = index
    return continued


def extend_tracklet(table: TrackletTable, index: int, new: Columns, row: int) -> None:
    """Pool the tracklet `row` of `new` into the stored tracklet at `index`."""
    indices, size = np.array([index]), np.array([table["size"][index], new["size"][row]])
    features = np.stack([table["features"][index], new["features"][row]], dtype=float)
    table.update(
        indices,
        features=l2_normalize(size[None] @ features),
        size=size.sum(),
        drift=np.fmax(table["drift"][index], new["drift"][row]),
        first=min(table["first"][index], new["first"][row]),
        last=max(table["last"][index], new["last"][row]),
    )
    digests = table.fetch_column("digests", indices)[0] + new["digests"][row]
    query = "UPDATE tracks SET digests = ? WHERE id = ?"
    table.file.connection.execute(query, [digests, int(table["id"][index])])


def get_recent_features(table: TrackletTable) -> np.ndarray:
    """Get the features [recent_count, D] of the latest tracklets, as float32."""
    return table["features"][-table.config.recent_count :].astype(np.float32)


def _compute_median_duration(table: TrackletTable) -> float:
    """Compute the median duration of the recent tracklets of several sightings, or 0."""
    recent = slice(-table.config.recent_count, None)
    durations = (table["last"][recent] - table["first"][recent])[table["size"][recent] > 1]
    return np.median(durations[durations > 0]) if (durations > 0).any() else 0


def _compute_mean_step(columns: TrackletTable | Columns, index: int) -> float:
    """Compute the mean time between two consecutive sightings of a tracklet."""
    return (columns["last"][index] - columns["first"][index]) / max(columns["size"][index] - 1, 1)


def is_similar(table: TrackletTable, index: int, features: np.ndarray, max_pause: float) -> bool:
    """Compare `features` with a stored tracklet. If `max_pause` is 0, require a near-duplicate."""
    recent = get_recent_features(table)
    centre = recent.mean(0) if len(table) >= table.config.min_recent_count else 0
    gallery = l2_normalize(np.vstack([table["features"][index], recent]) - centre)
    cosine = gallery @ l2_normalize(features[None].astype(np.float32) - centre)[0]
    if not max_pause:
        return cosine[0] > DUPLICATE_COSINE
    threshold = np.quantile(cosine[1:], table.config.continuation_quantile, method="lower")
    return cosine[0] >= threshold - 1e-6
