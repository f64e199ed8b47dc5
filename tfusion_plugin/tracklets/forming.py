"""From rows to tracklets: repair the tracker's ids, form the missing tracks, split and pool."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tfusion_plugin.arrays import (
    dot_rows,
    find_overlaps,
    l2_normalize,
    renumber_labels,
    sum_by_group,
)
from tfusion_plugin.columns import find_missing_labels
from tfusion_plugin.geometry.trajectories import (
    KNOT_COUNT,
    compute_max_iou,
    estimate_time_unit,
    has_boxes,
    select_knots,
)
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.tracklets.detections import Detections, Runs
from tfusion_plugin.tracklets.duplicates import chain_duplicates, cluster_duplicates
from tfusion_plugin.tracklets.joining import (
    attach_untracked_rows,
    drop_colliding_ids,
    merge_fragments,
)
from tfusion_plugin.tracklets.settings import DEFAULT_FORMATION, FormationSettings
from tfusion_plugin.tracklets.splitting import (
    cut_at_absences,
    cut_at_appearance_changes,
    cut_at_names,
)
from tfusion_plugin.tracklets.static import merge_static_tracks
from tfusion_plugin.tracklets.stretches import split_into_stretches
from tfusion_plugin.tracklets.tracklets import Tracklets


@dataclass(frozen=True, eq=False)
class Formation:
    """N rows as T tracklets, which have the timestamps of their own clocks."""

    tracklets: Tracklets
    tracklet: np.ndarray
    """[N]: each row's tracklet."""
    first_row: np.ndarray
    """[T]: each tracklet's earliest row."""
    tracker_id: np.ndarray
    """[N]: an index for each id of each clock; -1 for a row without one."""
    is_tracked: np.ndarray
    """[T]: whether a tracklet comes from a tracker's id, and not from near-duplicates."""
    is_coarse: bool
    """Whether several frames have one timestamp, so that touching tracklets may be joined."""


def form_tracklets(
    sightings: Sightings,
    name: np.ndarray | None = None,
    centre: np.ndarray | None = None,
    settings: FormationSettings = DEFAULT_FORMATION,
) -> Formation:
    """Group the rows into tracklets.

    Args:
        sightings: N rows. Their cameras are indexed in sorted order.
        name: An index for each named row and -1 for others, shape [N]. Rows of two names never
            share a tracklet.
        centre: The site's mean unit feature, shape [D], for rows of too few people to estimate it.
        settings: The hyperparameters.
    """
    detections, row_count = Detections.from_sightings(sightings, centre, settings), len(sightings)
    name = np.full(row_count, -1) if name is None else name
    tracker_id = _index_tracker_ids(sightings, detections.clock)
    tracked = _repair_tracks(detections, tracker_id)
    is_tracked = np.bincount(tracked.rows, minlength=row_count) > 0
    tracks = tracked.concatenate(_form_tracks(detections, np.flatnonzero(~is_tracked)))
    is_coarse = detections.has_coarse_timestamps(tracks)

    knots = _get_row_knots(sightings, detections.timestamp)
    runs = cut_at_appearance_changes(detections, tracks)
    runs = cut_at_names(_cut_into_stretches(detections, runs, knots), name)
    start, end = _compute_spans(detections, tracks, runs, knots)
    first_row = runs.rows[runs.first_position]
    features, drift = _pool_features(sightings, runs)
    quality = np.ones(row_count) if sightings.quality is None else sightings.quality
    tracklets = Tracklets(
        features=features,
        camera=np.unique(sightings.camera, return_inverse=True)[1][first_row],
        clock=detections.clock[first_row],
        start=start,
        end=end,
        track=tracks.label[runs.first_position],
        name=np.maximum.reduceat(name[runs.rows], runs.first_position),
        quality=np.bincount(runs.label, quality[runs.rows]) / np.bincount(runs.label),
        drift=drift,
        knots=_pool_knots(runs, knots, start),
        concurrent=_find_concurrent(detections, runs, is_tracked[first_row], start, end, is_coarse),
        track_exponent=settings.track_exponent,
    )
    tracklets = merge_static_tracks(tracklets, settings.static)
    tracklet = np.empty(row_count, int)
    tracklet[runs.rows] = runs.label
    return Formation(tracklets, tracklet, first_row, tracker_id, is_tracked[first_row], is_coarse)


def _index_tracker_ids(sightings: Sightings, clock: np.ndarray) -> np.ndarray:
    """Index each id of each clock; -1 for a row without an id, or with a unique one."""
    if sightings.track is None:
        return np.full(len(sightings), -1)
    index = np.unique(sightings.track, return_inverse=True)[1]
    index = renumber_labels(clock * len(sightings) + index)
    is_alone = np.bincount(index)[index] == 1 if sightings.span is None else False
    return np.where(find_missing_labels(sightings.track) | is_alone, -1, index)


def _repair_tracks(detections: Detections, tracker_id: np.ndarray) -> Runs:
    rows = np.flatnonzero(tracker_id >= 0)
    runs = cut_at_absences(detections, detections.group_rows(rows, tracker_id[rows]))
    runs = merge_fragments(detections, drop_colliding_ids(detections, runs))
    return attach_untracked_rows(detections, runs)


def _form_tracks(detections: Detections, rows: np.ndarray) -> Runs:
    is_timed = np.isfinite(detections.timestamp[rows])
    timed = cut_at_absences(detections, chain_duplicates(detections, rows[is_timed]))
    return timed.concatenate(cluster_duplicates(detections, rows[~is_timed]))


def _get_row_knots(sightings: Sightings, timestamp: np.ndarray) -> np.ndarray:
    """Get each row's trajectory [N, K, 5] on its clock, or its one box. K is 0 without boxes."""
    if sightings.trajectory is not None:
        knots = sightings.trajectory.astype(float)
    elif sightings.box is not None:
        knots = np.pad(sightings.box.astype(float), ((0, 0), (1, 0)))[:, None]
    else:
        return np.empty((len(sightings), 0, 5))
    knots[:, :, 0] += timestamp[:, None]
    return knots


def _cut_into_stretches(detections: Detections, runs: Runs, knots: np.ndarray) -> Runs:
    """Cut the runs that have boxes into stretches. A row with a trajectory already is one."""
    if knots.shape[1] != 1:
        return runs.cut_at(has_boxes(knots)[runs.rows] & (knots.shape[1] > 0))
    has_box = np.logical_and.reduceat(has_boxes(knots)[runs.rows], runs.first_position)[runs.label]
    boxed = runs.take(has_box)
    time, box = knots[boxed.rows, 0, 0], knots[boxed.rows, 0, 1:]
    later = np.minimum(np.arange(len(time)) + KNOT_COUNT, boxed.last_position[boxed.label])
    if not np.isfinite(unit := estimate_time_unit(time[later] - time, box, box[later])):
        return runs
    unit = max(unit, 2 * detections.compute_median_step(boxed))
    max_iou = compute_max_iou(box, detections.clock[boxed.rows], time)
    is_cut = np.zeros(len(runs.rows), bool)
    is_cut[has_box] = split_into_stretches(
        boxed.is_first, time / unit, max_iou, settings=detections.settings.stretches
    )
    return runs.cut_at(is_cut)


def _compute_spans(
    detections: Detections, tracks: Runs, runs: Runs, knots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute when each run begins and ends. A track's `span` extends its first and last run."""
    timestamp = detections.timestamp[runs.rows]
    start = np.where(tracks.is_first, detections.track_start[runs.rows], timestamp)
    end = np.where(np.roll(tracks.is_first, -1), detections.track_end[runs.rows], timestamp)
    if knots.shape[1] > 1:
        has_trajectory = has_boxes(knots)[runs.rows]
        start = np.where(has_trajectory, knots[runs.rows, 0, 0], start)
        end = np.where(has_trajectory, knots[runs.rows, -1, 0], end)
    return np.fmin.reduceat(start, runs.first_position), np.fmax.reduceat(end, runs.first_position)


def _pool_features(sightings: Sightings, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Compute each run's mean direction, weighted by quality and precision, and its drift."""
    weight = np.ones(len(sightings)) if sightings.quality is None else sightings.quality + 1e-3
    if (variance := sightings.compute_uncertainty()) is not None:
        weight = weight / (variance + 1e-12)
    features = np.empty((len(runs), sightings.features.shape[1]), np.float16)
    drift = np.empty(len(runs), np.float32)
    for positions in runs.split_batches():
        batch = runs.take(positions)
        index = runs.label[positions.start] + np.arange(len(batch))
        vectors = l2_normalize(sightings.features[batch.rows])
        features[index] = l2_normalize(
            sum_by_group(vectors, batch.label, weight=weight[batch.rows])
        )
        first, last = vectors[batch.first_position], vectors[batch.last_position]
        pairs = (first, last), (first, features[index]), (last, features[index])
        drift[index] = 1 - np.min([dot_rows(*pair) for pair in pairs], axis=0)
    return features, np.where(runs.first_position < runs.last_position, drift, np.nan)


def _pool_knots(runs: Runs, knots: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Select `KNOT_COUNT` of the knots of each run's rows, with times since the run's `start`."""
    if not (knots_per_row := knots.shape[1]):
        return np.broadcast_to(np.float32(0), (len(runs), 1, 5))
    first, stop = knots_per_row * runs.first_position, knots_per_row * (runs.last_position + 1)
    position, knot = np.divmod(select_knots(first, stop - 1), knots_per_row)
    pooled = knots[runs.rows[position], knot]
    pooled[:, :, 0] -= start[:, None]
    return np.where(has_boxes(pooled)[:, None, None], pooled, 0).astype(np.float32)


def _find_concurrent(
    detections: Detections,
    runs: Runs,
    is_tracked: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    is_coarse: bool,
) -> csr_array:
    """Pair the runs of one clock that overlap in time. One without an id is only its rows."""
    has_interval = runs.is_first | ~is_tracked[runs.label]
    rows, run = runs.rows[has_interval], runs.label[has_interval]
    start, end = (
        np.where(is_tracked[run], t[run], detections.timestamp[rows]) for t in (start, end)
    )
    first, second = run[find_overlaps(detections.clock[rows], start, end, closed=not is_coarse)]
    is_pair = first != second
    return csr_array((is_pair[is_pair], (first[is_pair], second[is_pair])), (len(runs),) * 2)
