"""Which cameras can see one person at once, from the appearance of simultaneous tracklets."""

import numpy as np
from scipy.special import log_expit

from tfusion_plugin.linking.settings import SimultaneitySettings
from tfusion_plugin.tracklets.tracklets import Tracklets


def estimate_simultaneous_log_odds(
    tracklets: Tracklets,
    pairs: np.ndarray,
    log_ratio: np.ndarray,
    camera_count: int,
    overlap_fraction: float,
    settings: SimultaneitySettings,
) -> np.ndarray:
    """Estimate the log-probability [C, C] that each two cameras' views overlap.

    Args:
        tracklets: T tracklets.
        pairs: Those in two cameras at once, shape [2, E].
        log_ratio: The log-likelihood ratio of each pair's appearance, shape [E].
        camera_count: C.
        overlap_fraction: The fraction of the site's links whose tracks overlap in time.
        settings: The hyperparameters.
    """
    cameras = tracklets.camera[pairs]
    keys = pairs * camera_count + cameras[::-1]
    _, index, competitor_count = np.unique(keys, return_inverse=True, return_counts=True)
    prior = settings.shared_fraction / competitor_count[index].max(0, initial=1)
    terms = np.log1p(prior * np.expm1(log_ratio.clip(max=settings.max_log_ratio)))
    evidence = np.zeros((camera_count, camera_count))
    np.add.at(evidence, tuple(cameras), terms * tracklets.weight[pairs].min(0))
    site = np.clip(evidence.sum(), -settings.site_log_odds_limit, settings.site_log_odds_limit)
    minimum = 3 * np.log(np.clip(overlap_fraction / settings.overlap_fraction, 1e-9, 0.9))
    return log_expit(site + evidence + evidence.T).clip(max(minimum, settings.min_log_odds))
