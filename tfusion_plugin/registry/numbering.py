"""Assign persistent identities to the pending clusters, and log the changes."""

import time

import numpy as np

from tfusion_plugin.geometry.trajectories import has_boxes
from tfusion_plugin.linking.people import classify_clusters
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.eviction import relabel_evicted
from tfusion_plugin.registry.file import RegistryFile
from tfusion_plugin.registry.retention import get_second
from tfusion_plugin.registry.table import NO_PERSON, UNASSIGNED, TrackletTable
from tfusion_plugin.tracklets.exposure import Exposure


def assign_identities(table: TrackletTable, vote_count: int | None = None) -> None:
    """Give each pending cluster an identity, store it, and log the changes.

    A `vote_count` overrides the configured `founder_vote_count`.
    """
    vote_count = table.config.founder_vote_count if vote_count is None else vote_count
    if not len(indices := np.flatnonzero(table["label"] < 0)):
        return
    clusters, old = Partition.from_labels(table["label"][indices]), table["identity"][indices]
    is_person = _find_people(table, indices)[clusters.first_item]
    identity, founded = _choose_identities(table, indices, clusters, is_person, vote_count)
    new = identity[clusters.label]
    label = table["label"][indices] = table["id"][indices[clusters.first_item]][clusters.label]
    if table.evicted_id:
        moved = relabel_evicted(table, indices, label, new)
        ids, moved_old, moved_new = moved[["id", "old", "new"]].to_numpy().T
        _log_changes(table.file, ids, moved_old, moved_new, identity)
    is_stale = (new != old) | (founded != table["founded"][indices])
    is_stale |= label != table["cluster"][indices]
    table.update(
        indices[is_stale],
        identity=new[is_stale],
        founded=founded[is_stale],
        cluster=label[is_stale],
    )
    _log_changes(table.file, table["id"][indices], old, new, identity)


def _choose_identities(
    table: TrackletTable,
    indices: np.ndarray,
    clusters: Partition,
    is_person: np.ndarray,
    vote_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the identity of each of the `clusters`, and the new `founded` column at `indices`.

    An identity belongs to its founder: the tracklet that first had it or, once that has expired,
    the earliest one that has it. A cluster takes the lowest active identity of its founders, or
    else the lowest inactive one, or else a new one. Its other identities become inactive.
    """
    old, founded = table["identity"][indices], table["founded"][indices]
    is_member = is_person[clusters.label]
    founded[~is_member & np.isin(founded, old[is_member])] = -1  # the person keeps the identity
    is_founder = (founded == old) & (old >= 0) & has_boxes(table["knots"][indices])
    for founder in np.flatnonzero(is_founder).tolist():
        voters = np.flatnonzero((old == old[founder]) & is_member)
        transfer_identity(founded, clusters.label, founder, voters[:vote_count])
    active, earliest = np.unique(np.where(is_member, old, NO_PERSON), return_index=True)
    is_orphaned = (active >= 0) & ~np.isin(active, founded)
    founded[earliest[is_orphaned]] = active[is_orphaned]

    identity = np.full(len(clusters), unnumbered := np.iinfo(np.int64).max)
    for is_founder in (np.isin(founded, active[active >= 0]), founded >= 0):
        is_founder &= (identity == unnumbered)[clusters.label]
        np.minimum.at(identity, clusters.label[is_founder], founded[is_founder])
    identity[~is_person] = NO_PERSON
    issued_count, new_people = table.file["issued"] or 0, np.flatnonzero(identity == unnumbered)
    identity[new_people] = issued_count + np.arange(len(new_people))
    table.file["issued"] = issued_count + len(new_people)
    founded[clusters.first_item[new_people]] = identity[new_people]
    return identity, founded


def transfer_identity(
    founded: np.ndarray, label: np.ndarray, founder: int, voters: np.ndarray
) -> None:
    """Pass a `founder`'s identity, in `founded`, to the cluster `label` that most `voters` have."""
    labels, counts = np.unique(label[voters], return_counts=True)
    if counts.max(initial=0) > (label[voters] == label[founder]).sum():
        successors = voters[label[voters] == labels[counts.argmax()]]
        successor = successors[founded[successors].argmin()]
        founded[founder], founded[successor] = -1, founded[founder]


def _log_changes(
    file: RegistryFile, ids: np.ndarray, old: np.ndarray, new: np.ndarray, active: np.ndarray
) -> None:
    """Log each change of an `old` identity, as `joined` unless that is still `active`."""
    has_changed = (new != old) & (old != UNASSIGNED)
    is_joined = (old == NO_PERSON) | ((new != NO_PERSON) & ~np.isin(old, active))
    columns = np.where(is_joined, "joined", "parted"), ids, old, new
    rows = zip(*(column[has_changed].tolist() for column in columns), strict=True)
    file.connection.executemany(
        "INSERT INTO changes (at, kind, track, old, new) VALUES (?, ?, ?, ?, ?)",
        ((time.time(), *row) for row in rows),
    )


def _find_people(table: TrackletTable, indices: np.ndarray) -> np.ndarray:
    """Mark the tracklets at `indices` whose cluster is neither static nor a fragment."""
    context = np.arange(max(len(table) - table.config.classification_context_size, 0), len(table))
    order = table.sort_by_start(sample := np.union1d(indices, context))
    tracklets, clusters = table.build_tracklets(order), Partition.from_labels(table["label"][order])
    is_static, is_person = classify_clusters(
        tracklets, Exposure.from_tracklets(tracklets), clusters
    )
    # A track that is still in view is not a fragment, and may be a person who pauses briefly.
    duration = tracklets.end[clusters.last_item] - tracklets.start[clusters.first_item]
    is_static &= duration > table.config.min_static_seconds * get_second(table.file)
    is_open = table["is_open"][order] & ~tracklets.constraints.is_rejected
    is_person |= ~is_static & (np.bincount(clusters.label, is_open) > 0)
    # The cached representatives of a person are too few to show that it is no fragment.
    is_archived = (table["id"][order] <= table.evicted_id) & (table["identity"][order] >= 0)
    is_person |= np.bincount(clusters.label, is_archived) > 0
    return is_person[clusters.label[order.argsort()[sample.searchsorted(indices)]]]
