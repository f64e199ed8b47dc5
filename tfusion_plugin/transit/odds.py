"""The fitted odds of a match: a curve over similarity, and a table over routes and time deltas."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from tfusion_plugin.appearance.pairs import CandidatePairs

BIN_WIDTH = 0.05
"""A bin is 5% of its time delta wide, as long transits vary more. Stored tables depend on this."""
MAX_HALF_SIZE = 320
"""Bins on each side of 0. They cover time deltas of up to nine million times the axis's scale."""
MAX_LOG_ODDS = 40
"""Larger odds would overflow float32 when they are multiplied."""


def compute_squared_deficit[Values: (np.ndarray, Tensor)](similarity: Values) -> Values:
    """Compute (1 − `similarity`)², or 0 for a similarity above 1."""
    deficit = similarity.clip(max=1)
    deficit -= 1
    deficit *= deficit
    return deficit


@dataclass(frozen=True)
class AppearanceCurve:
    """The log-odds of a match for a similarity s: slope · s − curvature · (1 − s)² + bias.

    The curve may flatten towards s = 1, where people with similar clothes prevent certainty.
    """

    slope: float
    curvature: float
    bias: float

    def compute_log_odds(self, similarity: np.ndarray) -> np.ndarray:
        """Evaluate the curve."""
        deficit = compute_squared_deficit(similarity)
        return self.slope * similarity - self.curvature * deficit + self.bias

    def compute_odds(self, similarity: np.ndarray) -> np.ndarray:
        """Exponentiate the curve, within ±`MAX_LOG_ODDS`."""
        return np.exp(self.compute_log_odds(similarity).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))

    def estimate_match_count(self, pairs: CandidatePairs) -> float:
        """Estimate the number of matches among all the pairs that `pairs` represent."""
        return float(expit(self.compute_log_odds(pairs.similarity)) @ pairs.sampling_weight)


@dataclass(frozen=True)
class TimeDeltaAxis:
    """Bins of signed time deltas, linear within `scale` of 0 and logarithmic beyond.

    There are `half_size` bins on each side of 0. The two outermost hold all longer deltas.
    """

    scale: float
    half_size: int

    @classmethod
    def from_deltas(cls, deltas: np.ndarray, quantile: float, max_delta: float) -> Self:
        """Build an axis that resolves this `quantile` of nonzero `deltas`, up to `max_delta`."""
        lengths = np.abs(deltas[deltas != 0])
        scale = float(np.quantile(lengths, quantile)) if len(lengths) else 1.0
        half_size = np.log1p(max_delta / scale) / BIN_WIDTH + 2
        return cls(scale, int(np.clip(half_size, 2, MAX_HALF_SIZE)))

    @property
    def size(self) -> int:
        """The number of bins."""
        return 2 * self.half_size + 1

    @property
    def centres(self) -> np.ndarray:
        """The time delta at the centre of each bin."""
        steps = np.arange(-self.half_size, self.half_size + 1)
        return np.sign(steps) * self.scale * np.expm1(BIN_WIDTH * np.abs(steps))

    def digitize_tensor(self, deltas: Tensor) -> Tensor:
        """Find the bin of each time delta, on the device of `deltas`."""
        deltas = deltas.float()
        warped = deltas.abs().add_(self.scale).log_().sub_(np.log(self.scale)).copysign_(deltas)
        torch.add(warped.new_tensor(self.half_size + 0.5), warped, alpha=1 / BIN_WIDTH, out=warped)
        return warped.clamp_(0, self.size - 1).long()

    def digitize(self, deltas: np.ndarray) -> np.ndarray:
        """Find the bin of each time delta."""
        return self.digitize_tensor(torch.from_numpy(deltas)).numpy()


@dataclass(frozen=True, eq=False)
class MatchOdds:
    """log-odds(same person) = curve(similarity) + log_ratios[route_index[a, b], bin(time delta)].

    A route is an ordered pair of cameras (a, b). A model has one instance for pairs within a
    camera, and one for pairs across cameras.
    """

    curve: AppearanceCurve
    axis: TimeDeltaAxis
    route_index: np.ndarray
    """[C, C]: each route's row of the tables. Routes with few matches share row 0."""
    log_ratios: np.ndarray
    """[routes, bins]: log p(delta, route | match) / p(delta, route). The outer bins are `floor`."""
    match_counts: np.ndarray
    """[routes, bins]: the smoothed expected number of training matches in each cell."""
    outlier_weight: float
    """The fraction of matches, such as people who return, whose time delta follows no pattern."""
    gain: float
    """The held-out information of time about a match, in bits. It is 0 if time is not used."""

    @classmethod
    def from_curve(
        cls, curve: AppearanceCurve, camera_count: int, outlier_weight: float = 1
    ) -> Self:
        """Build odds under which all time deltas are equally likely."""
        log_ratios = np.full((1, 3), np.log(outlier_weight), np.float32)
        route_index = np.zeros((camera_count, camera_count), np.int32)
        axis, match_counts = TimeDeltaAxis(1, 1), np.zeros_like(log_ratios)
        return cls(curve, axis, route_index, log_ratios, match_counts, outlier_weight, 0)

    def drop_patterns(self) -> Self:
        """Keep only the odds of matches that follow no pattern, such as people who return."""
        return self.from_curve(self.curve, len(self.route_index), self.outlier_weight)

    @property
    def floor(self) -> float:
        """The log-likelihood ratio of every time delta beyond `max_delta`."""
        return float(self.log_ratios[0, 0])

    @property
    def max_delta(self) -> float:
        """The longest time delta that has a pattern, or -inf if time is not used."""
        axis = self.axis
        return float(axis.scale * np.expm1(BIN_WIDTH * axis.half_size)) if self.gain else -np.inf

    @property
    def pattern_ratios(self) -> np.ndarray:
        """[routes, bins]: the likelihood ratios without the outliers' constant term."""
        return (np.exp(self.log_ratios) - self.outlier_weight).clip(0)

    def count_route_matches(self) -> np.ndarray:
        """Count the training matches [C, C] of each route that has its own table row."""
        return self.match_counts.sum(1)[self.route_index] * (self.route_index > 0)

    def find_modal_deltas(self) -> np.ndarray:
        """Find each route's time delta [C, C] with the highest likelihood ratio."""
        return self.axis.centres[self.log_ratios.argmax(1)][self.route_index]

    def get_log_ratios(
        self, first_camera: np.ndarray, second_camera: np.ndarray, deltas: np.ndarray
    ) -> np.ndarray:
        """Look up the log-likelihood ratio of a person reaching `second_camera` after `deltas`."""
        route = self.route_index[first_camera, second_camera]
        return self.log_ratios[route, self.axis.digitize(deltas)]
