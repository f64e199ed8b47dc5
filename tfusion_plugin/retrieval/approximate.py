"""Approximate nearest neighbours with FAISS, for sets too large for an exhaustive search."""

from importlib.util import find_spec

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from tfusion_plugin.device import cast_to_fast_dtype
from tfusion_plugin.retrieval.scores import show_progress, split_into_slices
from tfusion_plugin.retrieval.topk import exclude_self_neighbours, find_top_k
from tfusion_plugin.retrieval.visual import build_dot_scores

EXACT_ROWS = 300_000
"""The largest set that is searched exhaustively, which takes minutes on a CPU."""
PROBE_COUNT = 64
"""The number of IVF cells searched, of 2√N. They hold about 95% of real features' neighbours."""
TARGET_CODE_COUNT = 128
"""Product quantization encodes a vector as about this many 4-bit codes."""
MAX_DIMENSIONS_PER_CODE = 4
SHORTLIST_FACTOR = 4
"""This multiple of k candidates is found by their codes, and then re-scored exactly."""
QUERY_BATCH_SIZE = 16_384
"""Bounds the memory of FAISS's distance tables, of which each query has one."""


def should_approximate(row_count: int) -> bool:
    """Return whether `row_count` exceeds `EXACT_ROWS` and FAISS is installed."""
    return row_count > EXACT_ROWS and find_spec("faiss") is not None


def find_inner_product_neighbours(vectors: Tensor, k: int, seed: int = 0) -> np.ndarray:
    """Find each vector's k largest inner products [N, min(k, N)], approximately if N is large."""
    if should_approximate(len(vectors)):
        return find_approximate_neighbours(vectors, k, use_inner_product=True, seed=seed)
    vectors = cast_to_fast_dtype(vectors)
    return find_top_k(build_dot_scores(vectors, vectors), k).indices


def find_approximate_neighbours(
    vectors: Tensor, k: int, use_inner_product: bool = False, seed: int = 0
) -> np.ndarray:
    """Find each vector's neighbours [N, k], by Euclidean distance or by inner product.

    Each row starts with the vector's own index, which also pads the row if FAISS finds too few.
    """
    import faiss

    row_count, dimension = vectors.shape
    dimensions_per_code = min(-(-dimension // TARGET_CODE_COUNT), MAX_DIMENSIONS_PER_CODE)
    padding = -dimension % dimensions_per_code
    points = (pad(vectors, (0, padding)) if padding else vectors).cpu().numpy()
    index = faiss.index_factory(
        points.shape[1],
        f"IVF{int(2 * row_count**0.5)},PQ{points.shape[1] // dimensions_per_code}x4fs,RFlat",
        faiss.METRIC_INNER_PRODUCT if use_inner_product else faiss.METRIC_L2,
    )
    inverted_index = faiss.extract_index_ivf(index)
    inverted_index.cp.min_points_per_centroid, inverted_index.cp.max_points_per_centroid = 1, 64
    inverted_index.cp.seed = seed % 2**31
    assert isinstance(index, faiss.IndexRefine)
    inverted_index.nprobe, index.k_factor = PROBE_COUNT, SHORTLIST_FACTOR
    index.train(points)
    index.add(points)
    batches = show_progress(split_into_slices(row_count, QUERY_BATCH_SIZE), "Finding neighbours")
    neighbours = np.vstack([index.search(points[rows], k)[1] for rows in batches])
    others = np.take_along_axis(neighbours, exclude_self_neighbours(neighbours), 1)
    self_index = np.arange(row_count)[:, None]
    return np.hstack([self_index, np.where(others < 0, self_index, others)])
