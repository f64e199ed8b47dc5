"""The ranks of each query's positives, found by counting the negatives ranked ahead."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class PositiveRanks(NamedTuple):
    """The positives of B queries, best first, padded to the largest count P.

    Attributes:
        counts: The number of positives of each query, shape [B].
        scores: Their scores, shape [B, P]. The padding is infinite.
        negatives_ahead: The number of negatives with at least that score, shape [2, B, P]: in all
            cameras, and in all but the query's.
    """

    counts: np.ndarray
    scores: np.ndarray
    negatives_ahead: np.ndarray


class GalleryLabels:
    """The gallery's `person`, negative if unlabelled, and its integer `camera`, both shape [G]."""

    def __init__(self, person: np.ndarray, camera: np.ndarray) -> None:
        self.person, self.camera = person, camera
        self._order = person.argsort(kind="stable")
        self._sorted_person = person[self._order]

    def rank_positives(
        self, block: Tensor, person: np.ndarray, camera: np.ndarray
    ) -> PositiveRanks:
        """Rank the positives in `block` [B, G], for queries with `person` and `camera` [B]."""
        columns, is_same_person = self._find_columns(person)
        is_positive = is_same_person & (self.camera[columns] != camera[:, None])
        counts = is_positive.sum(1)
        rows = block.numpy(force=True)
        scores = np.take_along_axis(rows, columns, 1)
        scores = -np.sort(np.where(is_positive, -scores, np.inf))[:, : max(counts.max(), 1)]
        scores[np.arange(scores.shape[1]) >= counts[:, None]] = np.inf
        same_person = [
            row[:count] for row, count in zip(columns, is_same_person.sum(1), strict=True)
        ]
        ahead = self._count_by_filtering(rows, scores, same_person, camera)
        return PositiveRanks(counts, scores, ahead)

    def _find_columns(self, person: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each `person`'s gallery columns, padded to [B, M], and the mask of valid ones."""
        start, stop = (self._sorted_person.searchsorted(person, side) for side in ("left", "right"))
        counts = np.where(person >= 0, stop - start, 0)
        offsets = np.arange(max(counts.max(), 1))
        return self._order.take(start[:, None] + offsets, mode="clip"), offsets < counts[:, None]

    def _count_by_filtering(
        self,
        block: np.ndarray,
        thresholds: np.ndarray,
        same_person: list[np.ndarray],
        camera: np.ndarray,
    ) -> np.ndarray:
        """Sort only each row's negatives above its last positive, and count them."""
        counts = np.empty((2, *thresholds.shape), np.int64)
        is_labelled, minima = self.person >= 0, thresholds.min(1)
        for index, row in enumerate(block):
            is_ahead = (row >= minima[index]) & is_labelled
            is_ahead[same_person[index]] = False
            for side, mask in enumerate((is_ahead, is_ahead & (self.camera == camera[index]))):
                candidates = row.compress(mask)
                candidates.sort()
                counts[side, index] = len(candidates) - candidates.searchsorted(thresholds[index])
        return np.stack([counts[0], counts[0] - counts[1]])
