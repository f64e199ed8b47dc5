"""Motion continuity: the odds that one tracklet continues another in the same camera."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfusion_plugin.arrays import expand_ranges, find_overlaps, make_sort_key
from tfusion_plugin.geometry.trajectories import (
    Trajectories,
    compute_iou,
    estimate_time_unit,
    get_centres,
    get_sizes,
    interpolate_boxes,
)


@dataclass(frozen=True)
class MotionSettings:
    """Hyperparameters of continuity. In one time unit, a person moves by one box size."""

    tracker_odds: float = 200.0
    """The odds that a tracker's id stays on one person while no other box is near."""
    uncertain_odds: float = 3.0
    """Those odds at a crossing, after a missed detection, or at a change of appearance."""
    uncertain_iou: float = 1 / 3
    """The intersection over union with another box at which `uncertain_odds` apply."""
    uncertain_pause: float = 0.5
    """The time units without a detection after which `uncertain_odds` apply."""
    motion_odds: float = 5.0
    """The odds of a tracklet with another id that begins at once, at the predicted position."""
    max_pause: float = 4.0
    """In time units. After a longer pause, a predicted position is uninformative."""
    position_std: float = 0.3
    """The error of a predicted position without a pause, in box sizes."""
    speed_std: float = 0.5
    """The growth of that error during a pause, in box sizes per time unit."""
    log_size_std: float = 0.3
    """The error of the logarithm of a predicted box size."""
    candidate_count: int = 32
    """The maximum number of successors that are scored for a tracklet, to bound the cost."""


DEFAULT_MOTION = MotionSettings()


class Edges(NamedTuple):
    """Pairs [E] of tracklets, with the odds that the target follows from the source."""

    source: np.ndarray
    target: np.ndarray
    odds: np.ndarray

    @classmethod
    def create_empty(cls) -> Edges:
        """Create a set without edges."""
        return cls(np.empty(0, int), np.empty(0, int), np.empty(0))

    def take(self, index: np.ndarray) -> Edges:
        """Select the edges `index`."""
        return Edges(*(column[index] for column in self))

    def concatenate(self, other: Edges) -> Edges:
        """Append the edges of `other`."""
        return Edges(*map(np.append, self, other, strict=True))


def estimate_site_time_unit(tracklets: Trajectories) -> float:
    """Estimate the time in which a moving object covers its own size; infinite if none moves."""
    knots = tracklets.knots[tracklets.boxed]
    return estimate_time_unit(knots[:, -1, 0] - knots[:, 0, 0], knots[:, 0, 1:], knots[:, -1, 1:])


def find_continuations(tracklets: Trajectories, settings: MotionSettings = DEFAULT_MOTION) -> Edges:
    """Find the candidates for each tracklet's continuation, by tracker's id and by motion."""
    source, target = tracklets.tracks.consecutive_pairs
    odds = np.full(len(source), settings.uncertain_odds)
    if not np.isfinite(time_unit := estimate_site_time_unit(tracklets)):
        return Edges(source, target, odds)
    is_boxed = np.isin(source, tracklets.boxed) & np.isin(target, tracklets.boxed)
    before, after = source[is_boxed], target[is_boxed]
    pause = tracklets.start[after] - tracklets.end[before]
    missed_time = (pause - np.median(pause) if len(pause) else pause).clip(0) / time_unit
    iou = _compute_boundary_iou(tracklets)
    risk = np.maximum(iou[before, 1], iou[after, 0]) / settings.uncertain_iou
    risk = (risk + missed_time / settings.uncertain_pause).clip(max=1)
    odds[is_boxed] = settings.tracker_odds ** (1 - risk) * settings.uncertain_odds**risk
    return Edges(source, target, odds).concatenate(
        _find_motion_edges(tracklets, time_unit, settings)
    )


def _compute_boundary_iou(tracklets: Trajectories) -> np.ndarray:
    """Compute the largest overlap [T, 2] with another track at each tracklet's start and end."""
    boxed, max_iou = tracklets.boxed, np.zeros((len(tracklets), 2))
    pairs = boxed[
        find_overlaps(tracklets.clock[boxed], tracklets.start[boxed], tracklets.end[boxed])
    ]
    anchor, other = np.hstack([pairs, pairs[::-1]])
    trajectory = tracklets.get_trajectories(other)
    for knot, time in ((0, tracklets.start), (-1, tracklets.end)):
        iou = compute_iou(
            tracklets.knots[anchor, knot, 1:], interpolate_boxes(trajectory, time[anchor])
        )
        np.maximum.at(max_iou[:, knot], anchor, iou)
    return max_iou


def _find_motion_edges(
    tracklets: Trajectories, time_unit: float, settings: MotionSettings
) -> Edges:
    """Score the tracklets of other ids that begin soon after one ends, along its heading."""
    boxed = tracklets.boxed
    boxed = boxed[np.lexsort((tracklets.start[boxed], tracklets.clock[boxed]))]
    start, end = (
        make_sort_key(tracklets.clock[boxed], t[boxed]) for t in (tracklets.start, tracklets.end)
    )
    low, high = (
        start.searchsorted(end + 1j * t, "right") for t in (0, settings.max_pause * time_unit)
    )
    target, source = boxed[
        np.stack(expand_ranges(low, (high - low).clip(0, settings.candidate_count)))
    ]
    is_other_track = tracklets.track[source] != tracklets.track[target]
    source, target = source[is_other_track], target[is_other_track]

    pause = (tracklets.start[target] - tracklets.end[source]) / time_unit
    knots = tracklets.knots
    duration = (knots[:, -1, 0] - knots[:, 0, 0]) / time_unit
    shift = get_centres(knots[:, -1, 1:]) - get_centres(knots[:, 0, 1:])
    # The velocity shrinks to 0 where it was observed only briefly.
    velocity = (shift[source] + shift[target]) / (duration[source] + duration[target] + 1)[:, None]
    last, first = knots[source, -1, 1:], knots[target, 0, 1:]
    error = get_centres(first) - get_centres(last) - pause[:, None] * velocity
    variance = settings.position_std**2 + (settings.speed_std * pause) ** 2
    squared_error = (error**2).sum(1) / (get_sizes(last) * get_sizes(first) * variance)
    squared_error += (np.log(get_sizes(first) / get_sizes(last)) / settings.log_size_std) ** 2
    odds = (
        settings.motion_odds * settings.position_std**2 / variance * (1 + squared_error / 4) ** -3.5
    )
    return Edges(source, target, odds).take(odds > 0.01)
