"""Cuts of tracks at possible id switches: absences, changes of appearance, and of the name."""

import numpy as np

from tfusion_plugin.arrays import argmax_by_group, dot_rows, l2_normalize
from tfusion_plugin.tracklets.detections import Detections, Runs
from tfusion_plugin.tracklets.settings import DEFAULT_FORMATION

ABSENCE_STEPS = DEFAULT_FORMATION.absence_steps


def cut_at_absences(detections: Detections, runs: Runs) -> Runs:
    """Begin a new run wherever an id returns after an absence."""
    rows = runs.rows
    step = np.append(np.nan, detections.track_start[rows[1:]] - detections.track_end[rows[:-1]])
    step[runs.is_first] = np.nan
    if not (step > 0).any():
        return runs
    pause = detections.settings.absence_steps * np.median(step[step > 0])
    bursts, timestamp = runs.cut_at(step > pause).first_position, detections.timestamp[rows]
    duration = np.fmax.reduceat(timestamp, bursts) - timestamp[bursts]
    median_duration = np.median(duration[duration > 0]) if (duration > 0).any() else 0
    # Rows with a span come from a tracker's file, in which the absences are already marked.
    has_span = (detections.track_end > detections.track_start)[rows]
    return runs.cut_at((step > max(pause, median_duration)) | (has_span & (step > 0)))


def cut_at_appearance_changes(detections: Detections, runs: Runs) -> Runs:
    """Begin a new run wherever the rows before and after are as dissimilar as two people."""
    pending, threshold = np.arange(len(runs.rows)), None
    for _ in range(detections.settings.max_split_depth):
        position, cosine, control = _find_change_points(detections, runs.take(pending))
        if threshold is None:
            min_fraction = detections.settings.min_switch_fraction
            threshold = _estimate_threshold(cosine, control, min_fraction)
        is_cut = np.zeros(len(runs.rows), bool)
        is_cut[pending[position[cosine < threshold]]] = True
        pending = np.flatnonzero(np.isin(runs.label, runs.label[is_cut]))
        runs = runs.cut_at(is_cut)
        if not len(pending):
            break
    return runs


def cut_at_names(runs: Runs, name: np.ndarray) -> Runs:
    """Begin a new run at each row whose `name` [N] differs from the previous one of its run."""
    name, is_cut = name[runs.rows], np.zeros(len(runs.rows), bool)
    named = np.flatnonzero(name >= 0)
    is_cut[named[1:]] = (np.diff(name[named]) != 0) & (np.diff(runs.label[named]) == 0)
    return runs.cut_at(is_cut)


def _find_change_points(detections: Detections, runs: Runs) -> tuple[np.ndarray, ...]:
    """Find each run's likeliest change point, the cosine across it, and that to another run."""
    results = [(np.empty(0, int), np.empty(0), np.empty(0))]
    for positions in runs.split_batches():
        batch = runs.take(positions)
        run, first = batch.label, batch.first_position
        vectors = detections.centre_features(batch.rows)
        prefix_sum = vectors.cumsum(0)
        run_sum = np.diff(prefix_sum[batch.last_position], axis=0, prepend=np.float32(0))
        prefix_sum -= vectors
        prefix_sum -= prefix_sum[first][run]
        prefix_square, prefix_dot_total = (
            dot_rows(prefix_sum, prefix_sum),
            dot_rows(prefix_sum, run_sum[run]),
        )
        suffix_square = (
            dot_rows(run_sum, run_sum)[run] - 2 * prefix_dot_total + prefix_square
        ).clip(1e-12)
        size, prefix_size = np.bincount(run), np.arange(len(run)) - first[run]
        explained = prefix_square / prefix_size.clip(1) + suffix_square / (size[run] - prefix_size)
        best = argmax_by_group(run, np.where(prefix_size > 0, explained, -1))[size > 1]
        norms = np.sqrt(prefix_square[best].clip(1e-12) * suffix_square[best])
        # The control is not the very next run, which may be the same person's next fragment.
        means = l2_normalize(run_sum)
        control = dot_rows(means, np.roll(means, len(means) // 3 + 1, 0))[1:]
        results.append(
            (best + positions.start, (prefix_dot_total - prefix_square)[best] / norms, control)
        )
    return tuple(np.concatenate(column) for column in zip(*results, strict=True))


def _estimate_threshold(cosines: np.ndarray, controls: np.ndarray, min_fraction: float) -> float:
    """Find the cosine below which cutting makes the fewest errors, given negative `controls`."""
    if len(controls) < 10 or not len(cosines):
        return -np.inf
    cosines, controls = np.sort(cosines), np.sort(controls)
    # Half of all switches lie below the controls' median, and almost no pure track (Storey, 2002).
    switch_fraction = np.clip(2 * np.mean(cosines < np.median(controls)), min_fraction, 1)
    thresholds = np.quantile(controls, np.linspace(0, 0.99, 100))
    detected = switch_fraction * controls.searchsorted(thresholds) / len(controls)
    benefit = 2 * detected - cosines.searchsorted(thresholds) / len(cosines)
    return float(thresholds[benefit.argmax()])
