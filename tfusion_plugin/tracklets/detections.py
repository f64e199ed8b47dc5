"""Sightings in the form that tracklet formation reads, and runs of their rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from tfusion_plugin.arrays import dot_rows, l2_normalize
from tfusion_plugin.labels import encode_clocks
from tfusion_plugin.sightings import Sightings, convert_to_timestamps
from tfusion_plugin.tracklets.settings import DEFAULT_FORMATION, FormationSettings

BATCH_SIZE = 2048
CENTRE_SAMPLE_SIZE = 4096
DUPLICATE_COSINE = DEFAULT_FORMATION.duplicate_cosine


@dataclass(frozen=True, eq=False)
class Runs:
    """Rows that are grouped into runs, each in the order of time."""

    rows: np.ndarray
    """[M]: the rows of the first run, then those of the second, and so on."""
    is_first: np.ndarray
    """[M]: whether a row begins a run."""

    def __len__(self) -> int:
        return len(self.first_position)

    @cached_property
    def label(self) -> np.ndarray:
        """[M]: the run of each of `rows`."""
        return self.is_first.cumsum() - 1

    @cached_property
    def first_position(self) -> np.ndarray:
        """[R]: the position in `rows` of each run's first row."""
        return np.flatnonzero(self.is_first)

    @cached_property
    def last_position(self) -> np.ndarray:
        """[R]: the position in `rows` of each run's last row."""
        return np.flatnonzero(np.roll(self.is_first, -1))

    def cut_at(self, mask: np.ndarray) -> Self:
        """Begin a further run at each position of the `mask` [M]."""
        return type(self)(self.rows, self.is_first | mask)

    def take(self, index: np.ndarray | slice) -> Self:
        """Keep the positions `index`, which must be complete runs."""
        return type(self)(self.rows[index], self.is_first[index])

    def concatenate(self, other: Runs) -> Self:
        """Append the runs of `other`."""
        return type(self)(
            np.append(self.rows, other.rows), np.append(self.is_first, other.is_first)
        )

    def split_batches(self) -> Iterator[slice]:
        """Yield slices of complete runs, with about `BATCH_SIZE` rows each."""
        first = self.first_position
        bounds = first[np.unique(first // BATCH_SIZE, return_index=True)[1]]
        return (slice(*pair) for pair in pairwise([*bounds, len(self.rows)]))


@dataclass(frozen=True, eq=False)
class Detections:
    """N rows, each with the timestamps of its own clock."""

    features: np.ndarray
    centre: np.ndarray
    """[D]: the mean of the site's unit features."""
    clock: np.ndarray
    timestamp: np.ndarray
    track_start: np.ndarray
    """When the row's track begins, if its `span` says so, and else its own timestamp."""
    track_end: np.ndarray
    tie_breaker: np.ndarray
    """[N]: sorts rows that are otherwise equal, whatever their order in the file."""
    settings: FormationSettings

    @classmethod
    def from_sightings(
        cls,
        sightings: Sightings,
        centre: np.ndarray | None = None,
        settings: FormationSettings = DEFAULT_FORMATION,
    ) -> Self:
        """Convert `sightings`. Without a `centre` [D], it is estimated from a sample of them."""
        features, timestamp = sightings.features, sightings.get_timestamps()
        start, end, tie_breaker = timestamp, timestamp, features[:, :64].sum(1)
        if sightings.span is not None:
            span = convert_to_timestamps(sightings.span)
            start, end = np.fmin(timestamp, span[:, 0]), np.fmax(timestamp, span[:, 1])
        if centre is None:
            stride = len(features) // CENTRE_SAMPLE_SIZE + 1
            sample = l2_normalize(features[tie_breaker.argsort()[::stride]])
            centre = sample.sum(0) / (len(sample) + 1)
        clock = encode_clocks(sightings)[1]
        return cls(features, centre, clock, timestamp, start, end, tie_breaker, settings)

    def centre_features(self, rows: np.ndarray) -> np.ndarray:
        """Compute unit vectors [len(rows), D] whose cosine is near 0 for different people."""
        return l2_normalize(l2_normalize(self.features[rows]) - self.centre)

    def compute_cosines(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the centred cosines [E] of pairs of rows."""
        batches = np.array_split(np.stack([first, second]), len(first) // BATCH_SIZE + 1, axis=1)
        return np.concatenate([dot_rows(*map(self.centre_features, batch)) for batch in batches])

    def compute_median_step(self, runs: Runs) -> float:
        """Compute the median positive time between successive rows of a run; NaN without one."""
        step = np.diff(self.timestamp[runs.rows])[~runs.is_first[1:]]
        return float(np.median(step[step > 0])) if (step > 0).any() else np.nan

    def find_repeated_timestamps(self, runs: Runs) -> np.ndarray:
        """Find the positions whose timestamp equals the previous one of their run."""
        return 1 + np.flatnonzero((np.diff(self.timestamp[runs.rows]) == 0) & ~runs.is_first[1:])

    def has_coarse_timestamps(self, runs: Runs) -> bool:
        """Check whether successive frames often have one timestamp."""
        repeat_count = len(self.find_repeated_timestamps(runs))
        return bool(repeat_count > self.settings.coarse_fraction * (~runs.is_first).sum())

    def group_rows(self, rows: np.ndarray, group: np.ndarray) -> Runs:
        """Make a run of the `rows` [M] of each `group` [M]."""
        order = np.lexsort((self.tie_breaker[rows], self.timestamp[rows], group))
        return Runs(rows[order], np.diff(group[order], prepend=-1) != 0)

    def sort_by_clock(self, rows: np.ndarray) -> np.ndarray:
        """Sort `rows` by clock, and then by timestamp."""
        return self.group_rows(rows, self.clock[rows]).rows


def draw_pairs_within_clocks(clock: np.ndarray, pair_count: int = 1024) -> np.ndarray:
    """Draw pairs [2, pair_count] of indices into the sorted `clock`, both of one clock."""
    rng = np.random.default_rng(0)
    first = rng.integers(len(clock), size=pair_count)
    low, high = (clock.searchsorted(clock[first], side) for side in ("left", "right"))
    return np.stack([first, rng.integers(low, high)])
