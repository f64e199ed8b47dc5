"""The probability that a cluster has all of one person's tracks and no others."""

import numpy as np
from scipy.special import expit

from tfusion_plugin.linking.merging import find_conflicts
from tfusion_plugin.linking.moves import bisect_people, list_candidates
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.reassignment import compute_membership
from tfusion_plugin.partition import Partition


def estimate_confidences(
    posterior: Posterior, people: Partition, is_person: np.ndarray
) -> np.ndarray:
    """Estimate the probability [P] that no merge, split or move of a track would be right.

    Args:
        posterior: The evidence on T tracklets.
        people: Their P clusters.
        is_person: Whether a cluster counts, shape [P]. Merges with others are ignored.
    """
    tracklets = posterior.tracklets
    pairs = np.unique(np.sort(people.label[list_candidates(posterior, people)], axis=0), axis=1)
    pairs = pairs[:, (pairs[0] != pairs[1]) & is_person[pairs].all(0)]
    pairs = pairs[:, ~find_conflicts(tracklets, people, pairs[0], pairs[1])]
    odds = np.exp(posterior.score_merges(people, *pairs).clip(max=30))
    confidence = 1 / (1 + np.bincount(pairs.ravel(), np.tile(odds, 2), len(people)))

    halves = bisect_people(posterior, people)
    person = people.label[halves.first_item]
    first, second = Partition.from_labels(person).consecutive_pairs
    confidence[person[first]] *= expit(posterior.score_merges(halves, first, second))

    probability = compute_membership(posterior, people).probability
    stay_probability = np.where(tracklets.is_answered, 1, probability[:, 0])
    parts = people.split_by_key(tracklets.tracks.label)
    part_weight = np.bincount(parts.label, tracklets.weight)
    part_probability = np.bincount(parts.label, stay_probability * tracklets.weight) / part_weight
    # A part is weighted by its exposure, so that a few frames of a crossing count for little.
    exposure = posterior.prior.exposure.sum_by_cluster(parts).clip(max=1)
    move_probability = (1 - part_probability) * exposure
    max_move_probability = np.zeros(len(people))
    np.maximum.at(max_move_probability, people.label[parts.first_item], move_probability)
    # Merges and splits of clusters, and moves of tracks, are largely the same alternatives,
    # hence the geometric mean.
    return np.sqrt(confidence * (1 - max_move_probability))
