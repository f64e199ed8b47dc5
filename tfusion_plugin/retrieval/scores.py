"""A query-by-gallery score matrix that is computed tile by tile, and never stored in full."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

BLOCK_CELL_COUNT = 6_000_000
"""Under 32 MiB of float32, which the allocator reuses instead of mapping fresh pages."""
MIN_BLOCK_ROWS = 96
"""With fewer rows, a matrix product spends its time reading the gallery from memory."""


def split_into_slices(length: int, step: int) -> Iterator[slice]:
    """Split `range(length)` into consecutive slices of at most `step` elements."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def show_progress(batches: Iterable[slice], description: str) -> Iterable[slice]:
    """Wrap `batches` in a progress bar that appears on a terminal after one second."""
    return tqdm(list(batches), description, leave=False, disable=None, delay=1)


@dataclass(frozen=True, eq=False)
class Scores:
    """A lazily computed [Q, G] matrix of similarities, which `evaluate` accepts.

    The producer may permute the rows and columns to suit its computation.

    Attributes:
        rows: The query index of each internal row, shape [Q].
        columns: The gallery index of each internal column, shape [G].
        tile: A function of two slices `r` and `c` that returns a new tensor with the raw scores of
            the queries `rows[r]` against the gallery sightings `columns[c]`.
        finish: A function from rows of raw scores to final scores that preserves each row's order.
        min_finish_columns: The minimum number of a row's highest raw scores that `finish` needs.
    """

    rows: np.ndarray
    columns: np.ndarray
    tile: Callable[[slice, slice], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda rows: rows
    min_finish_columns: int = 0

    @classmethod
    def in_order(cls, queries: int, gallery: int, tile: Callable[[slice, slice], Tensor]) -> Self:
        """Create scores whose rows and columns are not permuted.

        Args:
            queries: The number of queries Q.
            gallery: The number of gallery sightings G.
            tile: A function from a row slice and a column slice to their scores.

        Returns:
            The lazy [Q, G] matrix.
        """
        return cls(np.arange(queries), np.arange(gallery), tile)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of queries and of gallery sightings."""
        return len(self.rows), len(self.columns)

    def iterate_row_blocks(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield the query indices [B] and final scores [B, G] of each block, in `columns` order."""
        height, width = self.shape
        for rows in split_into_slices(
            height, max(MIN_BLOCK_ROWS, BLOCK_CELL_COUNT // max(width, 1))
        ):
            yield self.rows[rows], self.finish(self.tile(rows, slice(0, width)))

    def dense(self) -> Tensor:
        """Compute the full [Q, G] matrix on the CPU, in the order of the sightings."""
        matrix = torch.empty(self.shape)
        inverse_columns = torch.from_numpy(self.columns.argsort())
        for queries, block in self.iterate_row_blocks():
            matrix[queries] = block.cpu().gather(1, inverse_columns.expand_as(block))
        return matrix
