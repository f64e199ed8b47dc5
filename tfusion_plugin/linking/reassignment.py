"""Reassignment of every tracklet to the people's prototypes, by loopy belief propagation.

Along one tracker's id this is the forward-backward algorithm, which finds where ids were swapped.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from tfusion_plugin.appearance.calibration import Similarities
from tfusion_plugin.arrays import argmax_by_group, dot_rows, l2_normalize, sum_by_group
from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.prior import Prior
from tfusion_plugin.linking.settings import ClusteringSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.retrieval.topk import select_largest

BATCH_SIZE = 2048


class Membership(NamedTuple):
    """Each tracklet's candidate clusters [T, C] and their probabilities.

    The first is its present cluster, and the last is a new one for its part of its track.
    """

    cluster: np.ndarray
    probability: np.ndarray


def compute_membership(posterior: Posterior, people: Partition) -> Membership:
    """Compute the probability that each tracklet belongs to each of its candidate `people`."""
    prior, settings = posterior.prior, posterior.settings.clustering
    edges, edge_coupling, neighbours = _couple_edges(prior, people)
    cluster, log_odds = _score_candidates(posterior, people, neighbours)
    concurrent = np.unique(np.sort(prior.tracklets.concurrent_pairs, axis=0), axis=1)
    pairs = np.hstack([edges, np.stack(prior.potentials[:2]), concurrent])
    exclusion = np.full(concurrent.shape[1], settings.exclusion_log_odds)
    coupling = np.concatenate(
        [edge_coupling, settings.position_weight * prior.potentials.log_odds, exclusion]
    )
    return Membership(cluster, _propagate_beliefs(cluster, log_odds, pairs, coupling, settings))


def reassign_tracklets(posterior: Posterior, people: Partition) -> Partition:
    """Move each tracklet to its likeliest person, and evict the less likely of two concurrent."""
    tracklets, (cluster, probability) = posterior.tracklets, compute_membership(posterior, people)
    index, is_answered = np.arange(len(cluster)), tracklets.is_answered
    is_fixed = is_answered | tracklets.constraints.is_rejected | ~tracklets.is_reassignable
    choice = np.where(is_fixed, 0, probability.argmax(1))
    label, certainty = cluster[index, choice], probability[index, choice] + is_fixed + is_answered
    pairs = tracklets.concurrent_pairs[:, np.equal(*label[tracklets.concurrent_pairs])]
    evicted = np.where(np.less(*certainty[pairs]), pairs[0], pairs[1])
    label[evicted] = 2 * len(label) + evicted
    return tracklets.impose_constraints(Partition.from_labels(label))


def _couple_edges(prior: Prior, people: Partition) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select each tracklet's best edges within and beyond its person.

    Returns:
        The edges [2, E]; what each gains if its ends agree [E]; and for each tracklet, the person
        at its best outer successor and predecessor [2, T].
    """
    label, ends, odds = people.label, np.stack(prior.edges[:2]), prior.edges.odds
    is_inner, is_selected = np.equal(*label[ends]), np.zeros(len(odds), bool)
    neighbours, competing = np.tile(label, (2, 1)), np.zeros(len(odds))
    for side, (node, other) in enumerate((ends, ends[::-1])):
        for mask in (is_inner, ~is_inner):
            best = np.flatnonzero(mask)[argmax_by_group(node[mask], odds[mask])]
            is_selected[best] = True
        neighbours[side, node[best]] = label[other[best]]
        inner_odds = odds * is_inner
        competing = np.maximum(competing, np.bincount(node, inner_odds)[node] - inner_odds)
    competing *= np.not_equal(*prior.tracklets.track[ends])
    return_odds = prior.compute_return_odds(prior.compute_sizes(people))[label[ends]].max(0)
    return ends[:, is_selected], np.log1p(odds / (return_odds + competing))[is_selected], neighbours


def _score_candidates(
    posterior: Posterior, people: Partition, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """List each tracklet's candidates [T, C], and score them by appearance and popularity."""
    prior, label, weight = posterior.prior, people.label, posterior.tracklets.weight
    # A tracklet's own person is scored without the near-duplicates from its own track.
    parts, size = people.split_by_key(posterior.tracklets.tracks.label), np.bincount(label, weight)
    rest_size = size[label] - np.bincount(parts.label, weight)[parts.label]
    cluster, cosine = _compare_with_people(posterior, people, parts, neighbours)
    other_size = np.column_stack([rest_size, size[cluster[:, 1:]]]).clip(prior.settings.min_size)
    log_odds = posterior.compute_log_ratio(Similarities(cosine, np.ones(1), other_size))
    # A person returns, or is new, once for each part and not for each of its tracklets.
    part_size = parts.size[parts.label]
    log_odds += np.log(prior.compute_return_odds(other_size)) / part_size[:, None]
    log_odds += prior.score_brevity(people)[cluster]
    as_new = np.log(prior.new_fraction) / part_size + prior.score_brevity(parts)[parts.label]
    is_alone = rest_size < 1e-6
    log_odds[is_alone, 0] = as_new[is_alone]
    cluster = np.column_stack([cluster, np.where(is_alone, label, len(people) + parts.label)])
    log_odds = np.column_stack([log_odds, as_new]) * np.sqrt(weight.clip(max=1))[:, None]
    is_repeated = np.tril(cluster[:, :, None] == cluster[:, None, :], -1).any(2)
    return cluster, np.where(is_repeated, -np.inf, log_odds)


def _compare_with_people(
    posterior: Posterior, people: Partition, parts: Partition, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find each tracklet's candidates, and its cosines to them; to its own without its part."""
    vectors, weight, label = posterior.vectors, posterior.tracklets.weight, people.label
    sums, part_sums = (sum_by_group(vectors, p.label, weight=weight) for p in (people, parts))
    means, clusters, cosines = l2_normalize(sums), [], []
    settings = posterior.settings
    gallery = torch.as_tensor(means, device=posterior.device)
    for start in range(0, len(label), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        scores = compute_inner_products(
            torch.as_tensor(vectors[batch], device=posterior.device), gallery
        )
        nearest = select_largest(scores, settings.candidates.reassignment_count)[1].cpu().numpy()
        clusters.append(np.column_stack([label[batch], *neighbours[:, batch], nearest]))
        columns = torch.as_tensor(clusters[-1], device=posterior.device)
        cosines.append(scores.gather(1, columns).cpu().numpy())
        rest = l2_normalize(sums[label[batch]] - part_sums[parts.label[batch]])
        cosines[-1][:, 0] = dot_rows(vectors[batch], rest)
    cluster = np.vstack(clusters)
    compute_hubness = partial(posterior.cohort.compute_hubness, settings=settings.hubness)
    hubness = (compute_hubness(vectors)[:, None] + compute_hubness(means)[cluster]) / 2
    return cluster, np.vstack(cosines) - hubness


def _propagate_beliefs(
    cluster: np.ndarray,
    log_odds: np.ndarray,
    pairs: np.ndarray,
    coupling: np.ndarray,
    settings: ClusteringSettings,
) -> np.ndarray:
    """Compute the marginals [T, C] of a Potts model, whose agreeing `pairs` gain `coupling`."""
    cluster = np.where(np.isfinite(log_odds), cluster, -1 - np.arange(len(cluster))[:, None])
    is_shared = cluster[pairs[1], :, None] == cluster[pairs[0], None, :]
    is_active = is_shared.any((1, 2))
    pairs, coupling, is_shared = pairs[:, is_active], coupling[is_active], is_shared[is_active]
    sender, receiver = np.hstack([pairs, pairs[::-1]])
    edge, to_column, from_column = np.nonzero(np.vstack([is_shared, is_shared.swapaxes(1, 2)]))
    strength = np.expm1(np.tile(coupling, 2))[edge]
    messages, belief = np.zeros((len(sender), cluster.shape[1])), log_odds
    for _ in range(settings.iteration_count):
        cavity = softmax(belief[sender] - np.roll(messages, pairs.shape[1], 0), axis=1)
        messages *= settings.damping
        update = np.log1p(strength * cavity[edge, from_column])
        messages[edge, to_column] += (1 - settings.damping) * update
        belief = log_odds + sum_by_group(messages, receiver, group_count=len(cluster))
    return softmax(belief, axis=1)
