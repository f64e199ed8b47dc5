"""Evidence that two timelines show the same people: a time delta that too many votes share.

A vote is a pair of similar rows from two clocks.
"""

from dataclasses import dataclass

import numpy as np

from tfusion_plugin.appearance.pairs import CandidatePairs
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters

MIN_VOTE_COUNT = 3
"""Fewer votes cannot form a cluster of time deltas."""
QUANTILE_COUNT = 48
"""Quantiles of a timeline's times that approximate its traffic."""
WINDOW_COUNT = 16
"""Window sizes that are scanned, in geometric steps."""
MIN_WINDOW_PROBABILITY = 1e-4
"""Added to a window's background probability, because coarse timestamps give many equal deltas."""


@dataclass(frozen=True)
class TimelineLink:
    """People on the timeline `source` appear on the timeline `target` about `delta` later."""

    source: int
    target: int
    delta: float
    width: float
    """The interquartile range of the time deltas that support the link."""
    log_ratio: float
    """The log-likelihood ratio against independent timelines."""


def find_timeline_links(
    votes: CandidatePairs, timeline: np.ndarray, time: np.ndarray, params: FusionHyperparameters
) -> list[TimelineLink]:
    """Find the significant links, strongest first, given each row's `timeline` and `time` [N]."""
    votes = votes.take(timeline[votes.first] != timeline[votes.second]).orient(timeline)
    key = timeline[votes.first] * (timeline.max() + 1) + timeline[votes.second]
    group_ends = np.unique(key, return_counts=True)[1].cumsum()
    groups = np.split(np.argsort(key, kind="stable"), group_ends)
    groups = [group[: params.max_vote_count] for group in groups if len(group) >= MIN_VOTE_COUNT]
    times = np.split(time[np.lexsort((time, timeline))], np.bincount(timeline).cumsum())
    links = []
    for group in groups:
        i, j = votes.first[group], votes.second[group]
        source, target, deltas = timeline[i[0]], timeline[j[0]], time[j] - time[i]
        left_cdf, right_cdf = _compute_background_cdf(times[source], times[target], deltas)
        sizes = len(deltas), int(params.best_vote_fraction * len(deltas))
        log_ratio, low, high = max(
            _find_densest_window(deltas[:n], left_cdf[:n], right_cdf[:n]) for n in sizes
        )
        if log_ratio > np.log(len(deltas) * len(groups) / params.false_link_rate):
            inside = np.sort(deltas[(deltas >= low) & (deltas <= high)])
            middle = inside[len(inside) // 4 : len(inside) - len(inside) // 4]
            links.append(TimelineLink(source, target, middle.mean(), np.ptp(middle), log_ratio))
    return sorted(links, key=lambda link: -link.log_ratio)


def _compute_background_cdf(
    source_times: np.ndarray, target_times: np.ndarray, deltas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute P(D < delta) and P(D ≤ delta), where D pairs the two sorted time arrays at random."""
    starts, knots = (
        times[np.linspace(0, len(times) - 1, min(len(times), QUANTILE_COUNT)).astype(int)]
        for times in (source_times, target_times)
    )
    ends, levels = starts + deltas[:, None], np.linspace(0, 1, len(knots))
    rounding = 8 * np.spacing(np.abs(ends) + np.abs(starts))
    left, right = (np.interp(ends + side * rounding, knots, levels, 0, 1) for side in (-1, 1))
    return left.mean(1), right.mean(1)


def _find_densest_window(
    deltas: np.ndarray, left_cdf: np.ndarray, right_cdf: np.ndarray
) -> tuple[float, float, float]:
    """Return the Poisson scan statistic of `deltas` against the background, and its window."""
    n = len(deltas)
    if n < MIN_VOTE_COUNT:
        return 0, 0, 0
    order = deltas.argsort()
    deltas, left_cdf, right_cdf = deltas[order], left_cdf[order], right_cdf[order]
    lengths = np.unique(np.geomspace(2, n - 1, WINDOW_COUNT).round().astype(int))[:, None]
    first = np.arange(n - 2)
    last = np.minimum(first + lengths, n - 1)
    observed = last - first
    probability = right_cdf[last] - left_cdf[first] + MIN_WINDOW_PROBABILITY
    expected = np.minimum(n * probability, observed)
    log_ratio = observed * np.log(observed / expected) - observed + expected
    best = np.unravel_index(log_ratio.argmax(), log_ratio.shape)
    return float(log_ratio[best]), float(deltas[first[best[1]]]), float(deltas[last[best]])
