"""Decide the identities of tracks that are still in view, within a fixed cost for each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from tfusion_plugin.geometry.trajectories import has_boxes
from tfusion_plugin.linking.correction import mark_changes
from tfusion_plugin.linking.people import extend_people
from tfusion_plugin.linking.reassignment import compute_membership
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clusters import apply_clusters, mark_pending
from tfusion_plugin.registry.keyframes import OpenTrack, find_last_tracklets
from tfusion_plugin.registry.matching import add_constrained, select_best
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.numbering import assign_identities
from tfusion_plugin.registry.retention import get_second
from tfusion_plugin.registry.table import UNASSIGNED, TrackletTable
from tfusion_plugin.registry.writer import RegistryWriter


@contextmanager
def mark_open_tracklets(table: TrackletTable, tracks: list[OpenTrack]) -> Iterator[None]:
    """Set the `is_open` column for the last tracklets of `tracks`, and clear it on exit."""
    last = find_last_tracklets(table, tracks)
    table["is_open"][last[last >= 0]] = True
    yield
    table["is_open"][:] = False


def link_open_tracks(
    writer: RegistryWriter,
    tracks: list[OpenTrack],
    ending: list[OpenTrack],
    inserted: np.ndarray,
    extended: np.ndarray,
    link_all: bool,
) -> dict[int, float]:
    """Link the open `tracks` that are young, `ending` or have a new tracklet, and store identities.

    Args:
        writer: Its table's `is_open` column marks the last tracklets of `tracks`.
        tracks: All open tracks.
        ending: Those that end in this call.
        inserted: The indices of the new tracklets.
        extended: The indices of the tracklets that have new keyframes.
        link_all: Whether every open track is linked, as after a refit.

    Returns:
        By tracklet id, the probability that a linked tracklet belongs to its cluster.
    """
    table, probability = writer.table, {}
    if not len(table):
        return {}
    last, age = find_last_tracklets(table, tracks), [t.timestamp - t.start for t in tracks]
    is_young = np.less(age, table.config.young_seconds * get_second(table.file))
    is_query = link_all | np.isin(last, inserted) | (np.isin(last, extended) & is_young)
    is_query |= np.array([track.reported is None or track in ending for track in tracks], bool)
    if writer.model is None and is_query.any():
        writer.model = RegistryModel.fit_placeholder(table, writer.device)
        writer.model.index(table, np.arange(len(table)))
    if writer.model:
        writer.model.index(table, np.append(inserted, extended))
        if len(queries := np.unique(last[is_query & (last >= 0)])):
            # The linker reassigns only tracklets with boxes, so the others start from scratch.
            free = extended[~has_boxes(table["knots"][extended])]
            may_report = link_all or any(track.reported is None for track in tracks)
            may_report |= bool((table["identity"][queries] == UNASSIGNED).any())
            probability = _link_tracklets(writer, writer.model, queries, free, may_report)
    _separate_open_tracklets(table)
    closed = find_last_tracklets(table, ending)
    table["is_open"][closed[closed >= 0]] = False
    mark_pending(table, closed[closed >= 0])
    assign_identities(table)
    return probability


def _link_tracklets(
    writer: RegistryWriter,
    model: RegistryModel,
    queries: np.ndarray,
    free: np.ndarray,
    needs_probability: bool,
) -> dict[int, float]:
    """Decide the tracklets at `queries` again, against a bounded sample of the others.

    Args:
        writer: Its table's `is_open` column marks the last tracklet of each open track.
        model: Has indexed the table.
        queries: The tracklets whose clusters may merge with others.
        free: Those of them that are decided from scratch, ignoring their present clusters.
        needs_probability: Whether the result is computed even if no cluster changes.

    Returns:
        By id, the probability that each sampled tracklet belongs to its new cluster.
    """
    table = writer.table
    order = table.sort_by_start()
    ranks = _sample_tracklets(table, order, queries)
    members = order[ranks]
    is_query, before = np.isin(members, queries), Partition.from_labels(table["label"][members])
    is_free = is_query & (np.isin(members, free) | (before.size[before.label] == 1))
    posterior = model.build_posterior(table, order, ranks, writer.device)
    # A track that is still in view is brief so far, which is weak evidence that it is a fragment.
    exposure, minimum = posterior.prior.exposure, table.config.open_exposure
    exposure = replace(
        exposure, fraction=exposure.fraction.clip(minimum * table["is_open"][members])
    )
    posterior = replace(posterior, prior=replace(posterior.prior, exposure=exposure))
    after = extend_people(posterior, np.where(is_free, -1, before.label), is_query)
    after = _restore_settled(table, members, before, after, is_query)
    has_changed = mark_changes(before, after)
    if has_changed.any():
        apply_clusters(table, members[has_changed], Partition.from_labels(after.label[has_changed]))
    if not (needs_probability or has_changed.any()):
        return {}
    probability = compute_membership(posterior, after).probability[:, 0]
    return dict(zip(table["id"][members].tolist(), probability.tolist(), strict=True))


def _separate_open_tracklets(table: TrackletTable) -> None:
    """Where open tracks of one camera share a cluster, move the later ones to new clusters."""
    indices = np.flatnonzero(table["is_open"])
    indices = indices[table["track"][indices].argsort(kind="stable")]
    keys = pd.DataFrame({name: table[name][indices] for name in ("clock", "label")})
    for index in indices[keys.duplicated().to_numpy()].tolist():
        members = np.flatnonzero(table["label"] == table["label"][index])
        is_moved = table["track"][members] == table["track"][index]
        for part in (members[is_moved], members[~is_moved]):
            table["label"][part] = -1 - part[:1]


def _sample_tracklets(table: TrackletTable, order: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Select the latest tracklets, and some of each candidate cluster, as ranks in `order`."""
    config, rank = table.config, order.argsort()
    scores = table["sketch"][queries] @ table["sketch"].T
    # The query's own track would take all the best scores.
    scores[table["track"][queries, None] == table["track"]] = -1
    similar = select_best(scores, config.live_candidate_count).ravel()
    anchors = rank[np.concatenate([queries, similar, np.flatnonzero(table["is_open"])])]
    label = table["label"][order]
    latest = rank[-config.live_context_size :]
    ranks = np.union1d(latest, anchors)
    members = np.flatnonzero(np.isin(label, label[ranks]))
    groups = pd.Series(members).groupby(label[members])
    size = groups.transform("size").to_numpy()
    position = groups.cumcount(ascending=False).to_numpy()
    count = np.clip(config.live_member_budget // groups.ngroups, 1, config.cluster_sample_size)
    # Evenly spaced members cover a person's poses and cameras better than consecutive ones.
    is_sampled = position * count % size < count
    return add_constrained(table, order, np.union1d(ranks, members[is_sampled]))


def _restore_settled(
    table: TrackletTable,
    members: np.ndarray,
    before: Partition,
    after: Partition,
    is_query: np.ndarray,
) -> Partition:
    """Move the older `members` only with the majority of their cluster.

    They are sampled without their neighbours in time, so only a refit may reassign them singly.
    """
    track = table["track"][members]
    is_recent = members >= len(table) - table.config.live_context_size
    is_movable = is_query | (
        is_recent & np.isin(track, track[is_query | table["is_open"][members]])
    )
    votes = pd.DataFrame({"old": before.label, "new": after.label})[~is_movable].value_counts()
    majority = votes.reset_index().drop_duplicates("old").set_index("old")["new"]
    label = after.label.copy()
    label[~is_movable] = majority[before.label[~is_movable]]
    return Partition.from_labels(label)
