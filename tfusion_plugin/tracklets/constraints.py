"""A user's answers about tracklets: must-links, cannot-links and rejections."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tfusion_plugin.partition import Partition

NO_PAIRS = np.empty((2, 0), int)


@dataclass(frozen=True, eq=False)
class Constraints:
    """Hard constraints on the clusters of T tracklets."""

    group: np.ndarray
    """[T]: tracklets of one group are one person; -1 for one without a name or an answer."""
    is_rejected: np.ndarray
    """[T]: whether a tracklet is marked as not a person."""
    same: np.ndarray
    """[2, E]: the pairs that are answered as one person."""
    different: np.ndarray
    """[2, F]: the pairs that are answered as two people."""

    @classmethod
    def from_answers(
        cls, name: np.ndarray, same: np.ndarray, different: np.ndarray, is_rejected: np.ndarray
    ) -> Self:
        """Close the must-links of `name` [T] and `same` transitively. They override `different`."""
        same, different = (pairs[:, ~is_rejected[pairs].any(0)] for pairs in (same, different))
        label = Partition.from_edges(len(name), same[0], same[1]).merge_by_key(name).label
        is_answered = name >= 0
        is_answered[np.hstack([same, different])] = True
        return cls(
            np.where(is_answered, label, -1),
            is_rejected,
            same[:, same[0] != same[1]],
            different[:, np.not_equal(*label[different])],
        )

    def take(self, index: np.ndarray) -> Self:
        """Select or reorder tracklets, and keep the pairs among them."""
        selected = np.arange(len(self.group))[index]
        position = np.full(len(self.group), -1)
        position[selected] = np.arange(len(selected))
        same, different = (
            p[:, (p >= 0).all(0)] for p in (position[self.same], position[self.different])
        )
        return type(self)(self.group[index], self.is_rejected[index], same, different)

    def append_unconstrained(self, count: int) -> Self:
        """Append `count` unconstrained tracklets."""
        group = np.pad(self.group, (0, count), constant_values=-1)
        return type(self)(group, np.pad(self.is_rejected, (0, count)), self.same, self.different)
