"""Exact top-k of blocked scores, in memory that does not grow with Q x G."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tfusion_plugin.errors import InputError
from tfusion_plugin.retrieval.scores import (
    BLOCK_CELL_COUNT,
    Scores,
    show_progress,
    split_into_slices,
)

TILE_COLUMNS = 24_576
"""Wide enough that selection within a tile is cheap. A tile then has 244 rows."""


class Matches(NamedTuple):
    """The top k gallery sightings of each query, best first.

    k is at most the size of the gallery.

    Attributes:
        scores: The float32 scores in descending order, shape [Q, k].
        indices: The corresponding row indices of the gallery, shape [Q, k].
    """

    scores: np.ndarray
    indices: np.ndarray


def find_top_k(scores: Scores, k: int) -> Matches:
    """Find the k highest scores of each row, or all of them if the gallery is smaller than k."""
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k is {k}, but must be a whole number of at least 1.")
    height, width = scores.shape
    k, candidate_count = min(k, width), min(max(k, scores.min_finish_columns), width)
    matches = Matches(np.empty((height, k), np.float32), np.empty((height, k), np.int64))
    if width == 0:
        return matches
    for rows in show_progress(
        split_into_slices(height, BLOCK_CELL_COUNT // min(width, TILE_COLUMNS)), "Searching"
    ):
        values, indices = [], []
        for columns in split_into_slices(width, TILE_COLUMNS):
            value, index = select_largest(scores.tile(rows, columns), candidate_count)
            values.append(value)
            indices.append(index + columns.start)
        best, order = torch.cat(values, 1).topk(candidate_count)
        top_columns = torch.cat(indices, 1).gather(1, order[:, :k])
        matches.scores[scores.rows[rows]] = scores.finish(best)[:, :k].float().cpu().numpy()
        matches.indices[scores.rows[rows]] = scores.columns[top_columns.cpu().numpy()]
    return matches


def exclude_self_neighbours(neighbours: np.ndarray) -> np.ndarray:
    """Return the column indices [N, k - 1] of `neighbours` [N, k] that skip each row's own index.

    Among duplicate vectors, that index may be in any column or absent. If it is absent, the last
    column is skipped.
    """
    is_self = neighbours == np.arange(len(neighbours))[:, None]
    return is_self.argsort(kind="stable")[:, :-1]


def select_largest(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest values of each row of `tile` and their columns, unsorted.

    `topk` is scalar code and `amax` is vectorised. The k largest values lie in the k column groups
    with the largest maxima, so only those groups are searched.
    """
    height, width = tile.shape
    group_size = int((width / k) ** 0.5)
    if group_size < 4:
        return tile.topk(min(k, width), sorted=False)
    group_count = width // group_size
    if tile.is_contiguous():
        maxima = tile[:, : group_size * group_count].view(height, group_size, group_count).amax(1)
    else:  # a transposed tile is reduced in the order of its memory
        maxima = (
            tile.T[: group_size * group_count]
            .reshape(group_size, group_count, height)
            .amax(0)
            .T.contiguous()
        )
    best_groups = maxima.topk(k, sorted=False).indices
    members = (
        best_groups[:, None] + group_count * torch.arange(group_size, device=tile.device)[:, None]
    )
    remainder = torch.arange(group_size * group_count, width, device=tile.device).expand(height, -1)
    candidates = torch.cat([members.flatten(1), remainder], 1)
    values, order = tile.gather(1, candidates).topk(k, sorted=False)
    return values, candidates.gather(1, order)
