"""The log-odds that two clusters are one person, from cameras, times and boxes alone."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tfusion_plugin.geometry.motion import Edges
from tfusion_plugin.linking.lengths import score_lengths
from tfusion_plugin.linking.merging import count_concurrent_pairs
from tfusion_plugin.linking.settings import PriorSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.exposure import Exposure
from tfusion_plugin.tracklets.tracklets import Tracklets


class Potentials(NamedTuple):
    """Pairs [E] of simultaneous tracklets in two cameras, with the log-odds of their positions."""

    first: np.ndarray
    second: np.ndarray
    log_odds: np.ndarray

    @classmethod
    def create_empty(cls) -> Potentials:
        """Create a set without pairs."""
        return cls(np.empty(0, int), np.empty(0, int), np.empty(0))


@dataclass(frozen=True, eq=False)
class Prior:
    """Each tracklet follows another along an edge, is a return, or shows a new person."""

    tracklets: Tracklets
    edges: Edges
    """Continuations within a camera, and transits."""
    potentials: Potentials
    exposure: Exposure
    new_fraction: float
    """The probability that a tracklet which follows no other shows a new person."""
    overlap_fraction: float
    """The fraction of the site's links whose tracks overlap in time."""
    continuation_rates: np.ndarray
    population_size: float
    """The total weight of the tracklets to whose people someone may return."""
    settings: PriorSettings
    popularity: np.ndarray | None = None
    """[T]: the size of each tracklet's person in an earlier pass. Without it, two visits of a
    frequent visitor would have the low prior odds of one-time visitors."""

    def compute_sizes(self, clusters: Partition) -> np.ndarray:
        """Count the independent observations [G] of each cluster."""
        return np.bincount(clusters.label, self.tracklets.weight).clip(self.settings.min_size)

    def compute_return_odds(self, size: np.ndarray) -> np.ndarray:
        """Compute the odds that a tracklet without an edge returns to a cluster of `size`."""
        return (1 - self.new_fraction) * size / self.population_size

    def score_brevity(self, clusters: Partition, minimum: float | None = None) -> np.ndarray:
        """Compute the log-odds [G], at most 0, of a person with each cluster's exposure."""
        minimum = self.settings.brief_log_odds if minimum is None else minimum
        return (2 * np.log(self.exposure.sum_by_cluster(clusters).clip(1e-9, 1))).clip(minimum)

    def score_merges(
        self, clusters: Partition, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """Compute the log-odds [E] that each of some distinct pairs of clusters is one person."""
        ends, pairs = np.stack([first, second]), _PairIndex(first, second, len(clusters))
        smaller, larger = np.sort(self.compute_sizes(clusters)[ends], axis=0)
        pair = (
            pairs.find_indices(*clusters.label[[self.potentials.first, self.potentials.second]]) + 1
        )
        is_colocated = np.bincount(pair, self.potentials.log_odds > 0, len(first) + 1)[1:] > 0
        return_odds = self._compute_pair_odds(clusters, ends, larger)
        return_odds += self.settings.colocated_odds * is_colocated
        log_odds = np.log(return_odds / self.new_fraction)
        # A high return rate must not favour merging two large clusters, so positive odds shrink.
        log_odds = np.minimum(log_odds, log_odds / smaller.clip(1))
        log_odds += score_lengths(self.continuation_rates, smaller, larger)
        background_odds = (
            return_odds + self.settings.background_odds + larger / self.population_size
        )
        by_edges = self._score_edges(clusters.label, pairs, return_odds, background_odds)
        log_odds += by_edges / (1 + (smaller - 1).clip(0) / self.settings.edge_saturation)

        # The errors of successive frames are correlated, so n of them count as √n.
        total = np.bincount(pair, self.potentials.log_odds, len(first) + 1)[1:]
        log_odds += total / np.sqrt(np.bincount(pair, minlength=len(first) + 1)[1:].clip(1))
        concurrent_count = count_concurrent_pairs(self.tracklets, clusters, first, second)
        log_odds += self.settings.concurrent_log_odds * np.sqrt(concurrent_count)
        return log_odds + np.ptp(self.score_brevity(clusters)[ends], axis=0)

    def remove_timing(self) -> Self:
        """Remove the evidence of transit times, motion and positions."""
        return replace(self, edges=Edges.create_empty(), potentials=Potentials.create_empty())

    def add_popularity(self, people: Partition, minimum: float = 0.0) -> Self:
        """Set `popularity` to the size of each tracklet's cluster in `people`, or to `minimum`."""
        return replace(self, popularity=self.compute_sizes(people)[people.label].clip(minimum))

    def estimate_new_fraction(self, people: Partition) -> float:
        """Estimate `new_fraction` from how often the `people` returned without an edge."""
        label, (source, target, odds) = people.label, self.edges
        explained = np.bincount(target, odds * (label[source] == label[target]), len(label))
        return_odds = self.compute_return_odds(self.compute_sizes(people))[label]
        tracks = self.tracklets.tracks
        track_weight = np.exp(self.score_brevity(tracks))[tracks.label]
        is_visit = track_weight * return_odds / (return_odds + explained)
        person_count = np.exp(self.score_brevity(people)).sum()
        estimate = (person_count + 1) / (max(is_visit.sum(), person_count) + 2)
        is_timed = np.isfinite(self.tracklets.start)
        limits = self.settings.max_new_fraction, self.settings.max_untimed_new_fraction
        return min(estimate, np.where(is_timed, *limits).mean())

    def _compute_pair_odds(
        self, clusters: Partition, ends: np.ndarray, larger_size: np.ndarray
    ) -> np.ndarray:
        """Compute the odds [E] of a return, or of a link within a visit that has no edge."""
        size, settings = larger_size, self.settings
        if self.popularity is not None:
            popularity = self.popularity[clusters.first_item[ends]].min(0)
            size = np.maximum(size, settings.popularity_weight * popularity)
        rank = self.tracklets.weight.cumsum()
        begin, end = rank[clusters.first_item[ends]], rank[clusters.last_item[ends]]
        span, pause = end.max(0) - begin.min(0), (begin.max(0) - end.min(0)).clip(0)
        proximity = np.exp(-pause / settings.nearby_track_count)
        proximity /= 1 + (span / settings.visit_track_count) ** 2
        base_odds = settings.missed_link_odds + settings.missed_overlap_odds * self.overlap_fraction
        missed_odds = base_odds * proximity * larger_size / (span + settings.nearby_track_count)
        return self.compute_return_odds(size) + missed_odds

    def _score_edges(
        self,
        label: np.ndarray,
        pairs: _PairIndex,
        return_odds: np.ndarray,
        background_odds: np.ndarray,
    ) -> np.ndarray:
        """Compute how much better [E] a merge explains the tracklets' beginnings and ends.

        A second predecessor or successor adds little. A sequence of tracks therefore scores the sum
        of its links' log-odds, while those of overlapping views need no order. A pair's best edge
        is compared with its `return_odds`, and its further edges with its `background_odds`.
        """
        source, target, odds = self.edges
        inner_odds = odds * (label[source] == label[target])
        edge_pair = pairs.find_indices(label[source], label[target])
        crossing, total = np.flatnonzero(edge_pair >= 0), np.zeros(len(return_odds))
        for end in (source, target):
            keys = edge_pair[crossing] * len(label) + end[crossing]
            keys, index = np.unique(keys, return_inverse=True)
            pair, tracklet = np.divmod(keys, len(label))
            gained = np.bincount(index, odds[crossing])
            explained = np.bincount(end, inner_odds, len(label))[tracklet]
            over_return = np.log1p(gained / (explained + return_odds[pair]))
            over_background = np.log1p(gained / (explained + background_odds[pair]))
            best = np.zeros(len(total))
            np.maximum.at(best, pair, over_return - over_background)
            total += best + np.bincount(pair, over_background, len(total))
        return total / 2


class _PairIndex:
    """Looks up unordered pairs of clusters among some distinct ones."""

    def __init__(self, first: np.ndarray, second: np.ndarray, cluster_count: int) -> None:
        self._cluster_count = cluster_count
        keys = self._encode_pairs(first, second)
        self._order = np.append(keys.argsort(), -1)
        self._keys = np.append(np.sort(keys), cluster_count**2)

    def find_indices(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Find each pair's index; -1 for one that is absent."""
        position = self._keys.searchsorted(keys := self._encode_pairs(first, second))
        return np.where(self._keys[position] == keys, self._order[position], -1)

    def _encode_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.minimum(first, second) * self._cluster_count + np.maximum(first, second)
