"""The local search over partitions: cut people into subclusters, and merge or reassign those."""

import numpy as np

from tfusion_plugin.arrays import argmax_by_group, dot_rows, l2_normalize, sum_by_group
from tfusion_plugin.geometry.motion import Edges
from tfusion_plugin.linking.candidates import find_nearest_neighbours
from tfusion_plugin.linking.merging import merge_greedily
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.reassignment import reassign_tracklets
from tfusion_plugin.partition import Partition

POWER_ITERATION_COUNT = 8


def list_candidates(
    posterior: Posterior, clusters: Partition, queries: np.ndarray | None = None
) -> np.ndarray:
    """List pairs [2, E] of tracklets whose clusters may be one person, one of them in `queries`."""
    prior, all_clusters = posterior.prior, np.arange(len(clusters))
    queries = all_clusters if queries is None else queries
    means = posterior.compute_means(clusters, all_clusters)
    neighbours = find_nearest_neighbours(
        means, queries, posterior.device, posterior.settings.candidates
    )
    colocated = np.stack(prior.potentials[:2])[:, prior.potentials.log_odds > 0]
    pairs = np.hstack([clusters.first_item[neighbours], np.stack(prior.edges[:2]), colocated])
    return pairs[:, np.isin(clusters.label[pairs], queries).any(0)]


def assemble_people(
    posterior: Posterior,
    subclusters: Partition,
    queries: np.ndarray | None = None,
    *,
    is_tolerant: bool = False,
    is_seeding: bool = False,
) -> Partition:
    """Merge `subclusters` into people, starting from the subclusters `queries`, or from all.

    Args:
        posterior: The evidence.
        subclusters: Clusters that are not split.
        queries: The subclusters that seek a merge.
        is_tolerant: Whether a person may get a few concurrent tracklets, to be reassigned.
        is_seeding: Whether merges of complete visits gain `seeding_log_odds`.
    """

    def score_merges(clusters: Partition, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # Without times, nothing joins tracks into visits.
        is_visit = posterior.prior.compute_sizes(clusters) > 1.5
        is_visit |= np.isnan(tracklets.start[clusters.first_item])
        bonus = settings.seeding_log_odds * (is_seeding & is_visit[first] & is_visit[second])
        return posterior.score_merges(clusters, first, second) + bonus

    tracklets, settings = posterior.tracklets, posterior.settings.clustering
    tolerance = settings.concurrent_tolerance * (is_tolerant and tracklets.is_reassignable.all())
    if len(subclusters if queries is None else queries) > settings.max_searched_count:
        edges = np.stack(posterior.prior.edges[:2])
        subclusters = merge_greedily(tracklets, subclusters, edges, score_merges, tolerance)
        queries = None
    for _ in range(settings.search_count):
        candidates = list_candidates(posterior, subclusters, queries)
        people = merge_greedily(tracklets, subclusters, candidates, score_merges, tolerance)
        queries = np.flatnonzero(np.bincount(people.label[subclusters.first_item]) > 1)
        subclusters = people
        if not len(queries):
            break
    return people


def reassign_people(posterior: Posterior, people: Partition) -> Partition:
    """Reassign the parts of tracks, merge the resulting clusters, and reassign once more."""
    if not posterior.tracklets.is_reassignable.any():
        return people
    people = assemble_people(posterior, reassign_tracklets(posterior, people), is_tolerant=True)
    return reassign_tracklets(posterior, people)


def refine_people(posterior: Posterior, people: Partition) -> Partition:
    """Reassign the parts of tracks, and split the clusters that hold two people."""
    people = reassign_people(posterior, people)
    halves = bisect_people(posterior, people)
    is_half = (np.bincount(people.label[halves.first_item]) > 1)[people.label[halves.first_item]]
    return assemble_people(posterior, halves, np.flatnonzero(is_half))


def cut_randomly(posterior: Posterior, people: Partition, rng: np.random.Generator) -> Partition:
    """Cut people into subclusters, at all returns and at a random part of the other edges."""
    edges, tracklets = _find_best_predecessors(posterior, people), posterior.tracklets
    is_continuation = tracklets.track[edges.source] == tracklets.track[edges.target]
    cut_odds = posterior.settings.clustering.cut_odds
    keep_probability = np.where(is_continuation, edges.odds / (edges.odds + cut_odds), 0.5)
    edges = edges.take(rng.random(len(edges.odds)) < keep_probability)
    subclusters = Partition.from_edges(len(tracklets), edges.source, edges.target)
    return tracklets.impose_constraints(subclusters)


def bisect_people(posterior: Posterior, people: Partition) -> Partition:
    """Split each person's visits in two, along the first principal axis of their appearance."""
    edges = _find_best_predecessors(posterior, people)
    edges = edges.take(edges.odds > 1)
    visits = Partition.from_edges(len(people.label), edges.source, edges.target)
    person = people.label[visits.first_item]
    if not len(selected := np.flatnonzero(np.bincount(person)[person] > 1)):
        return people
    groups = Partition.from_labels(person[selected])
    group, means = groups.label, posterior.compute_means(visits, selected)
    residual = means - sum_by_group(means, group, weight=1 / groups.size[group])[group]
    projection = np.isin(np.arange(len(group)), groups.first_item).astype(float)
    for _ in range(POWER_ITERATION_COUNT):
        axes = l2_normalize(sum_by_group(residual, group, weight=projection))
        projection = dot_rows(residual, axes[group])
    side = np.zeros(len(visits), int)
    side[selected] = projection > 0
    return posterior.tracklets.impose_constraints(people.split_by_key(side[visits.label]))


def _find_best_predecessors(posterior: Posterior, people: Partition) -> Edges:
    """Find the strongest edge into each tracklet from its own person."""
    edges = posterior.prior.edges
    edges = edges.take(people.label[edges.source] == people.label[edges.target])
    return edges.take(argmax_by_group(edges.target, edges.odds))
