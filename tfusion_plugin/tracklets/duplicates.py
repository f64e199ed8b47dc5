"""Tracks for rows without a tracker's id, from near-duplicates in one camera."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfusion_plugin.arrays import argmax_by_group
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.detections import Detections, Runs, draw_pairs_within_clocks

WINDOW_SIZE = 64
"""A row's successor is among this many following rows of its clock."""
BATCH_SIZE = 256
PROBE_COUNT = 128
"""The number of windows from which the threshold is estimated."""
UNTIMED_BATCH_SIZE = 4096
"""Rows without a time are compared with this many of their camera, in the order of the file."""


def chain_duplicates(detections: Detections, rows: np.ndarray) -> Runs:
    """Form tracks by joining each of the `rows` to a near-duplicate in the following frames."""
    order, settings = detections.sort_by_clock(rows), detections.settings
    threshold, is_coarse = _estimate_threshold(detections, order)
    edges = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for start in range(0, len(order) if threshold < 1 else 0, BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE + WINDOW_SIZE]
        cosine, is_later = _compare_with_following(detections, batch, BATCH_SIZE)
        cosine = cosine if is_coarse else np.where(is_later, cosine, -1)
        near_best = cosine.max(1, keepdims=True) - settings.cosine_tolerance
        is_near = cosine > np.maximum(threshold, near_best)
        source = np.flatnonzero(is_near.any(1))
        step = is_near[source].argmax(1)
        if not is_coarse:  # take the most similar row of that frame
            window = (start + 1 + source[:, None] + np.arange(WINDOW_SIZE)).clip(max=len(order) - 1)
            timestamps = detections.timestamp[order[window]]
            is_in_frame = timestamps == timestamps[np.arange(len(source)), step, None]
            step = np.where(is_in_frame, cosine[source], -1).argmax(1)
        edges.append((start + source, start + source + 1 + step, cosine[source, step]))
    source, target, cosine = (np.concatenate(column) for column in zip(*edges, strict=True))
    best = argmax_by_group(target, cosine)
    return detections.group_rows(
        order, Partition.from_edges(len(order), source[best], target[best]).label
    )


def cluster_duplicates(detections: Detections, rows: np.ndarray) -> Runs:
    """Form tracks of `rows` without a time: each joins the most central of its near-duplicates.

    The relation is not closed transitively: without timestamps, that would join different people.
    """
    rows = rows[detections.clock[rows].argsort(kind="stable")]
    leader, settings = np.arange(len(detections.clock)), detections.settings
    for clock_rows in np.split(rows, np.flatnonzero(np.diff(detections.clock[rows])) + 1):
        for start in range(0, len(clock_rows), UNTIMED_BATCH_SIZE):
            batch = detections.sort_by_clock(clock_rows[start : start + UNTIMED_BATCH_SIZE])
            vectors = detections.centre_features(batch)
            is_duplicate = vectors @ vectors.T > settings.duplicate_cosine
            np.fill_diagonal(is_duplicate, True)
            by_centrality = np.argsort(-is_duplicate.sum(1), kind="stable")
            leader[batch] = batch[by_centrality[is_duplicate[:, by_centrality].argmax(1)]]
    return detections.group_rows(rows, leader[rows])


def _estimate_threshold(detections: Detections, order: np.ndarray) -> tuple[float, bool]:
    """Find the cosine that best separates following rows from distant ones.

    Also return whether the timestamps are too coarse to separate frames.
    """
    settings = detections.settings
    if len(order) < 4 * WINDOW_SIZE:
        return settings.duplicate_cosine, False
    maxima, starts = [], np.arange(0, len(order), WINDOW_SIZE)
    for start in starts[:: len(starts) // PROBE_COUNT + 1]:
        batch = order[start : start + 2 * WINDOW_SIZE]
        cosine, is_later = _compare_with_following(detections, batch, WINDOW_SIZE)
        # The controls lie half of the rows away: in another camera, or at another time.
        distant = order[(start + len(order) // 2 + np.arange(WINDOW_SIZE)) % len(order)]
        probes, controls = map(detections.centre_features, (batch[:WINDOW_SIZE], distant))
        simultaneous = np.where(is_later, -1, cosine)
        maxima.append(np.stack([cosine.max(1), (probes @ controls.T).max(1), simultaneous.max(1)]))
    following, control, simultaneous = np.hstack(maxima)
    # Different people in one camera share its lighting, which the distant rows may lack.
    random_pairs = order[draw_pairs_within_clocks(detections.clock[order])]
    lighting = np.median(detections.compute_cosines(*random_pairs))
    control += lighting.clip(0, settings.min_duplicate_cosine) * (1 - control)
    thresholds = np.linspace(1, settings.min_duplicate_cosine, 51)[:, None]
    is_hit, is_false = following > thresholds, control > thresholds
    true_count, false_count = (is_hit & ~is_false).sum(1), (is_false & ~is_hit).sum(1)
    benefit = true_count - settings.false_link_cost * false_count
    threshold = float(thresholds[benefit.argmax(), 0])
    repeat_count, link_count = (simultaneous > threshold).sum(), (following > threshold).sum()
    return threshold, bool(repeat_count > settings.coarse_fraction * link_count)


def _compare_with_following(
    detections: Detections, batch: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the cosines [row_count, WINDOW_SIZE] to the following rows, and which are later."""
    vectors, sources = detections.centre_features(batch), batch[:row_count, None]
    is_same_clock = detections.clock[sources] == detections.clock[batch]
    cosine = np.where(is_same_clock, vectors[:row_count] @ vectors.T, -1)
    is_later = detections.timestamp[sources] < detections.timestamp[batch]
    return _extract_band(cosine), _extract_band(is_later) > 0


def _extract_band(matrix: np.ndarray) -> np.ndarray:
    """Take the `WINDOW_SIZE` entries past the diagonal of each row; -1 beyond the matrix."""
    padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, WINDOW_SIZE)), constant_values=-1)
    row = np.arange(len(matrix))
    return sliding_window_view(padded, WINDOW_SIZE, axis=1)[row, row + 1]
