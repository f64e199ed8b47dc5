"""The estimation of offsets between clocks from votes, which are similar pairs of their rows."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import lsqr

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.synchronization.votes import TimelineLink, find_timeline_links
from tfusion_plugin.transit.odds import MatchOdds

REFINEMENT_STRIDE = 8
"""In bins, between two steps that the refinement of a shift tries."""


def link_timelines(clocks: Clocks, candidates: Candidates) -> Clocks:
    """Merge the timelines that votes link, repeatedly, because merged ones pool their votes."""
    clock, timestamps, params = candidates.clock, candidates.timestamps, candidates.params
    time = clocks.align_timestamps(clock, timestamps)
    votes = candidates.votes.take(candidates.votes.has_time(time))
    while True:
        timeline = np.where(np.isfinite(time), clocks.timeline[clock], clocks.timeline.max() + 1)
        links = find_timeline_links(votes, timeline, timestamps + clocks.offset[clock], params)
        merged = _merge_timelines(clocks, links, params)
        if np.array_equal(merged.timeline, clocks.timeline):
            return clocks
        clocks = merged


def refine_offsets(
    clocks: Clocks, is_movable: np.ndarray, odds: MatchOdds, candidates: Candidates
) -> Clocks:
    """Shift each clock in `is_movable` [K] to where its votes best fit the transit patterns."""
    votes, camera, clock = candidates.votes, candidates.camera, candidates.clock
    time, params = clocks.align_timestamps(clock, candidates.timestamps), candidates.params
    votes = votes.take(np.abs(time[votes.second] - time[votes.first]) < clocks.max_time_delta)
    ends = np.stack([votes.first, votes.second], 1)
    source, target = ends.ravel(), ends[:, ::-1].ravel()
    appearance_odds = np.repeat(odds.curve.compute_odds(votes.similarity), 2)
    shift = np.zeros(len(clocks.names))
    groups = np.split(clock[source].argsort(kind="stable"), np.bincount(clock[source]).cumsum())
    for index, group in enumerate(groups):
        if len(group) and is_movable[index]:
            best = group[: params.shift_pair_count]
            i, j = source[best], target[best]
            cameras, deltas = np.stack([camera[i], camera[j]]), time[j] + shift[clock[j]] - time[i]
            combine = partial(np.multiply, appearance_odds[best])
            proposal, gain = find_likeliest_shift(odds, cameras, deltas, combine, params)
            shift[index] = proposal if gain > params.min_shift_gain else 0
    return replace(clocks, offset=clocks.offset + shift)


def find_likeliest_shift(
    odds: MatchOdds,
    cameras: np.ndarray,
    deltas: np.ndarray,
    compute_bayes_factors: Callable[[np.ndarray], np.ndarray],
    params: FusionHyperparameters,
    refinement_count: int = 0,
) -> tuple[float, float]:
    """Find the shift of the first rows' times under which P pairs best fit the transit patterns.

    Each of the most similar pairs proposes the shift that gives it its route's modal time delta.

    Args:
        odds: The transit patterns.
        cameras: The cameras of each pair, shape [2, P]. The most similar pairs come first.
        deltas: Each pair's second time minus its first, shape [P].
        compute_bayes_factors: Maps the pairs' likelihood ratios [S, P] under S shifts to the Bayes
            factors [S, R] of R independent observations.
        params: Supplies `shift_proposal_count`.
        refinement_count: How often steps of all sizes are tried around the best shift.

    Returns:
        The shift, and its log-likelihood minus that of no shift.
    """

    def compute_log_likelihoods(shifts: np.ndarray) -> np.ndarray:
        log_ratios = odds.get_log_ratios(cameras[0], cameras[1], deltas - shifts[:, None])
        return np.log1p(compute_bayes_factors(np.exp(log_ratios))).sum(1)

    proposals = (deltas - odds.find_modal_deltas()[tuple(cameras)])[: params.shift_proposal_count]
    steps = odds.axis.centres[odds.axis.half_size % REFINEMENT_STRIDE :: REFINEMENT_STRIDE]
    for _ in range(1 + refinement_count):
        log_likelihoods = compute_log_likelihoods(proposals)
        shift = proposals[log_likelihoods.argmax()]
        proposals = shift + steps
    return float(shift), float(log_likelihoods.max() - compute_log_likelihoods(np.zeros(1))[0])


def compute_vote_gain(clocks: Clocks, odds: MatchOdds, candidates: Candidates) -> float:
    """Compute the log-likelihood that the transit patterns add to the votes under `clocks`."""
    time, camera = (
        clocks.align_timestamps(candidates.clock, candidates.timestamps),
        candidates.camera,
    )
    votes = candidates.votes.take(candidates.votes.has_time(time))
    i, j, prior = votes.first, votes.second, odds.curve.compute_odds(votes.similarity)
    ratio = np.exp(odds.get_log_ratios(camera[i], camera[j], time[j] - time[i]))
    return float((np.log1p(prior * ratio) - np.log1p(prior * odds.outlier_weight)).sum())


def _merge_timelines(
    clocks: Clocks, links: list[TimelineLink], params: FusionHyperparameters
) -> Clocks:
    """Merge along the strongest `links` first, then adjust the offsets to all consistent links."""
    if not links:
        return clocks
    timeline_count = clocks.timeline.max() + 1
    group, shift = np.arange(timeline_count), np.zeros(timeline_count)
    is_enabled = clocks.timeline >= 0
    timeline, camera = clocks.timeline[is_enabled], clocks.names[is_enabled, 0]
    extent = (clocks.extent + clocks.offset[:, None])[is_enabled]
    consistent_links = []
    for link in links:
        residual = shift[link.source] - shift[link.target] - link.delta
        if group[link.source] != group[link.target]:
            fixed, moved = (group[timeline] == group[end] for end in (link.source, link.target))
            aligned = extent + shift[timeline, None]
            sides = camera[fixed], aligned[fixed], camera[moved], aligned[moved] + residual
            if _has_overlapping_recordings(*sides, params.max_recording_overlap):
                continue
            is_merged = group == group[link.target]
            shift[is_merged] += residual
            group[is_merged] = group[link.source]
        elif abs(residual) > params.link_tolerance * link.width:
            continue
        consistent_links.append(link)
    if consistent_links:
        shift += _solve_least_squares(consistent_links, shift)
    # The lowest timeline of each group keeps its index and its offsets.
    _, lowest, member = np.unique(group, return_index=True, return_inverse=True)
    root = lowest[member]
    return replace(
        clocks,
        timeline=np.where(is_enabled, root[clocks.timeline], -1),
        offset=clocks.offset + is_enabled * (shift - shift[root])[clocks.timeline],
    )


def _solve_least_squares(links: list[TimelineLink], shift: np.ndarray) -> np.ndarray:
    """Find the correction of `shift` that best fits all `links`, favouring strong, narrow ones."""
    source, target, delta, width, log_ratio = map(np.array, zip(*map(astuple, links), strict=True))
    weight = np.sqrt(log_ratio) / (1 + width / (np.median(width) or 1))
    cells = np.tile(np.arange(len(links)), 2), np.append(source, target)
    system = coo_array((np.append(weight, -weight), cells), (len(links), len(shift)))
    return lsqr(system, weight * (delta - shift[source] + shift[target]))[0]


def _has_overlapping_recordings(
    camera: np.ndarray,
    extent: np.ndarray,
    other_camera: np.ndarray,
    other_extent: np.ndarray,
    max_fraction: float,
) -> bool:
    """Test whether one camera has a recording in each set that overlap by over `max_fraction`."""
    i, j = np.nonzero(camera[:, None] == other_camera)
    first, second = extent[i], other_extent[j]
    overlap = np.minimum(first[:, 1], second[:, 1]) - np.maximum(first[:, 0], second[:, 0])
    shorter_length = np.minimum(np.ptp(first, axis=1), np.ptp(second, axis=1))
    return bool((overlap > max_fraction * shorter_length).any())
