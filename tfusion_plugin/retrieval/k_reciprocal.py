"""k-reciprocal re-ranking (Zhong et al., CVPR 2017) with torchreid's results, kept sparse."""

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tfusion_plugin.retrieval.approximate import find_approximate_neighbours, should_approximate
from tfusion_plugin.retrieval.graph import (
    build_intersection_function,
    build_neighbour_graph,
    compute_pair_products,
)
from tfusion_plugin.retrieval.scores import Scores, split_into_slices
from tfusion_plugin.retrieval.topk import select_largest
from tfusion_plugin.retrieval.visual import build_dot_scores, factorize_distances
from tfusion_plugin.settings import KReciprocalSettings

TILE_SIZE = 2800
MAX_DISTANCE_SAMPLE_SIZE = 4096
"""With approximate neighbours, a row's maximum distance is estimated from this many samples."""


def compute_k_reciprocal_scores(
    query: Tensor, gallery: Tensor, metric: str, settings: KReciprocalSettings, seed: int = 0
) -> Scores:
    """Compute the negated distances of torchreid's `re_ranking`, for [Q, D] and [G, D]."""
    k1, k2, original_weight = settings.k1, settings.k2, settings.lambda_value
    features = torch.cat([query, gallery])
    left, right = factorize_distances(features, features, metric)
    if should_approximate(len(left)):
        points = right[:, :-2] if metric == "cosine" else features
        nearest = find_approximate_neighbours(points.contiguous(), max(k1 + 1, k2), seed=seed)
        sample = build_dot_scores(
            left, right[:: len(left) // MAX_DISTANCE_SAMPLE_SIZE + 1].contiguous()
        )
        min_score = torch.cat([block.amin(1) for _, block in sample.iterate_row_blocks()])
    else:
        nearest, min_score = _find_neighbours_and_minima(
            build_dot_scores(left, right), max(k1 + 1, k2)
        )
    # torchreid squares its distances, and divides each row by its largest.
    left /= -min_score.clamp_max(-1e-12)[:, None]

    members = _expand_reciprocal_sets(nearest, k1).tocoo()
    weight = np.exp(-np.square(compute_pair_products(left, right, members.row, members.col)))
    weight /= np.bincount(members.row, weight)[members.row].astype(np.float32)
    encoding = csr_array((weight, members.coords), members.shape)
    if k2 > 1:
        encoding = build_neighbour_graph(nearest[:, :k2]) @ encoding / min(k2, len(features))

    intersect_rows = build_intersection_function(encoding[: len(query)], encoding[len(query) :])
    original = build_dot_scores(left[: len(query)], right[len(query) :])

    def compute_tile(rows: slice, columns: slice) -> Tensor:
        scores = (
            original.tile(rows, columns).square_().mul_(-original_weight).sub_(1 - original_weight)
        )
        intersection = intersect_rows(rows)[:, columns].tocoo()
        jaccard = torch.from_numpy(intersection.data / (2 - intersection.data)).to(scores)
        scores[intersection.row, intersection.col] += (1 - original_weight) * jaccard
        return scores

    return replace(original, tile=compute_tile)


def _find_neighbours_and_minima(scores: Scores, k: int) -> tuple[np.ndarray, Tensor]:
    """Find each row's top k columns, itself first, and minimum, from symmetric `scores`."""
    n = len(scores.rows)
    empty = scores.tile(slice(0, n), slice(0, 0))
    best, nearest = empty.new_full((n, min(k, n)), -torch.inf), empty.new_zeros(n, min(k, n)).long()
    min_score = empty.new_zeros(n)

    def merge_tile(block: Tensor, rows: slice, columns: slice) -> None:
        values, tile_columns = select_largest(block, k)
        best[rows], order = torch.cat([best[rows], values], 1).topk(best.shape[1])
        nearest[rows] = torch.cat([nearest[rows], tile_columns + columns.start], 1).gather(1, order)
        min_score[rows] = min_score[rows].minimum(block.amin(1))

    for rows, columns in combinations_with_replacement(split_into_slices(n, TILE_SIZE), 2):
        block = scores.tile(rows, columns)
        if rows == columns:
            block.fill_diagonal_(torch.inf)  # itself first, even among duplicates
        else:
            merge_tile(block.T, columns, rows)
        merge_tile(block, rows, columns)
    return nearest.cpu().numpy(), min_score


def _expand_reciprocal_sets(nearest: np.ndarray, k1: int) -> csr_array:
    """Compute R*(p, k1): R(p, k1) plus each member's R(q, k1/2) that overlaps it by over 2/3."""
    reciprocal, half_reciprocal = (
        build_neighbour_graph(nearest[:, : k + 1]) for k in (k1, round(k1 / 2))
    )
    reciprocal, half_reciprocal = reciprocal * reciprocal.T, half_reciprocal * half_reciprocal.T
    overlap = ((reciprocal @ half_reciprocal.T) * reciprocal).tocsr()
    overlap.data = (3 * overlap.data > 2 * half_reciprocal.sum(1)[overlap.indices]).astype(
        np.float32
    )
    return reciprocal + overlap @ half_reciprocal
