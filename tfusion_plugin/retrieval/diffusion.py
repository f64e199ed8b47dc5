"""Two-step diffusion on a sparse graph of match probabilities."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array, vstack
from torch import Tensor
from torch.nn.functional import embedding_bag

from tfusion_plugin.retrieval.scores import split_into_slices

ROW_BATCH_SIZE = 1024
MIN_SECOND_STEP_WEIGHT = 0.25
"""The second step follows only stronger edges, because the weak ones are most of the work."""
MIN_ENTRY = 0.03
"""Smaller entries are dropped from a unit-norm row, which leaves at most 1,111."""


def compute_weighted_means(weights: csr_array, features: Tensor) -> Tensor:
    """Compute the weighted means [M, D] of `features` [N, D], one per row of `weights` [M, N]."""
    transition = (diags_array(1 / weights.sum(1)) @ weights).tocsr()
    columns, starts, sample_weights = (
        torch.as_tensor(array, device=features.device)
        for array in (transition.indices, transition.indptr[:-1], transition.data)
    )
    return embedding_bag(columns, features, starts, mode="sum", per_sample_weights=sample_weights)


def compute_diffusion_vectors(graph: csr_array) -> csr_array:
    """Compute each node's two-step diffusion over `graph` [N, N], as rows of norm at most 1.

    The inner product of two rows is near 1 for sightings of one person, even without an edge
    between them, and near 0 for different people joined by one false edge. A row shrinks to zero as
    its node's degree falls to 2, where no third node adds evidence.
    """
    degree = graph.sum(1)
    scale, attenuation = diags_array(degree**-0.5), diags_array((1 - 2 / degree).clip(0))
    first_step = (scale @ graph @ scale).tocsr()
    second_step = (scale @ (graph * (graph > MIN_SECOND_STEP_WEIGHT)) @ scale).tocsr()

    def diffuse_rows(rows: slice) -> csr_array:
        block = first_step[rows] @ second_step
        norms = np.sqrt(np.add.reduceat(block.data**2, block.indptr[:-1]))
        block.data /= np.repeat(norms, np.diff(block.indptr))
        block.data[block.data < MIN_ENTRY] = 0
        block.eliminate_zeros()
        return block.copy()  # releases the memory of the dropped entries

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        blocks = [*pool.map(diffuse_rows, split_into_slices(len(degree), ROW_BATCH_SIZE))]
    return (attenuation @ vstack(blocks, format="csr")).tocsr()
