"""Candidate pairs: nearest neighbours by appearance, within windows of time and overall."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tfusion_plugin.device import Device, cast_to_fast_dtype, compute_inner_products
from tfusion_plugin.linking.settings import CandidateSettings
from tfusion_plugin.retrieval.topk import find_top_k, select_largest
from tfusion_plugin.retrieval.visual import build_dot_scores

QUERY_BATCH_SIZE = 256


def find_successor_candidates(
    vectors: np.ndarray, windows: Sequence[int], count: int, device: Device
) -> np.ndarray:
    """Pair each vector with its most similar ones among those that follow it.

    Args:
        vectors: Shape [M, D], in the order of time.
        windows: Ascending distances in that order. A vector gets `count` candidates up to the
            first, as many from there to the second, and so on: the later a candidate is, the more
            similar it must be.
        count: The number of candidates from each window.
        device: Where the inner products are computed.

    Returns:
        The earlier and the later index of each pair, shape [2, E].
    """
    tensor, pairs = torch.as_tensor(vectors, device=device), [np.empty((2, 0), int)]
    for start in range(0, len(vectors) - 1, QUERY_BATCH_SIZE):
        stop = start + QUERY_BATCH_SIZE
        scores = compute_inner_products(tensor[start:stop], tensor[start + 1 : stop + windows[-1]])
        for near, far in pairwise((0, *windows)):
            if near < scores.shape[1]:
                value, column = _select_within_band(scores, near, far, count)
                row, rank = np.nonzero(value > -np.inf)
                pairs.append(start + np.stack([row, 1 + near + column[row, rank]]))
    return np.hstack(pairs)


def find_nearest_neighbours(
    vectors: np.ndarray, queries: np.ndarray, device: Device, settings: CandidateSettings
) -> np.ndarray:
    """Pair each of the `queries` [Q], which index `vectors`, with its nearest others."""
    count = settings.neighbour_count
    if not len(queries):
        return np.empty((2, 0), int)
    tensor = cast_to_fast_dtype(torch.as_tensor(vectors, device=device))
    if len(queries) * len(vectors) <= settings.max_exact_pair_count:
        return _search_exactly(tensor, queries, np.arange(len(vectors)), count)
    order = np.random.default_rng(0).permutation(len(vectors))
    centroids = tensor[order[: len(vectors) // settings.cell_size]]
    cell = find_top_k(
        build_dot_scores(tensor, centroids), settings.cells_per_vector
    ).indices.ravel()
    is_query = np.isin(np.arange(len(vectors)), queries)
    cells = np.split(cell.argsort() // settings.cells_per_vector, np.bincount(cell).cumsum()[:-1])
    return np.hstack(
        [_search_exactly(tensor, c[is_query[c]], c, count) for c in cells if is_query[c].any()]
    )


def _search_exactly(
    vectors: Tensor, queries: np.ndarray, gallery: np.ndarray, count: int
) -> np.ndarray:
    scores = build_dot_scores(vectors[queries], vectors[gallery])
    neighbours = gallery[find_top_k(scores, count + 1).indices]
    pairs = np.stack([np.repeat(queries, neighbours.shape[1]), neighbours.ravel()])
    return pairs[:, pairs[0] != pairs[1]]


def _select_within_band(
    scores: Tensor, near: int, far: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select each row's best from `near` to `far` past the diagonal; columns count from `near`."""
    band = scores[:, near : far + len(scores)].clone()
    index = torch.arange(len(scores), device=scores.device)
    for edge, is_outside in ((0, index < index[:, None]), (far - near, index >= index[:, None])):
        corner = band[:, edge : edge + len(scores)]
        corner.masked_fill_(is_outside[:, : corner.shape[1]], -torch.inf)
    value, column = select_largest(band, min(count, band.shape[1]))
    return value.cpu().numpy(), column.cpu().numpy()
