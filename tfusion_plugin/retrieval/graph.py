"""Sparse neighbour graphs, and the products that re-ranking takes over them."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tfusion_plugin.retrieval.scores import split_into_slices

PAIR_BATCH_SIZE = 1024
"""The gathered features of this many pairs fit in the processor's cache."""


def build_neighbour_graph(indices: np.ndarray, weights: np.ndarray | None = None) -> csr_array:
    """Build the [N, N] matrix with `weights` [N, k], or ones, at the columns `indices` [N, k]."""
    n, k = indices.shape
    data = np.ones(n * k, np.float32) if weights is None else weights.flatten()
    return csr_array((data, indices.flatten(), np.arange(n + 1) * k), (n, n))


def compute_pair_products(
    left: Tensor, right: Tensor, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Compute `left[rows[p]] · right[columns[p]]` for each pair p, on the tensors' device."""
    i, j = (torch.as_tensor(index, device=left.device) for index in (rows, columns))
    products = left.new_empty(len(i), dtype=torch.float32)
    for batch in split_into_slices(len(i), PAIR_BATCH_SIZE):
        products[batch] = (
            left.index_select(0, i[batch]).mul_(right.index_select(0, j[batch])).sum(1)
        )
    return products.cpu().numpy()


def build_intersection_function(left: csr_array, right: csr_array) -> Callable[[slice], csr_array]:
    """Build a function that computes Σₖ min(left[i, k], right[j, k]) for a slice of i, all j."""
    inverted = right.T.tocsr()

    def intersect_rows(rows: slice) -> csr_array:
        block = left[rows]
        terms = inverted[block.indices]  # one row for each non-zero of the block
        terms.data = np.minimum(terms.data, np.repeat(block.data, np.diff(terms.indptr)))
        row_selector = (np.ones_like(block.data), np.arange(block.nnz), block.indptr)
        return csr_array(row_selector, (block.shape[0], block.nnz)) @ terms

    return intersect_rows
