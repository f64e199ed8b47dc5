"""Candidate matches, selected by appearance alone so that their times are independent evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from tfusion_plugin.appearance.pairs import CandidatePairs, find_pairs_across, find_pairs_within
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.partition import Partition


@dataclass(frozen=True, eq=False)
class Candidates:
    """N rows sorted by camera, and the neighbours of the `anchors`, which are a sample of them."""

    camera: np.ndarray
    clock: np.ndarray
    timestamps: np.ndarray
    track: np.ndarray
    """Negative for a row without a track id."""
    anchors: np.ndarray
    within: CandidatePairs
    """Pairs in the anchor's own camera."""
    across: CandidatePairs
    """Pairs across two cameras."""
    seed: int
    """The seed of every sample that is drawn from these rows and pairs."""
    params: FusionHyperparameters
    """The hyperparameters of the search, and of every estimate from these pairs."""

    @classmethod
    def from_embeddings(
        cls,
        embedded: Tensor,
        columns: Sequence[np.ndarray],
        anchors: np.ndarray,
        seed: int,
        params: FusionHyperparameters,
    ) -> Self:
        """Search `embedded` [N, D]. `columns` are the rows' camera, clock, timestamp and track."""
        camera, clock, timestamps, track = columns
        within = find_pairs_within(embedded, camera, anchors, params.within_neighbour_count, seed)
        across = find_pairs_across(embedded, camera, anchors, params.across_neighbour_count, seed)
        return cls(camera, clock, timestamps, track, anchors, within, across, seed, params)

    def merge(self, other: Self) -> Self:
        """Combine two searches of the same rows."""
        anchors = np.union1d(self.anchors, other.anchors)
        within = CandidatePairs.concatenate([self.within, other.within])
        across = CandidatePairs.concatenate([self.across, other.across])
        return replace(self, anchors=anchors, within=within, across=across)

    def get_pairs(self, same_camera: bool) -> CandidatePairs:
        """Return `within` if `same_camera`, and otherwise `across`."""
        return self.within if same_camera else self.across

    @cached_property
    def votes(self) -> CandidatePairs:
        """The most similar pair of each tracklet and other clock, in descending similarity.

        All pairs between two tracklets have nearly one time delta, so they must count only once.
        """
        tracklet, clock = self._label_tracklets(), self.clock
        votes = self.across.take(self.across.rank < self.params.vote_neighbour_count)
        votes = votes.take(np.argsort(-votes.similarity, kind="stable")).orient(clock)
        for _ in range(2):
            key = tracklet[votes.first] * (clock.max() + 1) + clock[votes.second]
            votes = votes.take(np.sort(np.unique(key, return_index=True)[1]))
            votes = replace(votes, first=votes.second, second=votes.first)
        return votes

    def compute_excess_hubness(self) -> np.ndarray:
        """Compute each anchor's centred mean similarity [N] to its last quarter of neighbours."""
        pairs, row_count = self.across.select_nearest(), len(self.camera)
        pairs = pairs.take(pairs.rank >= 0.75 * self.params.across_neighbour_count)
        excess = pairs.similarity - pairs.similarity.sum() / max(len(pairs), 1)
        pair_count = np.bincount(pairs.first, None, row_count).clip(1)
        return np.bincount(pairs.first, excess, row_count) / pair_count

    def _label_tracklets(self) -> np.ndarray:
        """Label the tracks [N], and group untracked rows that are similar and close in time."""
        i, j, clock = self.within.first, self.within.second, self.clock
        position = np.lexsort((self.timestamps, clock)).argsort()
        max_distance = self.params.tracklet_max_fraction * np.bincount(clock)[clock[i]]
        is_edge = (clock[i] == clock[j]) & (np.abs(position[i] - position[j]) <= max_distance)
        is_edge &= self.within.rank < self.params.tracklet_neighbour_count
        group = Partition.from_edges(len(clock), i[is_edge], j[is_edge]).label.astype(np.int64)
        return np.unique(np.where(self.track < 0, -1 - group, self.track), return_inverse=True)[1]


def sample_anchors(clock: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Sample about `count` ascending rows: half uniformly, and half equally from each `clock`."""
    sizes = np.bincount(clock)
    probability = count * (1 / len(clock) + 1 / (sizes * np.count_nonzero(sizes)).clip(1)) / 2
    is_sampled = np.random.default_rng(seed).random(len(clock)) < probability[clock]
    return np.flatnonzero(is_sampled | (count >= len(clock)))


def scale_repeat_count(repeat_count: float, sample_size: int, row_count: int) -> float:
    """Convert the rows per independent observation, from all `row_count` rows to a sample."""
    return 1 + (repeat_count - 1) * sample_size / row_count
