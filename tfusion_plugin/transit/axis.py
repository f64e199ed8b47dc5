"""The axis on which time deltas are counted: linear near 0, logarithmic beyond."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

BIN_WIDTH = 0.05
"""In arsinh(delta / scale), which is 5% of a long delta."""
ZERO_BIN = 200
"""The bin of a delta of 0. The axis reaches 11,000 times its scale to either side."""
OVERFLOW_BIN = 2 * ZERO_BIN + 1
"""The last bin, for longer deltas and unknown ones."""


def estimate_scale(delta: np.ndarray, start: np.ndarray) -> float:
    """Estimate the axis's scale as half the lower quartile of the likely matches' `delta`.

    The model is then independent of the time unit. No bin is finer than the resolution of the
    sorted `start` times, or their rounding would be learned as a transit pattern.
    """
    delta, step = np.abs(delta), np.diff(start)
    if not (delta > 0).any() or not (step > 0).any():
        return 1.0
    return float(max(np.quantile(delta[delta > 0], 0.25) / 2, step[step > 0].min() / BIN_WIDTH))


def find_bins(delta: np.ndarray, scale: float) -> np.ndarray:
    """Find the bin index of each `delta`; `OVERFLOW_BIN` if it is NaN or out of range."""
    index = np.rint(np.arcsinh(delta / scale) / BIN_WIDTH)
    return np.where(np.abs(index) <= ZERO_BIN, index + ZERO_BIN, OVERFLOW_BIN).astype(int)


def compute_bin_durations(delta: np.ndarray, scale: float) -> np.ndarray:
    """Compute the width, in units of time, of the bin at each `delta`."""
    return BIN_WIDTH * np.hypot(delta, scale)


def smooth_histograms(counts: np.ndarray, bandwidth: float) -> np.ndarray:
    """Convolve histograms [R, bins] with a Gaussian kernel, and empty their last bin."""
    smoothed = gaussian_filter1d(counts[:, :OVERFLOW_BIN].astype(float), bandwidth, mode="constant")
    return np.pad(smoothed, ((0, 0), (0, 1)))


def compute_kernel_peak(bandwidth: np.ndarray | float) -> np.ndarray | float:
    """Compute what one count adds to its own bin."""
    return 1 / (np.sqrt(2 * np.pi) * bandwidth)
