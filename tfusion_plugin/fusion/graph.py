"""The sparse graph of probable matches among a set of sightings.

In a small set, all pairs are scored. In a large one, each sighting is scored against the nearby
ones, which are within reach of a transit pattern. A distant pair is probable only if it is very
similar, and such pairs are searched among the means of the groups that nearby matches form.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.special import expit, logit

from tfusion_plugin.arrays import expand_ranges
from tfusion_plugin.device import cast_to_fast_dtype
from tfusion_plugin.fusion.scoring import (
    EmbeddedSightings,
    compute_fused_scores,
    compute_pair_scores,
)
from tfusion_plugin.fusion_hyperparameters import DEFAULT_HYPERPARAMETERS, FusionHyperparameters
from tfusion_plugin.retrieval.approximate import find_inner_product_neighbours
from tfusion_plugin.retrieval.diffusion import compute_weighted_means
from tfusion_plugin.retrieval.scores import show_progress, split_into_slices
from tfusion_plugin.transit.odds import MatchOdds

BATCH_SIZE = 1024

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Both nodes of each edge, as ranks in the order of time, and its log-odds."""


def build_fused_graph(
    sightings: EmbeddedSightings,
    within: MatchOdds,
    across: MatchOdds,
    seed: int = 0,
    params: FusionHyperparameters = DEFAULT_HYPERPARAMETERS,
) -> csr_array:
    """Build the symmetric [N, N] probabilities of the probable matches, with 1 on the diagonal."""
    n, by_time = len(sightings), sightings.time.argsort()
    ranked = replace(sightings, order=by_time.argsort())  # `order` is now the rank in time
    max_delta = max(within.max_delta, across.max_delta, 0)
    window_end = _find_window_ends(sightings.time[by_time], max_delta, params)

    def build_matrix(edges: list[Edges]) -> csr_array:
        first, second, log_odds = map(np.concatenate, zip(*edges, strict=True))
        upper = coo_array((expit(log_odds), (by_time[first], by_time[second])), (n, n))
        return (upper + upper.T).tocsr()

    nearby = build_matrix([*_find_nearby_edges(ranked, window_end, within, across, seed, params)])
    graph = nearby + eye_array(n, dtype=np.float32, format="csr")
    if (window_end == n).all():
        return graph
    groups, count = _group_matches(graph, seed), params.distant_neighbour_count
    first, second = _find_distant_pairs(ranked, groups, window_end, count, seed)
    log_odds = compute_pair_scores(ranked, first, second, within, across)
    is_edge = log_odds > logit(params.min_edge_probability)
    distant = ranked.order[first[is_edge]], ranked.order[second[is_edge]], log_odds[is_edge]
    return graph + build_matrix([distant])


def _find_window_ends(
    time: np.ndarray, max_delta: float, params: FusionHyperparameters
) -> np.ndarray:
    """For each index of the sorted `time` [N], find the first later index that is not nearby."""
    n, rank = len(time), np.arange(len(time))
    if n <= params.exact_graph_rows:
        return np.full(n, n)
    end = np.where(np.isnan(time), rank + 1, time.searchsorted(time + max_delta, "right"))
    return np.minimum(end, rank + 1 + params.max_nearby_pairs // n)


def _find_nearby_edges(
    sightings: EmbeddedSightings,
    window_end: np.ndarray,
    within: MatchOdds,
    across: MatchOdds,
    seed: int,
    params: FusionHyperparameters,
) -> Iterator[Edges]:
    """Yield each sighting's probable matches among the later ones before its `window_end`."""
    rng, by_time = np.random.default_rng(seed), sightings.order.argsort()
    min_log_odds = logit(params.min_edge_probability).astype(np.float32)
    sightings = replace(sightings, embedded=cast_to_fast_dtype(sightings.embedded))
    for batch in show_progress(split_into_slices(len(sightings), BATCH_SIZE), "Linking"):
        later = by_time[batch.start : window_end[batch.stop - 1]]
        query, gallery = (
            sightings.take(by_time[batch]),
            sightings.take(later[sightings.argsort(later)]),
        )
        scores = compute_fused_scores(query, gallery, within, across)
        for rows, block in scores.iterate_row_blocks():
            log_odds = block.cpu().numpy()
            cells = np.flatnonzero(log_odds > min_log_odds)
            row, column = np.divmod(cells, log_odds.shape[1])
            first, second = rows[row], scores.columns[column]
            selected = np.flatnonzero((first < second) & (second < window_end[first]))
            if len(selected) > (max_count := len(rows) * params.max_mean_degree // 2):
                selected = rng.choice(selected, max_count, replace=False)
            yield first[selected], second[selected], log_odds.ravel()[cells[selected]]


def _group_matches(graph: csr_array, seed: int) -> csr_array:
    """Build a membership matrix [groups, N] by a MinHash of each row's matches above 0.5."""
    matches, n = (graph > 0.5).tocsr(), graph.shape[0]
    permutation = np.random.default_rng(seed).permutation(n)
    min_hash = np.minimum.reduceat(permutation[matches.indices], matches.indptr[:-1])
    group = np.unique(min_hash, return_inverse=True)[1]
    return csr_array((np.ones(n, np.float32), (group, np.arange(n))))


def _find_distant_pairs(
    sightings: EmbeddedSightings, groups: csr_array, window_end: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each group's rows with about `count` rows of similar `groups` that are not nearby."""
    members, starts, size = groups.indices, groups.indptr[:-1], np.diff(groups.indptr)
    rank = sightings.order[members]
    first_distant = window_end[np.minimum.reduceat(rank, starts)]
    last = np.maximum.reduceat(rank, starts)

    means = compute_weighted_means(groups, sightings.embedded)
    b = find_inner_product_neighbours(means, count, seed)
    a = np.broadcast_to(np.arange(len(b))[:, None], b.shape)
    row_counts = size[b] * ((last[a] >= first_distant[b]) | (last[b] >= first_distant[a]))
    is_selected = (row_counts > 0) & (row_counts.cumsum(1) - row_counts < count)
    keys = np.unique((np.minimum(a, b) * len(size) + np.maximum(a, b))[is_selected])
    a, b = np.divmod(keys, len(size))

    i, group_pair = expand_ranges(starts[a], size[a])
    j, origin = expand_ranges(starts[b[group_pair]], size[b[group_pair]])
    i = i[origin]
    is_distant = (i < j) & ((rank[i] >= window_end[rank[j]]) | (rank[j] >= window_end[rank[i]]))
    return members[i[is_distant]], members[j[is_distant]]
