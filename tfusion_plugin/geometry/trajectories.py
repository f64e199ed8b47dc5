"""Box trajectories. Each is a few knots, and a knot is a time, left, top, width and height."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tfusion_plugin.arrays import find_overlaps
from tfusion_plugin.partition import Partition

KNOT_COUNT = 5
"""The number of boxes that a feature file stores for a tracklet, including the first and last."""


@dataclass(frozen=True, eq=False)
class Trajectories:
    """The cameras, times and boxes of T tracklets."""

    camera: np.ndarray
    """[T]: each camera's index."""
    clock: np.ndarray
    """[T]: an index for each camera and recording, within which timestamps are comparable."""
    start: np.ndarray
    """[T], on the site's common clock; NaN where unknown."""
    end: np.ndarray
    track: np.ndarray
    """[T]: an index for each of the tracker's tracks. A track can contain an id switch."""
    knots: np.ndarray
    """[T, K, 5]: the time since `start`, left, top, width and height. All zero without boxes."""

    def __len__(self) -> int:
        return len(self.camera)

    def shift_times(self, offset: np.ndarray) -> Self:
        """Add an `offset` [T] to `start` and `end`."""
        return replace(self, start=self.start + offset, end=self.end + offset)

    def get_trajectories(self, index: np.ndarray) -> np.ndarray:
        """Get the knots [len(index), K, 5] with their times on the common clock."""
        trajectory = self.knots[index].astype(float)
        trajectory[:, :, 0] += self.start[index, None]
        return trajectory

    @cached_property
    def boxed(self) -> np.ndarray:
        """The indices of the tracklets that have times and boxes."""
        return np.flatnonzero(has_boxes(self.knots) & np.isfinite(self.start))

    @cached_property
    def tracks(self) -> Partition:
        """The tracklets, grouped by `track`."""
        return Partition.from_labels(self.track)


def select_knots(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Select evenly stime_per_sized indices [T, KNOT_COUNT] from each `first` to its `last`."""
    return np.linspace(first, last, KNOT_COUNT, axis=1).round().astype(int)


def has_boxes(trajectory: np.ndarray) -> np.ndarray:
    """Mark the trajectories [T, K, 5] that have times and boxes."""
    return (trajectory[:, :, 3:] > 0).all((1, 2)) & np.isfinite(trajectory).all((1, 2))


def interpolate_boxes(trajectory: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Interpolate each trajectory [E, K, 5] at its `time` [E], as a box [E, 4]."""
    index, knot_time = np.arange(len(time)), trajectory[:, :, 0]
    after = (knot_time < time[:, None]).sum(1).clip(1, trajectory.shape[1] - 1)
    low, high = trajectory[index, after - 1], trajectory[index, after]
    fraction = ((time - low[:, 0]) / (high[:, 0] - low[:, 0] + 1e-12)).clip(0, 1)
    return low[:, 1:] + fraction[:, None] * (high[:, 1:] - low[:, 1:])


def get_centres(box: np.ndarray) -> np.ndarray:
    """Get the centre [..., 2] of each box [..., 4] of left, top, width and height."""
    return box[..., :2] + box[..., 2:] / 2


def get_foot_points(box: np.ndarray) -> np.ndarray:
    """Get the middle of each box's lower edge, which lies on the ground plane."""
    return box[..., :2] + box[..., 2:] * [0.5, 1]


def get_sizes(box: np.ndarray) -> np.ndarray:
    """Get the square root of each box's area, the unit of all distances in an image."""
    return np.sqrt(box[..., 2] * box[..., 3])


def compute_displacements(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Compute the distance [E] between the centres of boxes [E, 4], in sizes of the `first`."""
    return np.linalg.norm(get_centres(last) - get_centres(first), axis=1) / get_sizes(first)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the intersection over union [E] of pairs of boxes [E, 4]."""
    low = np.maximum(first[:, :2], second[:, :2])
    high = np.minimum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    intersection = (high - low).clip(0).prod(1)
    return intersection / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - intersection + 1e-12)


def compute_max_iou(box: np.ndarray, clock: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Compute each box's largest intersection over union [N] with another box of its frame."""
    pairs, max_iou = find_overlaps(clock, time, time), np.zeros(len(box))
    iou = compute_iou(*box[pairs])
    for index in pairs:
        np.maximum.at(max_iou, index, iou)
    return max_iou


def estimate_time_unit(duration: np.ndarray, first: np.ndarray, last: np.ndarray) -> float:
    """Estimate how long a moving object takes to cover its own size: about a second for a person.

    Args:
        duration: The time from each `first` box to its `last`, shape [E].
        first: Boxes, shape [E, 4].
        last: Boxes, shape [E, 4].

    Returns:
        The median time per box size, weighted by the distance covered; infinity if nothing moves.
    """
    distance = compute_displacements(first, last)
    is_moving = (duration > 0) & (distance > 0)
    if not is_moving.any():
        return np.inf
    time_per_size, weights = (
        duration[is_moving] / distance[is_moving],
        distance[is_moving].clip(max=1),
    )
    return float(np.quantile(time_per_size, 0.5, weights=weights, method="inverted_cdf"))
