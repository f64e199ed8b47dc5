"""Detection of clock steps during a recording, such as a change to daylight saving time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfusion_plugin.arrays import expand_ranges
from tfusion_plugin.partition import Partition
from tfusion_plugin.transit.traffic import Traffic

SAMPLE_SIZE = 300


@dataclass(frozen=True)
class StepSettings:
    """Hyperparameters of clock step detection. A delta within the window is consistent."""

    neighbour_count: int = 8
    """A track is compared with this many of its person's tracks before and after it."""
    window_quantile: float = 0.35
    """The quantile of the deltas to a person's nearest track that is a typical transit time."""
    window_factor: float = 3.0
    """The window, in typical transit times."""
    min_step_windows: float = 8.0
    """The minimum step, in windows. The transit model learns a smaller one as a further mode."""
    min_track_count: int = 8
    """On each side of a step, this many more tracks must be consistent with it than without."""
    min_agreement: float = 0.8
    """The fraction of one side's votes that must agree, which excludes periodic returns."""
    max_step_count: int = 16
    """The maximum number of steps that are corrected on a site."""


DEFAULT_STEPS = StepSettings()


class ClockStep(NamedTuple):
    """A change of one camera's clock."""

    camera: int
    tracks: np.ndarray
    """The indices of the tracks on the side that disagrees with the other cameras."""
    correction: float
    """What to add to their times."""
    is_later_side: bool
    support: int

    @property
    def size(self) -> float:
        """By how much the clock was set forward."""
        return -self.correction if self.is_later_side else self.correction


def detect_clock_step(
    traffic: Traffic, person: np.ndarray, settings: StepSettings = DEFAULT_STEPS
) -> ClockStep | None:
    """Find the camera and the point at which the deltas to the same people's other tracks jump.

    Args:
        traffic: M tracks, sorted by start.
        person: Each track's person, shape [M].
        settings: The hyperparameters.

    Returns:
        The best supported step, or None.
    """
    people = Partition.from_labels(person)
    position = np.arange(len(person))
    radius = settings.neighbour_count
    other, anchor = expand_ranges(position - radius, np.full(len(person), 2 * radius + 1))
    anchor, other = people.order[[anchor, other.clip(0, len(person) - 1)]]
    is_pair = (person[anchor] == person[other]) & (traffic.camera[anchor] != traffic.camera[other])
    is_pair &= np.isfinite(traffic.start[anchor] + traffic.start[other])
    anchor, other = anchor[is_pair], other[is_pair]
    delta, nearest = traffic.start[other] - traffic.start[anchor], np.full(len(person), np.inf)
    np.minimum.at(nearest, anchor, np.abs(delta))
    if np.isfinite(nearest).sum() < 4 * settings.min_track_count:
        return None
    transit_time = np.quantile(nearest[np.isfinite(nearest)], settings.window_quantile)
    window = max(settings.window_factor * transit_time, np.nanmedian(traffic.end - traffic.start))
    cameras = Partition.from_labels(traffic.camera[anchor])
    steps = (
        _test_camera(
            traffic, anchor[pairs], traffic.camera[other[pairs]], delta[pairs], window, settings
        )
        for pairs in cameras.split_items()
    )
    return max(filter(None, steps), key=lambda step: step.support, default=None)


def _test_camera(
    traffic: Traffic,
    anchor: np.ndarray,
    other_camera: np.ndarray,
    delta: np.ndarray,
    window: float,
    settings: StepSettings,
) -> ClockStep | None:
    """Test one camera, given the `delta` from each of its tracks `anchor` to a match elsewhere."""
    camera = int(traffic.camera[anchor[0]])
    tracks = np.flatnonzero((traffic.camera == camera) & np.isfinite(traffic.start))
    index = tracks.searchsorted(anchor)

    def mark_consistent(shift: float) -> np.ndarray:
        return np.bincount(index, np.abs(delta - shift) <= window, len(tracks)) > 0

    is_consistent = mark_consistent(0)
    is_large = np.abs(delta) > settings.min_step_windows * window
    outliers = np.sort(delta[~is_consistent[index] & is_large])
    if len(outliers) < settings.min_track_count:
        return None
    shift = _find_mode(outliers, 2 * window)
    vote = mark_consistent(shift).astype(int) - is_consistent
    prefix = np.append(0, vote.cumsum())
    is_later_side = prefix[-1] - prefix.min() > prefix.max()
    boundary = prefix.argmin() if is_later_side else prefix.argmax()
    is_shifted = (np.arange(len(tracks)) >= boundary) == is_later_side
    # A clock that was set back repeats its timestamps, and there each track's own vote decides.
    time = traffic.start[tracks]
    is_set_back = (shift > 0) == is_later_side
    is_repeated = is_set_back & (
        np.abs(time - time[min(int(boundary), len(time) - 1)]) < abs(shift)
    )
    is_shifted = np.where(is_repeated & (vote != 0), vote > 0, is_shifted)
    sides = vote[is_shifted & ~is_repeated], -vote[~is_shifted & ~is_repeated]
    if any(
        v.sum() < settings.min_track_count
        or (v > 0).sum() < settings.min_agreement * (v != 0).sum()
        for v in sides
    ):
        return None

    # Align the transits of both sides, since their mean is not 0.
    moved, fixed = (
        np.flatnonzero((is_shifted[index] == side) & (np.abs(delta - shift * side) <= window))
        for side in (True, False)
    )
    moved, fixed = (pairs[:: len(pairs) // SAMPLE_SIZE + 1] for pairs in (moved, fixed))
    differences = (delta[moved, None] - delta[fixed])[
        other_camera[moved, None] == other_camera[fixed]
    ]
    correction = _find_mode(np.sort(differences), window / 3) if len(differences) else shift
    return ClockStep(
        camera, tracks[is_shifted], correction, bool(is_later_side), int(vote[is_shifted].sum())
    )


def _find_mode(values: np.ndarray, width: float) -> float:
    """Find the median of the densest interval of this `width` among sorted `values`."""
    stop = values.searchsorted(values + width, "right")
    start = (stop - np.arange(len(values))).argmax()
    return float(np.median(values[start : stop[start]]))
