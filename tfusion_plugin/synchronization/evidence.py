"""The likelihood that a clock is correct, from the time deltas between nearest neighbours.

A row's person is absent from the rows that it is compared with, or present at a time delta that
follows the transit patterns, or present at one that does not. The fraction of present people is
integrated out, so rows without matches are no evidence against their clock.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.transit.odds import MatchOdds

HYPOTHESIS_WEIGHTS = np.array([1, 0.5, 0, 0])
"""The fraction of a clock's timestamps that are correct, under each of H hypotheses. Under the
last, they still identify the recording, as when they are shuffled within it."""
PRESENT_FRACTIONS = np.array([0.01, 0.1, 0.3, 0.6, 0.9])
"""The grid of F values on which the fraction of rows that have a match is integrated out."""
PERMUTATION_COUNT = 8
"""Permutations of a clock's timestamps that measure the likelihood ratio of arbitrary ones."""
_PAIR_FIELDS = (
    "row",
    "cameras",
    "deltas",
    "appearance_odds",
    "background",
    "neighbour_clock",
    "weight",
)


class AlignedRows(NamedTuple):
    """The camera index, aligned time, clock index and clock weight [N] of some sightings."""

    camera: np.ndarray
    time: np.ndarray
    clock: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class ClockEvidence:
    """R rows whose clocks are tested, and P pairs of one of them and a neighbour."""

    odds: MatchOdds
    clock: np.ndarray
    """[R]: each row's clock."""
    row: np.ndarray
    """[P]: each pair's row."""
    cameras: np.ndarray
    """[2, P]: the cameras of the row and of the neighbour."""
    deltas: np.ndarray
    """[P]: the neighbour's time minus the row's."""
    appearance_odds: np.ndarray
    """[P], divided by the number of rows per person, so that a row's sum is a Bayes factor."""
    background: np.ndarray
    """[P]: the mean likelihood ratio between arbitrary timestamps of the pair's two clocks."""
    neighbour_clock: np.ndarray
    weight: np.ndarray
    """[P]: the product of the two clocks' prior weights."""
    repeat_count: float
    """The number of rows that count as one independent observation."""
    params: FusionHyperparameters

    @classmethod
    def from_pairs(
        cls,
        odds: MatchOdds,
        tested: AlignedRows,
        reference: AlignedRows,
        pairs: tuple[np.ndarray, np.ndarray, np.ndarray],
        repeat_count: float,
        params: FusionHyperparameters,
    ) -> Self:
        """Collect the `pairs` with a time delta: `tested` row, `reference` row, appearance odds."""
        deltas = reference.time[pairs[1]] - tested.time[pairs[0]]
        i, j, appearance_odds, deltas = (array[np.isfinite(deltas)] for array in (*pairs, deltas))
        rows, row = np.unique(i, return_inverse=True)
        cameras = np.stack([tested.camera[i], reference.camera[j]])
        neighbour_clock, weight = reference.clock[j], tested.weight[i] * reference.weight[j]

        clock_pair = tested.clock[i] * (neighbour_clock.max(initial=0) + 1) + neighbour_clock
        _, group, size = np.unique(clock_pair, return_inverse=True, return_counts=True)
        permuted = reference.time[j] - tested.time[i[_rotate_within_groups(group, size)]]
        ratio = np.exp(odds.get_log_ratios(cameras[0], cameras[1], permuted)).mean(0)
        background = (np.bincount(group, ratio) / size)[group]
        columns = cameras, deltas, appearance_odds.astype(float), background, neighbour_clock
        return cls(odds, tested.clock[rows], row, *columns, weight, repeat_count, params)

    def __len__(self) -> int:
        return len(self.row)

    def take(self, pairs: np.ndarray) -> Self:
        """Select some pairs, and keep all rows."""
        return replace(self, **{name: getattr(self, name)[..., pairs] for name in _PAIR_FIELDS})

    def shift_clocks(self, shift: np.ndarray) -> Self:
        """Add each clock's `shift` [K] to the times of its tested rows."""
        return replace(self, deltas=self.deltas - shift[self.clock[self.row]])

    def compute_bayes_factors(self, ratios: np.ndarray) -> np.ndarray:
        """Compute the Bayes factor […, R] that a row's person is present, from `ratios` […, P]."""
        cells = self.row, np.arange(len(self))
        odds_by_row = csr_array((self.appearance_odds, cells), (len(self.clock), len(self)))
        return (odds_by_row @ (1 + self.weight * (ratios - 1)).T).T

    def compute_log_likelihoods(
        self, clock_count: int, min_present: np.ndarray | float = 0, max_present: float = 1
    ) -> np.ndarray:
        """Compute log-likelihoods [K, H, F], relative to rows that have no match at all.

        Each row's probability of having a match is clipped to `min_present` and `max_present`.
        """
        ratios = np.exp(self.odds.get_log_ratios(self.cameras[0], self.cameras[1], self.deltas))
        with_time, without_time, with_recording = self.compute_bayes_factors(
            np.stack([ratios, np.ones(len(self)), self.background])
        )
        inlier_fraction = 1 - self.params.outlier_row_fraction
        weight = inlier_fraction * np.append(HYPOTHESIS_WEIGHTS[:-1], 1)[:, None]
        informed = np.stack([with_time, with_time, with_time, with_recording])
        factors = weight * informed + (1 - weight) * without_time
        present = np.clip(PRESENT_FRACTIONS, np.reshape(min_present, (-1, 1, 1)), max_present)
        by_row = np.log1p(present * (factors.T[..., None] - 1)) / self.repeat_count
        totals = np.zeros((clock_count, len(HYPOTHESIS_WEIGHTS), len(PRESENT_FRACTIONS)))
        np.add.at(totals, self.clock, by_row)
        return totals


def _rotate_within_groups(group: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return permutations [PERMUTATION_COUNT, P] that rotate each `group` in equal steps."""
    order, start = group.argsort(kind="stable"), (size.cumsum() - size)[group]
    steps = np.arange(1, PERMUTATION_COUNT + 1)[:, None] * size[group] // (PERMUTATION_COUNT + 1)
    return order[start + (order.argsort() - start + steps) % size[group]]
