"""The smallest change to a partition that satisfies a user's answers."""

import numpy as np
import pandas as pd

from tfusion_plugin.linking.merging import find_conflicts, merge_greedily
from tfusion_plugin.linking.moves import list_candidates
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets


def correct_people(posterior: Posterior, people: Partition) -> Partition:
    """Change `people` so that the constraints of the posterior's tracklets hold.

    Must-links merge clusters or move tracks, and cannot-links split clusters. The clusters that
    have an answer or were changed then absorb others, but only on strong evidence. All other
    clusters stay as they are.
    """
    tracklets = posterior.tracklets
    people = people.split_by_key(tracklets.constraints.is_rejected.astype(int))
    parts = _find_parts(tracklets, people)
    joined = _satisfy_must_links(posterior, people, parts)
    corrected = _satisfy_cannot_links(posterior, joined, parts, mark_changes(people, joined))
    return _merge_further(
        posterior, corrected, mark_changes(people, corrected) | tracklets.is_answered
    )


def mark_changes(before: Partition, after: Partition) -> np.ndarray:
    """Mark the items [T] whose cluster has gained or lost an item."""
    common = before.split_by_key(after.label)
    size = common.size[common.label]
    return (size != before.size[before.label]) | (size != after.size[after.label])


def _find_parts(tracklets: Tracklets, people: Partition) -> Partition:
    """Split the people into their parts of tracks, and those again between different groups."""
    parts, group = people.split_by_key(tracklets.tracks.label), tracklets.constraints.group
    nearest = pd.Series(group).where(group >= 0).groupby(parts.label).ffill()
    return parts.split_by_key(nearest.groupby(parts.label).bfill().fillna(-1).to_numpy(int))


def _satisfy_must_links(posterior: Posterior, people: Partition, parts: Partition) -> Partition:
    """Bring each group of must-linked tracklets, with their `parts`, into one cluster."""
    group = posterior.tracklets.constraints.group
    answered = np.flatnonzero(group >= 0)
    for pair in answered[Partition.from_labels(group[answered]).consecutive_pairs].T:
        if np.not_equal(*people.label[pair]):
            is_moved = np.isin(parts.label, parts.label[group == group[pair[0]]])
            people = _join_clusters(posterior, people, pair, is_moved)
    return people


def _join_clusters(
    posterior: Posterior, people: Partition, pair: np.ndarray, is_moved: np.ndarray
) -> Partition:
    """Apply the likeliest way to join a `pair` of tracklets.

    Either their clusters merge, or the tracklets `is_moved` [T] of one cluster move to the other,
    or those of both form a new cluster.
    """
    settings, label = posterior.settings, people.label
    in_first, in_second = label == label[pair[0]], label == label[pair[1]]
    first, second = in_first & is_moved, in_second & is_moved

    def score_merge(source: np.ndarray, target: np.ndarray, may_conflict: bool = False) -> float:
        if not target.any():
            return 0.0
        clusters = Partition.from_labels(np.select([source, target], [-1, -2], label))
        ends = clusters.label[[[source.argmax()], [target.argmax()]]]
        tolerance = settings.clustering.concurrent_tolerance
        if (
            not may_conflict
            and find_conflicts(posterior.tracklets, clusters, ends[0], ends[1], tolerance).item()
        ):
            return -np.inf
        return posterior.score_merges(clusters, *ends).item()

    first_loss, second_loss = (
        score_merge(first, in_first & ~first, True),
        score_merge(second, in_second & ~second, True),
    )
    merge_score = score_merge(in_first, in_second)
    if np.isfinite(merge_score):
        merge_score = max(merge_score, settings.correction.min_merge_log_odds)
    options = [
        (merge_score, in_first | in_second),
        (score_merge(first, in_second) - first_loss, first | in_second),
        (score_merge(second, in_first) - second_loss, in_first | second),
        (score_merge(first, second, True) - first_loss - second_loss, first | second),
    ]
    return Partition.from_labels(np.where(max(options, key=lambda option: option[0])[1], -1, label))


def _satisfy_cannot_links(
    posterior: Posterior, people: Partition, parts: Partition, has_changed: np.ndarray
) -> Partition:
    """Reassemble from their `parts` the clusters with a cannot-link or a new concurrent pair."""
    tracklets, label = posterior.tracklets, people.label
    named = np.flatnonzero(tracklets.name >= 0)
    names = named[Partition.from_labels(label[named]).consecutive_pairs]
    concurrent = tracklets.concurrent_pairs
    pairs = np.hstack(
        [
            tracklets.constraints.different,
            names[:, np.not_equal(*tracklets.name[names])],
            concurrent[:, has_changed[concurrent[0]]],
        ]
    )
    violations = pairs[:, np.equal(*label[pairs])]
    if not violations.size:
        return people
    is_split = np.isin(label, label[violations])
    subclusters = tracklets.impose_constraints(
        people.split_by_key(np.where(is_split, parts.label, -1))
    )
    heads = pd.DataFrame(
        {"tracklet": subclusters.first_item, "person": label[subclusters.first_item]}
    )
    is_anchor = np.isin(np.arange(len(subclusters)), subclusters.label[violations])
    candidates = np.hstack(
        [
            heads.merge(heads[is_anchor], on="person")[["tracklet_x", "tracklet_y"]].to_numpy().T,
            list_candidates(posterior, subclusters, np.unique(subclusters.label[is_split])),
        ]
    )

    def score_merges(clusters: Partition, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (
            posterior.score_merges(clusters, first, second)
            + posterior.settings.correction.cohesion_log_odds
        )

    return merge_greedily(
        tracklets, subclusters, candidates[:, np.equal(*label[candidates])], score_merges
    )


def _merge_further(posterior: Posterior, people: Partition, is_query: np.ndarray) -> Partition:
    """Merge the clusters of the tracklets `is_query` [T] with others, on strong evidence."""

    def score_merges(clusters: Partition, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (
            posterior.score_merges(clusters, first, second)
            - posterior.settings.correction.margin_log_odds
        )

    candidates = list_candidates(posterior, people, np.unique(people.label[is_query]))
    return merge_greedily(posterior.tracklets, people, candidates, score_merges)
