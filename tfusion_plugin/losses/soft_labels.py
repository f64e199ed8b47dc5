"""Prior-guided soft labels (Σ-net, Eq. 8 and 9)."""

import math

import torch
from scipy.optimize import brentq
from torch import Tensor

from tfusion_plugin.losses.gaussian import Gaussian, compute_wasserstein_distances

TARGET_PEAK = 0.9
"""The paper chose its τ so that a label gives about this probability to its true identity."""


@torch.no_grad()
def soft_labels(priors: Gaussian, temperature: float | None = None) -> Tensor:
    """Compute each identity's soft label from the distances between the priors.

    Args:
        priors: One Gaussian per identity, shape [K, D].
        temperature: τ in Eq. 9. If None or 0, it is solved so that the diagonal averages 0.9.

    Returns:
        One probability distribution per row, shape [K, K].
    """
    distances = compute_wasserstein_distances(priors)
    return (-distances / (temperature or _solve_temperature(distances))).softmax(1)


def _solve_temperature(distances: Tensor) -> float:
    """Find the τ that gives `TARGET_PEAK`. It scales with the features, so none is universal."""

    def compute_peak_error(log_temperature: float) -> float:
        peaks = (-distances / math.exp(log_temperature)).softmax(1).diagonal()
        return float(peaks.mean()) - TARGET_PEAK

    log_min, log_max = -40.0, 40.0
    if (
        compute_peak_error(log_min) * compute_peak_error(log_max) > 0
    ):  # one identity, or equal priors
        return math.exp(log_min)
    return math.exp(brentq(compute_peak_error, log_min, log_max, xtol=1e-4))
