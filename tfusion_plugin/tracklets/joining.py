"""Repairs of a tracker's ids by near-duplicates: collisions, fragments and rows without an id."""

import numpy as np

from tfusion_plugin.arrays import argmax_by_group, expand_ranges, make_sort_key, select_mutual_best
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.detections import Detections, Runs, draw_pairs_within_clocks

CONTROL_PAIR_COUNT = 8192
"""The number of random boundaries that show how similar different people can be."""


def drop_colliding_ids(detections: Detections, runs: Runs) -> Runs:
    """Drop the ids that two people have in one frame, so that their rows are tracked again."""
    if detections.has_coarse_timestamps(runs):
        return runs
    repeats = detections.find_repeated_timestamps(runs)
    cosine = detections.compute_cosines(runs.rows[repeats], runs.rows[repeats - 1])
    collisions = repeats[cosine < detections.settings.duplicate_cosine]
    return runs.take(~np.isin(runs.label, runs.label[collisions]))


def merge_fragments(detections: Detections, runs: Runs) -> Runs:
    """Join each track to the one that continues it under a new id."""
    settings = detections.settings
    if np.isnan(pause := settings.absence_steps * detections.compute_median_step(runs)):
        return runs
    head, tail = runs.rows[runs.first_position], runs.rows[runs.last_position]
    start = make_sort_key(detections.clock[head], detections.track_start[head])
    end = make_sort_key(detections.clock[tail], detections.track_end[tail])
    order = np.flatnonzero(np.isfinite(start))
    order = order[start[order].argsort()]
    low, high = (
        start[order].searchsorted(end[order] + time_delta, "right")
        for time_delta in (0, 1j * pause)
    )
    candidate_count = (high - low).clip(0, settings.successor_count)
    target, source = order[np.stack(expand_ranges(low, candidate_count))]
    cosine = detections.compute_cosines(tail[source], head[target])
    # The earlier candidate wins a near tie, since a skipped fragment would overlap its own track.
    delay = (start[target] - end[source]).imag
    score = cosine - settings.cosine_tolerance * settings.absence_steps * delay / pause

    def merge_above(threshold: float) -> np.ndarray:
        edges = np.flatnonzero(cosine > threshold)
        edges = edges[select_mutual_best(source[edges], target[edges] + len(runs), score[edges])]
        return Partition.from_edges(len(runs), source[edges], target[edges]).label

    tentative = merge_above(settings.min_boundary_cosine)[order]
    threshold = _estimate_boundary_threshold(
        detections, tail[order], head[order], tentative, cosine
    )
    return detections.group_rows(runs.rows, merge_above(threshold)[runs.label])


def attach_untracked_rows(detections: Detections, runs: Runs) -> Runs:
    """Add each row without an id to the track that it nearly duplicates.

    Trackers withhold the id in a track's first frames, and in frames of low confidence.
    """
    timestamp = detections.timestamp
    untracked = np.setdiff1d(np.flatnonzero(np.isfinite(timestamp)), runs.rows)
    pause = detections.settings.absence_steps * detections.compute_median_step(runs)
    if not len(untracked) or np.isnan(pause):
        return runs
    is_timed = np.isfinite(timestamp[runs.rows])
    tracked, track = runs.rows[is_timed], runs.label[is_timed]
    row, position = _find_nearest_rows(detections, untracked, tracked, track, pause)
    neighbour, target = tracked[position], track[position]
    cosine = detections.compute_cosines(row, neighbour)
    is_coarse = detections.has_coarse_timestamps(runs)
    is_other_frame = is_coarse | (timestamp[row] != timestamp[neighbour])
    threshold = _estimate_attachment_threshold(detections, tracked, track)
    pairs = np.flatnonzero(is_other_frame & (cosine > threshold))
    pairs = pairs[argmax_by_group(row[pairs], cosine[pairs])]
    if not is_coarse:  # a track takes one row of a frame
        frame = make_sort_key(target[pairs], timestamp[row[pairs]])
        pairs = pairs[argmax_by_group(frame, cosine[pairs])]
    rows = np.append(runs.rows, row[pairs])
    return detections.group_rows(rows, np.append(runs.label, target[pairs]))


def _find_nearest_rows(
    detections: Detections, untracked: np.ndarray, rows: np.ndarray, track: np.ndarray, pause: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each `untracked` row with its nearest of `rows` in every track within a `pause`."""
    untracked, timestamp = detections.sort_by_clock(untracked), detections.timestamp[rows]
    head = np.flatnonzero(np.diff(track, prepend=-1))
    tail = np.append(head[1:], len(track)) - 1
    untracked_key, key = (
        make_sort_key(detections.clock[subset], detections.timestamp[subset])
        for subset in (untracked, rows)
    )
    low = untracked_key.searchsorted(key[head] - 1j * pause)
    high = untracked_key.searchsorted(key[tail] + 1j * pause, "right")
    index, run = expand_ranges(low, high - low)
    head, tail, time = head[run], tail[run], detections.timestamp[untracked[index]]
    after = make_sort_key(track, timestamp).searchsorted(make_sort_key(track[head], time))
    after = after.clip(head, tail)
    before = np.maximum(after - 1, head)
    is_after_nearer = timestamp[after] - time <= time - timestamp[before]
    return untracked[index], np.where(is_after_nearer, after, before)


def _estimate_attachment_threshold(
    detections: Detections, rows: np.ndarray, track: np.ndarray
) -> float:
    """Find the cosine that the rows of two tracks in one camera rarely reach."""
    settings = detections.settings
    order = np.lexsort((detections.timestamp[rows], detections.clock[rows]))
    pairs = order[draw_pairs_within_clocks(detections.clock[rows[order]])]
    cosine = detections.compute_cosines(*rows[pairs[:, track[pairs[0]] != track[pairs[1]]]])
    if not len(cosine):
        return settings.duplicate_cosine
    threshold = np.quantile(cosine, 1 - settings.false_attachment_rate)
    return float(threshold.clip(settings.min_duplicate_cosine, settings.duplicate_cosine))


def _estimate_boundary_threshold(
    detections: Detections,
    tail: np.ndarray,
    head: np.ndarray,
    tentative_track: np.ndarray,
    cosine: np.ndarray,
) -> float:
    """Find the threshold above which the boundaries' `cosine` far outnumbers random pairs'.

    The tracks are sorted by clock and time. Two of one `tentative_track` are no control pair.
    """
    settings = detections.settings
    if not (cosine > settings.min_boundary_cosine).any():
        return 1.0
    source, target = draw_pairs_within_clocks(detections.clock[head], CONTROL_PAIR_COUNT)
    is_control = (target < source) & (tentative_track[source] != tentative_track[target])
    control = detections.compute_cosines(tail[source[is_control]], head[target[is_control]])
    thresholds = np.linspace(1, settings.min_boundary_cosine, 31)[:, None]
    false_count = ((control > thresholds).sum(1) + 0.5) / (len(control) + 1) * len(cosine)
    benefit = (cosine > thresholds).sum(1) - settings.false_link_cost * false_count
    return float(thresholds[benefit.argmax(), 0])
