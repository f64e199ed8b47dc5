"""Link some stored tracklets to the others under a fitted model, scoring only likely candidates."""

import numpy as np
import torch

from tfusion_plugin.linking.correction import mark_changes
from tfusion_plugin.linking.people import extend_people
from tfusion_plugin.partition import Partition
from tfusion_plugin.registry.clusters import apply_clusters
from tfusion_plugin.registry.model import RegistryModel
from tfusion_plugin.registry.table import TrackletTable

MAX_SCORE_COUNT = 2**23
"""The size of the largest score matrix in memory."""
QUERY_BATCH_SIZE = 512


def match_tracklets(
    table: TrackletTable, model: RegistryModel, indices: np.ndarray, device: torch.device
) -> None:
    """Link the tracklets at `indices` to existing clusters or to one another."""
    order = table.sort_by_start()
    rank = order.argsort()
    for queries in np.array_split(np.sort(rank[indices]), len(indices) // QUERY_BATCH_SIZE + 1):
        candidates = find_candidates(table, order, rank, queries)
        selected = add_members(table, order, candidates)
        members, is_query = order[selected], np.isin(selected, queries)
        before = Partition.from_labels(table["label"][members])
        is_new = is_query & (before.size[before.label] == 1)
        posterior = model.build_posterior(table, order, selected, device)
        after = extend_people(posterior, np.where(is_new, -1, before.label), is_query)
        has_changed = mark_changes(before, after)
        is_affected = np.isin(after.label, after.label[has_changed | is_query])
        apply_clusters(table, members[is_affected], Partition.from_labels(after.label[is_affected]))


def find_candidates(
    table: TrackletTable, order: np.ndarray, rank: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Find the neighbours in time and appearance of `queries`. Both are ranks in `order`."""
    config, sketch, ranks = table.config, table["sketch"], []
    for batch in np.array_split(queries, len(queries) * len(table) // MAX_SCORE_COUNT + 1):
        scores = sketch[order[batch]] @ sketch.T
        adjacent, nearby = (
            (batch[:, None] + np.arange(-window, window + 1)).clip(0, len(order) - 1)
            for window in config.time_windows
        )
        nearby_scores = np.take_along_axis(scores, order[nearby], 1)
        best_nearby = select_best(nearby_scores, config.nearby_candidate_count)
        ranks += [
            adjacent.ravel(),
            np.take_along_axis(nearby, best_nearby, 1).ravel(),
            rank[select_best(scores, config.similar_candidate_count)].ravel(),
        ]
    return np.unique(np.concatenate(ranks))


def select_best(scores: np.ndarray, count: int) -> np.ndarray:
    """Select the columns [Q, count] of the highest `scores` [Q, T] in each row."""
    return torch.from_numpy(scores).topk(min(count, scores.shape[1])).indices.numpy()


def add_members(
    table: TrackletTable, order: np.ndarray, ranks: np.ndarray, count: int | None = None
) -> np.ndarray:
    """Add to `ranks` in `order` the `count` preceding and following tracklets of their clusters."""
    label, count = table["label"][order], count or table.config.cluster_sample_size
    members = np.flatnonzero(np.isin(label, label[ranks]))
    members = members[label[members].argsort(kind="stable")]
    anchors = np.flatnonzero(np.isin(members, ranks))
    # Each anchor covers an interval of `members`, and the cumulative sum counts the intervals.
    edges = np.bincount((anchors - count).clip(0), minlength=len(members))
    edges -= np.bincount(anchors + count + 1, minlength=len(members))[: len(members)]
    return add_constrained(table, order, np.sort(members[edges.cumsum() > 0]))


def add_constrained(table: TrackletTable, order: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Add to ascending `ranks` in `order` the tracklets that carry their clusters' constraints."""
    label, named = table["label"], np.flatnonzero(table["name"] != "")
    named = named[np.unique(label[named], return_index=True)[1]]
    constrained = np.append(named, np.hstack(table.find_answer_pairs()))
    constrained = constrained[np.isin(label[constrained], label[order[ranks]])]
    return np.union1d(ranks, order.argsort()[constrained]) if len(constrained) else ranks
