"""The search for the nearest neighbours of rows, within their own camera or in other cameras."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from tfusion_plugin.device import cast_to_fast_dtype
from tfusion_plugin.retrieval.graph import compute_pair_products
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.topk import Matches, find_top_k
from tfusion_plugin.retrieval.visual import build_dot_scores

SUBSAMPLING_FACTOR, LEVEL_COUNT, NEIGHBOURS_PER_LEVEL = 8, 3, 4
"""Beyond an anchor's nearest neighbours, each level adds a few from a sparser sample of the rows,
up to a rank of about 2,000. The pairs then range from certain matches to certain negatives,
whether a person has 2 images or 2,000."""
NULL_SAMPLE_SIZE = 5000
"""Random pairs from which the mean and standard deviation of negative pairs are estimated."""


@dataclass(frozen=True, eq=False)
class CandidatePairs:
    """P pairs of rows, each an anchor (`first`) and one of its neighbours (`second`)."""

    first: np.ndarray
    second: np.ndarray
    similarity: np.ndarray
    rank: np.ndarray
    """The estimated number of rows that are more similar to the anchor."""
    sampling_weight: np.ndarray
    """The number of pairs that this one represents."""
    null_rank: np.ndarray
    """The expected rank if all pairs were negative, with Gaussian similarities."""

    def __len__(self) -> int:
        return len(self.first)

    def take(self, index: Any) -> Self:
        """Select pairs by a NumPy index."""
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def select_nearest(self) -> Self:
        """Select the exact nearest neighbours, without the subsampled ones."""
        return self.take(self.sampling_weight == 1)

    def has_time(self, time: np.ndarray) -> np.ndarray:
        """Mark the pairs [P] both of whose rows have a finite `time` [N]."""
        return np.isfinite(time[self.first] + time[self.second])

    def orient(self, label: np.ndarray) -> Self:
        """Put the row with the smaller `label` [N] first in each pair."""
        swap = label[self.first] > label[self.second]
        first, second = np.where(swap, [self.second, self.first], [self.first, self.second])
        return replace(self, first=first, second=second)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Concatenate any number of `parts`, including none."""
        indices, values = np.empty(0, int), np.empty(0, np.float32)
        parts = [cls(indices, indices, values, indices, indices, values), *parts]
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


def find_pairs_within(
    embedded: Tensor, camera: np.ndarray, anchors: np.ndarray, k: int, seed: int
) -> CandidatePairs:
    """Pair the `anchors` with `k` neighbours and a sample in their own `camera` [N], sorted."""

    def search_camera(index: int) -> CandidatePairs:
        rows = anchors[camera[anchors] == index]

        def search(sample: slice, count: int) -> Matches:
            members = np.arange(sample.start, sample.stop, sample.step)
            products = build_dot_scores(embedded[rows], embedded[sample].contiguous())

            def compute_tile(row_range: slice, column_range: slice) -> Tensor:
                """Compute a block of anchor-to-sample dot products, with self-pairs masked."""
                tile = products.tile(row_range, column_range)
                return _mask_diagonal(tile, rows[row_range], members[column_range])

            return find_top_k(replace(products, tile=compute_tile), count)

        start, stop = camera.searchsorted([index, index + 1]).tolist()
        return _search_levels(search, rows, start, stop, k)

    pairs = CandidatePairs.concatenate([search_camera(c) for c in np.unique(camera[anchors])])
    return _add_null_ranks(pairs, embedded, np.bincount(camera)[camera] - 1, seed)


def find_pairs_across(
    embedded: Tensor, camera: np.ndarray, anchors: np.ndarray, k: int, seed: int
) -> CandidatePairs:
    """Pair the `anchors` with `k` neighbours and a sample in other cameras; `camera` is sorted."""
    vectors = cast_to_fast_dtype(embedded)

    def search(sample: slice, count: int) -> Matches:
        gallery = vectors[sample].contiguous()
        return find_neighbours(vectors[anchors], camera[anchors], gallery, camera[sample], count)

    pairs = _search_levels(search, anchors, 0, len(camera), k)
    return _add_null_ranks(pairs, embedded, len(camera) - np.bincount(camera)[camera], seed)


def find_neighbours(
    query: Tensor,
    query_camera: np.ndarray,
    gallery: Tensor,
    gallery_camera: np.ndarray,
    k: int,
    same_camera: bool = False,
) -> Matches:
    """Find each query's `k` nearest gallery vectors in other cameras, or in the `same_camera`.

    `gallery_camera` [G] must be sorted. The score is -inf where there are fewer than `k`.
    """
    order = query_camera.argsort(kind="stable")
    products = build_dot_scores(query[order].to(gallery.dtype), gallery)

    def compute_tile(rows: slice, columns: slice) -> Tensor:
        tile = products.tile(rows, columns)
        row_camera, column_camera = query_camera[order[rows]], gallery_camera[columns]
        if same_camera:
            is_other = torch.as_tensor(row_camera[:, None] != column_camera, device=tile.device)
            return tile.masked_fill_(is_other, -torch.inf)
        return _mask_same_camera(tile, row_camera, column_camera)

    return find_top_k(Scores(order, products.columns, compute_tile), k)


def _mask_diagonal(tile: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Set to -inf the cells that pair a row with itself. `columns` is sorted."""
    index = columns.searchsorted(rows).clip(max=len(columns) - 1)
    present = np.flatnonzero(columns[index] == rows)
    tile[torch.from_numpy(present), index[present]] = -torch.inf
    return tile


def _mask_same_camera(tile: Tensor, row_camera: np.ndarray, column_camera: np.ndarray) -> Tensor:
    """Set to -inf the cells whose row and column share a camera. Both arrays are sorted."""
    is_shared = (row_camera >= column_camera[0]) & (row_camera <= column_camera[-1])
    for camera in np.unique(row_camera[is_shared]):
        rows, columns = (
            slice(*side.searchsorted([camera, camera + 1])) for side in (row_camera, column_camera)
        )
        tile[rows, columns] = -torch.inf
    return tile


def _search_levels(
    search: Callable[[slice, int], Matches], anchors: np.ndarray, start: int, stop: int, k: int
) -> CandidatePairs:
    """Find `k` neighbours among the rows `start` to `stop`, then a few in each sparser sample."""
    parts, lowest = [], np.full((len(anchors), 1), np.inf)
    for level in range(LEVEL_COUNT + 1):
        step = SUBSAMPLING_FACTOR**level
        scores, indices = search(slice(start, stop, step), NEIGHBOURS_PER_LEVEL if level else k)
        row, column = np.nonzero(np.isfinite(scores) & (scores < lowest - 1e-6))
        second = start + step * indices[row, column]
        rank = np.maximum((column + 1) * step - 1, k if level else 0)
        weight = np.full(len(row), step)
        parts.append(CandidatePairs(anchors[row], second, scores[row, column], rank, weight, rank))
        lowest = np.minimum(lowest, scores[:, -1:])
    return CandidatePairs.concatenate(parts)


def _add_null_ranks(
    pairs: CandidatePairs, embedded: Tensor, compared_count: np.ndarray, seed: int
) -> CandidatePairs:
    """Set `null_rank`, given the number of rows [N] that each row was compared with."""
    if not len(pairs):
        return pairs
    i, j = np.random.default_rng(seed).integers(len(embedded), size=(2, NULL_SAMPLE_SIZE))
    null = np.append(compute_pair_products(embedded, embedded, i, j)[i != j], [0.0])
    tail_probability = ndtr((null.mean() - pairs.similarity) / (null.std() + 1e-6))
    return replace(pairs, null_rank=compared_count[pairs.first] * tail_probability)
