"""Greedy agglomeration of clusters, under hard constraints."""

from collections.abc import Callable

import numpy as np

from tfusion_plugin.arrays import argmax_by_group, rank_weights
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets

MergeScore = Callable[[Partition, np.ndarray, np.ndarray], np.ndarray]
"""Gives the log-odds [E] that each of some distinct pairs of clusters is one person."""

PRUNING_LOG_ODDS = -6.0
"""Pairs with lower log-odds are not scored again as their clusters grow."""
ABSORPTION_RATIO = 6
"""A cluster may absorb several in one round if it is this many times as large as each of them."""


def merge_greedily(
    tracklets: Tracklets,
    clusters: Partition,
    candidates: np.ndarray,
    score_merges: MergeScore,
    tolerance: float = 0.0,
) -> Partition:
    """Merge clusters, best first, for as long as the log-odds are positive.

    Args:
        tracklets: Give the constraints, as `find_conflicts` reads them.
        clusters: The starting point.
        candidates: Pairs of tracklets whose clusters may be merged, shape [2, E].
        score_merges: The log-odds.
        tolerance: The concurrent pairs that two clusters may have, per tracklet of the smaller.
    """
    score, has_changed = np.zeros(candidates.shape[1]), np.ones(len(clusters), bool)
    while True:
        first, second = np.sort(clusters.label[candidates], axis=0)
        index = np.unique(first * len(clusters) + second, return_index=True)[1]
        index = index[first[index] != second[index]]
        index = index[~find_conflicts(tracklets, clusters, first[index], second[index], tolerance)]
        candidates, first, second = candidates[:, index], first[index], second[index]
        score, is_stale = score[index], has_changed[first] | has_changed[second]
        if is_stale.any():
            score[is_stale] = score_merges(clusters, first[is_stale], second[is_stale])
        if not len(positive := np.flatnonzero(score > 0)):
            return clusters
        merges = _select_merges(
            tracklets, clusters, first[positive], second[positive], score[positive]
        )
        merged = clusters.merge_clusters(*merges)
        has_changed = np.bincount(merged.label[clusters.first_item]) > 1
        is_viable = score > PRUNING_LOG_ODDS
        clusters, candidates, score = merged, candidates[:, is_viable], score[is_viable]


def accept_all(clusters: Partition, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Score every merge as positive, so that only the constraints decide."""
    return np.ones(len(first))


def find_conflicts(
    tracklets: Tracklets,
    clusters: Partition,
    first: np.ndarray,
    second: np.ndarray,
    tolerance: float = 0.0,
) -> np.ndarray:
    """Mark the pairs of clusters that have concurrent tracklets, two names or a cannot-link."""
    count = count_concurrent_pairs(tracklets, clusters, first, second)
    name = np.full(len(clusters), -1)
    name[clusters.label[tracklets.name >= 0]] = tracklets.name[tracklets.name >= 0]
    is_named = name >= 0
    limit = tolerance * np.minimum(clusters.size[first], clusters.size[second])
    is_conflict = (count > limit) | (
        is_named[first] & is_named[second] & (name[first] != name[second])
    )
    if tracklets.answers:
        is_rejected = np.bincount(clusters.label, tracklets.answers.is_rejected) > 0
        is_conflict |= is_rejected[first] != is_rejected[second]
        is_conflict |= _count_pairs(tracklets.answers.different, clusters, first, second) > 0
    return is_conflict


def count_concurrent_pairs(
    tracklets: Tracklets, clusters: Partition, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Count the concurrent pairs of tracklets [E] between each two clusters."""
    return _count_pairs(tracklets.concurrent_pairs, clusters, first, second)


def _count_pairs(
    pairs: np.ndarray, clusters: Partition, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    low, high = np.sort(clusters.label[pairs], axis=0)
    pair_keys = np.sort(low * len(clusters) + high)
    keys = np.minimum(first, second) * len(clusters) + np.maximum(first, second)
    return pair_keys.searchsorted(keys, "right") - pair_keys.searchsorted(keys)


def _select_merges(
    tracklets: Tracklets,
    clusters: Partition,
    first: np.ndarray,
    second: np.ndarray,
    score: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Select the pairs that are each other's best, and small clusters whose best is a large one."""
    rank, size = np.tile(rank_weights(score), 2), clusters.size
    source, target = np.append(first, second), np.append(second, first)
    best = argmax_by_group(source, rank)
    source, target, rank = source[best], target[best], rank[best]
    partner = np.full(len(clusters), -1)
    partner[source] = target
    is_mutual = (partner[target] == source) & (
        (size[source] < size[target]) | (size[source] == size[target]) & (source < target)
    )
    is_small = ABSORPTION_RATIO * size[source] <= size[target]
    is_moving = np.zeros(len(clusters), bool)
    is_moving[source[is_mutual | is_small]] = True
    is_selected = is_mutual | (is_small & ~is_moving[target])
    source, target, rank = source[is_selected], target[is_selected], rank[is_selected]

    # Of two clusters that join the same one and exclude each other, the worse waits a round.
    destination, cluster_rank = np.full((2, len(clusters)), -1)
    destination[source], cluster_rank[source] = target, rank
    named = np.unique(clusters.label[tracklets.name >= 0])
    named = named[np.lexsort((cluster_rank[named], destination[named]))]
    exclusive = np.hstack([tracklets.concurrent_pairs, tracklets.constraints.different])
    pairs = np.hstack([clusters.label[exclusive], [named[:-1], named[1:]]])
    pairs = pairs[:, (destination[pairs[0]] == destination[pairs[1]]) & (pairs[0] != pairs[1])]
    is_allowed = ~np.isin(source, np.where(np.less(*cluster_rank[pairs]), *pairs))
    return source[is_allowed], target[is_allowed]
