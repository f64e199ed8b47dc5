"""The fusion's significance test: a t-test over blocks of consecutive observations."""

import numpy as np

BLOCK_COUNT = 20
"""Consecutive rows are correlated, as one person's images are. Blocks of them hardly are."""
STD_OFFSET = 0.1
"""Added to the blocks' standard deviation, so that tiny gains that happen to agree do not count."""


def is_significant(
    gains: np.ndarray, block: np.ndarray, threshold: float, std_offset: float = STD_OFFSET
) -> bool:
    """Test whether the sums of `gains` [N] by `block` [N] exceed 0 by `threshold` std. errors."""
    sums = np.bincount(block, gains, BLOCK_COUNT)
    return bool(sums.mean() > threshold * (sums.std(ddof=1) + std_offset) / np.sqrt(BLOCK_COUNT))


def assign_blocks(values: np.ndarray) -> np.ndarray:
    """Assign `values` [N] to `BLOCK_COUNT` equal blocks by rank. NaN is in the last block."""
    rank = values.argsort(kind="stable").argsort()
    return np.minimum(rank * BLOCK_COUNT // max(np.isfinite(values).sum(), 1), BLOCK_COUNT - 1)
