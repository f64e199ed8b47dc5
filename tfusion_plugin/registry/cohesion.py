"""Hysteresis for refits, which cluster from scratch and could undo earlier merges."""

import numpy as np
import pandas as pd

from tfusion_plugin.linking.merging import merge_greedily
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.reassignment import reassign_tracklets
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.table import TrackletTable


def restore_merges(
    table: TrackletTable,
    indices: np.ndarray,
    posterior: Posterior,
    people: Partition,
    cohesion: float,
) -> Partition:
    """Merge the `people` that a refit has split from one stored cluster, unless they conflict.

    Args:
        table: Has the stored clusters.
        indices: The fitted tracklets, in the order of `posterior`.
        posterior: The refit's evidence.
        people: The refit's clusters.
        cohesion: The log-odds that such a merge gains. It is unlimited in a cluster that a `same`
            answer has merged, because the answer links only two of its tracklets.
    """
    label, same = table["label"], table.find_answer_pairs()[0]
    confirmed = label[same[0, same[0] != same[1]]]
    if not cohesion and not len(confirmed):
        return people
    votes = pd.DataFrame({"person": people.label, "origin": label[indices]}).value_counts()
    votes = votes.reset_index().drop_duplicates("person")
    votes = votes[bool(cohesion) | votes["origin"].isin(confirmed)]
    largest = votes.groupby("origin")["person"].transform("first")
    candidates = people.first_item[np.stack([largest, votes["person"]])]
    bonus = np.zeros(len(people))
    bonus[votes["person"]] = np.where(votes["origin"].isin(confirmed), np.inf, cohesion)

    def score_merges(clusters: Partition, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        log_odds = posterior.score_merges(clusters, first, second)
        return (log_odds + bonus[people.label[clusters.first_item[first]]]).clip(max=1e6)

    tracklets = posterior.tracklets
    tolerance = posterior.settings.clustering.concurrent_tolerance * tracklets.is_reassignable.all()
    merged = merge_greedily(tracklets, people, candidates, score_merges, tolerance)
    has_conflict = np.equal(*merged.label[tracklets.concurrent_pairs]).any()
    return reassign_tracklets(posterior, merged) if has_conflict else merged
