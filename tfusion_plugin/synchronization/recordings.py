"""The clocks of sightings that a model was not fitted on, and the offsets of new recordings."""

import numpy as np

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.labels import encode_clocks, lookup_clocks
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.alignment import (
    compute_vote_gain,
    link_timelines,
    refine_offsets,
)
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.transit.odds import MatchOdds

REPORTED_WEIGHT = 0.75
"""A warning names each clock whose weight is lower."""


def index_clocks(known: Clocks, sightings: Sightings) -> tuple[np.ndarray, Clocks]:
    """Return each row's clock index [N], with new clocks after the `known`, and the new clocks.

    A new clock is disabled if its camera has no enabled known clock, and so no transit pattern.
    """
    names, clock = encode_clocks(sightings)
    index = lookup_clocks(known.names, names)
    is_new = index < 0
    index[is_new] = len(known.names) + np.arange(is_new.sum())
    rows, clock = is_new[clock], index[clock]
    new = Clocks.from_timestamps(
        names[is_new], clock[rows] - len(known.names), sightings.get_timestamps()[rows]
    )
    has_pattern = np.isin(new.names[:, 0], known.names[known.timeline >= 0, 0])
    return clock, new.disable(np.flatnonzero(~has_pattern))


def align_new_recordings(
    known: Clocks, new: Clocks, odds: MatchOdds, candidates: Candidates
) -> Clocks:
    """Append the `new` clocks at their default offsets, or at estimates that fit clearly better."""
    default = known.append_at_default_offsets(new, create_timelines=True)
    if not ((new.timeline >= 0).any() and odds.gain):
        return default
    is_new = np.arange(len(default.names)) >= len(known.names)
    estimated = link_timelines(known.append(new), candidates)
    for _ in range(2):  # the first pass fits each clock to neighbours that move afterwards
        estimated = refine_offsets(estimated, is_new, odds, candidates)
    estimated = estimated.disable_isolated()
    gain, default_gain = (compute_vote_gain(c, odds, candidates) for c in (estimated, default))
    return estimated if gain > candidates.params.default_offset_margin * default_gain else default


def describe_unaligned_clocks(clocks: Clocks, new: Clocks) -> list[str]:
    """Return a warning if some `new` clocks, the last of `clocks`, have times but no timeline."""
    is_disabled = clocks.timeline[len(clocks.names) - len(new.names) :] < 0
    if not len(unaligned := np.flatnonzero((new.timeline >= 0) & is_disabled)):
        return []
    return [
        f"Time is not used for {new.format_names(unaligned)}: the recording is new, and the "
        "gallery has too few matches to estimate its clock offset."
    ]


def describe_unreliable_clocks(clocks: Clocks, weight: np.ndarray, subject: str) -> list[str]:
    """Return warnings about enabled clocks with a low `weight` [K]. `subject` names their rows."""
    is_enabled = clocks.timeline >= 0
    outcomes = {
        "is not used": is_enabled & (weight == 0),
        "has a reduced weight": is_enabled & (weight > 0) & (weight < REPORTED_WEIGHT),
    }
    return [
        f"Time {outcome} for {clocks.format_names(np.flatnonzero(mask))}: the time deltas between "
        f"{subject} and their nearest neighbours do not follow the learned transit times. "
        "Check the clocks, unless these people returned at another time."
        for outcome, mask in outcomes.items()
        if mask.any()
    ]
