"""NumPy operations on the rows of an array, by group and by pair."""

import numpy as np
from scipy.sparse import csr_array

PAIR_BATCH_SIZE = 256
"""Both sides of this many pairs of feature vectors fit in the processor's cache."""


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of [N, D] to unit length. A row of zeros stays zero."""
    return vectors / (np.sqrt(dot_rows(vectors, vectors))[:, None] + np.float32(1e-12))


def dot_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the inner product [N] of each row of `first` with the same row of `second`."""
    return np.einsum("nd,nd->n", first, second)


def dot_pairs(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the inner products [E] of the rows `first` and `second`, without holding [E, D].

    `retrieval.graph.compute_pair_products` is the equivalent for tensors on any device. On a CPU it
    is slower for few pairs or a large D.
    """
    products = np.empty(len(first), np.float32)
    for start in range(0, len(first), PAIR_BATCH_SIZE):
        batch = slice(start, start + PAIR_BATCH_SIZE)
        products[batch] = dot_rows(vectors[first[batch]], vectors[second[batch]])
    return products


def sum_by_group(
    vectors: np.ndarray,
    group: np.ndarray,
    rows: np.ndarray | None = None,
    weight: np.ndarray | float = 1,
    group_count: int = 0,
) -> np.ndarray:
    """Compute the weighted sum [G, D] of each group of `vectors`.

    Args:
        vectors: Shape [N, D].
        group: The group of each summed row, shape [M].
        rows: The indices of the summed rows, shape [M]. By default, all rows in order.
        weight: The factor of each summed row.
        group_count: The minimum of G.
    """
    rows = np.arange(len(group)) if rows is None else rows
    weights = np.broadcast_to(np.asarray(weight, vectors.dtype), group.shape)
    shape = max(group.max(initial=-1) + 1, group_count), len(vectors)
    return csr_array((weights, (group, rows)), shape) @ vectors


def renumber_labels(labels: np.ndarray) -> np.ndarray:
    """Number the distinct `labels` from 0, in the order of their first occurrence."""
    _, first_index, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_index.argsort().argsort()[inverse]


def expand_ranges(start: np.ndarray, length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges from `start` to `start + length`, with each value's range index."""
    range_index = np.repeat(np.arange(len(length)), length)
    offset = start - length.cumsum() + length
    return np.arange(len(range_index)) + offset[range_index], range_index


def make_sort_key(group: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Make keys that sort by `group` and then by `value`, as complex numbers do."""
    return group + 1j * value


def argmax_by_group(group: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Find the index of the largest `value` of each group, in ascending order of the groups."""
    order = np.lexsort((-value, group))
    return order[np.diff(group[order], prepend=-1) != 0]


def select_mutual_best(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Mark the edges [E] that have the largest `weight` at both of their nodes."""
    rank = rank_weights(weight)
    best_rank = np.zeros(max(first.max(initial=0), second.max(initial=0)) + 1, int)
    for node in (first, second):
        np.maximum.at(best_rank, node, rank)
    return (best_rank[first] == rank) & (best_rank[second] == rank)


def rank_weights(weight: np.ndarray) -> np.ndarray:
    """Rank weights from 0, breaking ties quasi-randomly so that equal runs have many maxima."""
    tie_breaker = np.arange(len(weight)) * (5**0.5 - 1) / 2 % 1
    return np.lexsort((tie_breaker, weight)).argsort()


def find_overlaps(
    group: np.ndarray, start: np.ndarray, end: np.ndarray, closed: bool = True, limit: int = 256
) -> np.ndarray:
    """Find the pairs [2, E] of intervals of one group that overlap, the earlier one first.

    Args:
        group: Each interval's group, shape [N].
        start: Shape [N]. An interval that starts at NaN overlaps nothing.
        end: Shape [N].
        closed: Whether intervals that only touch overlap.
        limit: An interval is paired with at most this many that start during it.
    """
    indices = np.flatnonzero(np.isfinite(start))
    start, end = (make_sort_key(group[indices], bound[indices]) for bound in (start, end))
    order = start.argsort(kind="stable")
    stop = start[order].searchsorted(end[order], "right" if closed else "left")
    following = np.arange(len(order)) + 1
    later, earlier = expand_ranges(following, (stop - following).clip(0, limit))
    return indices[order][np.stack([earlier, later])]
