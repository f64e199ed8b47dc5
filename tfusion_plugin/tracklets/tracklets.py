"""Tracklets, the unit of linking."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import block_diag, csr_array

from tfusion_plugin.arrays import l2_normalize, sum_by_group
from tfusion_plugin.geometry.trajectories import Trajectories, has_boxes
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.constraints import NO_PAIRS, Constraints
from tfusion_plugin.tracklets.settings import DEFAULT_FORMATION


@dataclass(frozen=True, eq=False, kw_only=True)
class Tracklets(Trajectories):
    """T runs of detections, each of one person in one camera. Linking sorts them by start."""

    features: np.ndarray
    """[T, D], of unit length."""
    name: np.ndarray
    """[T]: an index for each person whom the user has named; -1 for all others."""
    quality: np.ndarray
    """[T]: the mean quality of the rows, from 0 to 1."""
    drift: np.ndarray
    """[T]: the largest cosine distance among first row, last row and mean; NaN for one row."""
    concurrent: csr_array
    """[T, T], each pair at least once: the tracklets that one camera sees at the same time."""
    answers: Constraints | None = None
    """Set by `constrain`. Read `constraints`, which also holds without it."""
    track_exponent: float = DEFAULT_FORMATION.track_exponent

    def take(self, index: np.ndarray) -> Self:
        """Select or reorder tracklets."""
        columns = {name: column[index] for name, column in self._get_columns().items()}
        concurrent, answers = (
            self.concurrent[index][:, index],
            self.answers and self.answers.take(index),
        )
        return replace(self, **columns, concurrent=concurrent, answers=answers)

    def concatenate(self, other: Tracklets) -> Self:
        """Append tracklets that have no answers, and are concurrent with none of these."""
        columns: dict[str, Any] = {
            name: np.concatenate([column, getattr(other, name)])
            for name, column in self._get_columns().items()
        }
        concurrent = block_diag([self.concurrent, other.concurrent], format="csr")
        answers = self.answers and self.answers.append_unconstrained(len(other))
        return replace(self, **columns, concurrent=concurrent, answers=answers)

    def attach_answers(
        self, same: np.ndarray, different: np.ndarray, is_rejected: np.ndarray | None = None
    ) -> Self:
        """Attach a user's answers, in addition to `name`.

        Args:
            same: Pairs that show one person, shape [2, E]. The pair (i, i) marks i as a person.
            different: Pairs that show two people, shape [2, F].
            is_rejected: Whether a tracklet is not a person, shape [T].
        """
        is_rejected = np.zeros(len(self), bool) if is_rejected is None else is_rejected
        return replace(
            self, answers=Constraints.from_answers(self.name, same, different, is_rejected)
        )

    def impose_constraints(self, partition: Partition) -> Partition:
        """Split the rejected tracklets off their clusters, and merge the must-linked clusters."""
        if self.constraints.is_rejected.any():
            partition = partition.split_by_key(self.constraints.is_rejected.astype(int))
        return partition.merge_by_key(self.constraints.group)

    @cached_property
    def constraints(self) -> Constraints:
        """The constraints of the names and the answers."""
        return self.answers or Constraints(self.name, np.zeros(len(self), bool), NO_PAIRS, NO_PAIRS)

    @property
    def is_answered(self) -> np.ndarray:
        """[T]: the tracklets that a name or an answer marks as a person."""
        return self.constraints.group >= 0

    def argsort(self) -> np.ndarray:
        """Sort by start, the untimed last. Features break ties, as row order often leaks labels."""
        return np.lexsort((self.features[:, :64].sum(1, dtype=np.float32), self.end, self.start))

    @cached_property
    def concurrent_pairs(self) -> np.ndarray:
        """[2, E]: the nonzero entries of `concurrent`."""
        return np.stack(self.concurrent.nonzero()).astype(int)

    @cached_property
    def is_reassignable(self) -> np.ndarray:
        """[T]: the tracklets that have boxes or are part of a longer track."""
        return (self.tracks.size[self.tracks.label] > 1) | has_boxes(self.knots)

    @cached_property
    def weight(self) -> np.ndarray:
        """[T]: how many independent observations of typical quality each tracklet amounts to."""
        quality = self.quality + 1e-3
        relative_quality = (quality / np.median(quality)).clip(max=1.5)
        return relative_quality * self.tracks.size[self.tracks.label] ** (self.track_exponent - 1)

    def pool_features(self, partition: Partition) -> np.ndarray:
        """Compute the mean direction [G, D] of each cluster, in the features' own precision."""
        if len(partition) == len(self):
            return self.features
        sums = sum_by_group(self.features.astype(np.float32), partition.label, weight=self.weight)
        return l2_normalize(sums).astype(self.features.dtype)

    def _get_columns(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
