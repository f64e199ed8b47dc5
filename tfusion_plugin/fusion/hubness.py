"""A query's hubness: its mean similarity to its nearest negatives in a gallery, as in CSLS."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.appearance.pairs import find_neighbours
from tfusion_plugin.device import cast_to_fast_dtype

MIN_STRIDE, MAX_REFERENCE_COUNT = 2, 8192
"""Queries are compared with a strided sample of the gallery. A larger one would slow a search."""


@dataclass(frozen=True, eq=False)
class HubnessModel:
    """A sample of a gallery's rows, sorted by camera, and the effect of hubness on the log-odds."""

    embedded: Tensor
    camera: np.ndarray
    ranks: tuple[int, int]
    """The range of neighbours in the sample whose similarities are averaged."""
    mean: float = 0.0
    """The mean hubness of the gallery's own rows."""
    slope: float = 0.0
    """The log-odds that one unit of hubness subtracts."""

    @classmethod
    def fit(cls, embedded: Tensor, candidates: Candidates) -> tuple[Self, np.ndarray]:
        """Return a model without slope, and the centred hubness [N] of the anchors; 0 elsewhere."""
        camera, anchors = candidates.camera, candidates.anchors
        stride = max(MIN_STRIDE, len(camera) // MAX_REFERENCE_COUNT + 1)
        sample = cast_to_fast_dtype(embedded, np.arange(0, len(camera), stride))
        model = cls(sample, camera[::stride], candidates.params.hubness_ranks)
        hubness = model._compute_hubness(embedded[anchors], camera[anchors])
        mean = float(hubness.mean()) if hubness.count() else 0.0
        excess = np.zeros(len(camera))
        excess[anchors] = (hubness - mean).filled(0)
        return replace(model, mean=mean), excess

    def compute_log_odds(self, embedded: Tensor, camera: np.ndarray) -> np.ndarray:
        """Compute what to add [Q] to all scores of each query."""
        if not self.slope:
            return np.zeros(len(camera))
        return self.slope * (self.mean - self._compute_hubness(embedded, camera)).filled(0)

    def _compute_hubness(self, embedded: Tensor, camera: np.ndarray) -> np.ma.MaskedArray:
        """Compute the hubness [Q], masked where the other cameras have too few rows."""
        start, stop = self.ranks
        scores = find_neighbours(embedded, camera, self.embedded, self.camera, stop).scores
        scores = np.pad(scores, [(0, 0), (0, stop)], constant_values=-np.inf)
        return np.ma.masked_invalid(scores[:, start:stop].mean(1, dtype=float))
