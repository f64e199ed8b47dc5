"""Apply a new clustering of some tracklets to the table.

The changed clusters get negative labels. They stay pending until `assign_identities` runs, at the
end of the transaction.
"""

import numpy as np
import pandas as pd

from tfusion_plugin.linking.known import NOT_A_PERSON
from tfusion_plugin.linking.merging import accept_all, merge_greedily
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.table import TrackletTable
from tfusion_plugin.tracklets.tracklets import Tracklets


def apply_clusters(table: TrackletTable, indices: np.ndarray, people: Partition) -> None:
    """Cluster the tracklets at `indices` as `people`, subject to answers and concurrency.

    Every other tracklet of their old clusters follows the latest earlier one of these in its
    cluster, or else the first later one.
    """
    label, name = table["label"], table["name"]
    is_involved = np.isin(label, label[indices])
    if names := set(name[is_involved]) - {"", NOT_A_PERSON}:
        is_involved |= np.isin(label, label[pd.Series(name).isin(names).to_numpy()])
    involved = table.sort_by_start(np.flatnonzero(is_involved))
    position = (by_index := involved.argsort())[involved[by_index].searchsorted(indices)]
    person = pd.Series(people.label, position).reindex(range(len(involved)))

    tracklets = table.build_tracklets(involved, with_features=False)
    old = Partition.from_labels(label[involved])
    nearest = person.groupby(old.label).ffill().groupby(old.label).bfill().fillna(-1)
    subclusters = old.split_by_key(nearest.to_numpy(int))
    initial = _resolve_violations(tracklets, subclusters)
    candidates = np.hstack([subclusters.consecutive_pairs, position[people.consecutive_pairs]])
    merged = merge_greedily(tracklets, initial, candidates, accept_all)
    label[involved] = -1 - involved[merged.first_item[merged.label]]


def mark_pending(table: TrackletTable, indices: np.ndarray) -> None:
    """Make the clusters at `indices` pending, so that they are classified again."""
    label = table["label"]
    members = np.flatnonzero(np.isin(label, label[indices]) & (label >= 0))
    clusters = Partition.from_labels(label[members])
    label[members] = -1 - members[clusters.first_item[clusters.label]]


def _resolve_violations(tracklets: Tracklets, subclusters: Partition) -> Partition:
    """Impose the must-links. Where `subclusters` conflict, only answered tracklets move."""
    if not (tracklets.is_answered.any() or tracklets.constraints.is_rejected.any()):
        return subclusters
    merged, named = tracklets.impose_constraints(subclusters), np.flatnonzero(tracklets.name >= 0)
    names = named[Partition.from_labels(merged.label[named]).consecutive_pairs]
    names = names[:, np.not_equal(*tracklets.name[names])]
    pairs = np.hstack([names, tracklets.constraints.different, tracklets.concurrent_pairs])
    violated = merged.label[pairs[0, np.equal(*merged.label[pairs])]]
    is_detached = tracklets.is_answered & np.isin(merged.label, violated)
    key = np.where(is_detached, np.arange(len(tracklets)), -1)
    return tracklets.impose_constraints(subclusters.split_by_key(key))
