"""The clock weights and odds of one gallery, and the validation of its queries' clocks."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from tfusion_plugin.appearance.candidates import Candidates, sample_anchors, scale_repeat_count
from tfusion_plugin.appearance.pairs import find_neighbours
from tfusion_plugin.fusion.hubness import HubnessModel
from tfusion_plugin.fusion.recalibration import (
    NormalizedOdds,
    steepen_within_curve,
    transfer_recalibration,
)
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.synchronization.evidence import AlignedRows, ClockEvidence
from tfusion_plugin.synchronization.recordings import describe_unreliable_clocks
from tfusion_plugin.synchronization.validation import (
    estimate_clock_weights,
    estimate_common_shift,
    estimate_query_weights,
)
from tfusion_plugin.transit.odds import MatchOdds

logger = logging.getLogger(__name__)

MIN_MEAN_CLOCK_WEIGHT = 0.25
"""Below this, a gallery counts as having no usable time: a few small clocks evade validation."""


@dataclass(frozen=True, eq=False)
class GalleryFit:
    """The clocks and odds that hold for one gallery."""

    clocks: Clocks
    within: MatchOdds
    across: MatchOdds
    candidates: Candidates
    """Among the keyframes of the gallery's tracks."""
    embedded: Tensor
    """The vectors of those keyframes."""
    repeat_count: float
    hubness: HubnessModel | None = None
    warnings: tuple[str, ...] = ()
    """Messages about the clocks that lost weight."""

    @classmethod
    def fit(
        cls,
        clocks: Clocks,
        within: MatchOdds,
        across: MatchOdds,
        candidates: Candidates,
        embedded: Tensor,
        repeat_count: float,
    ) -> Self:
        """Refit on the pairs across cameras, or on those within one if no others have a time."""
        time = clocks.align_timestamps(candidates.clock, candidates.timestamps)
        same_camera = not (across.gain and candidates.across.has_time(time).any())
        prior, other = (within, across) if same_camera else (across, within)
        if not prior.gain or np.isnan(time).all():
            within = steepen_within_curve(within, across)
            return cls(clocks, within, across, candidates, embedded, repeat_count)

        normalized = NormalizedOdds.from_gallery(prior, candidates, time, same_camera)
        weight = estimate_clock_weights(
            candidates, clocks, normalized.odds, same_camera, repeat_count
        )
        warnings = tuple(describe_unreliable_clocks(clocks, weight, "sightings in the gallery"))
        clocks = clocks.apply_weights(weight)
        hubness, excess = HubnessModel.fit(embedded, candidates)
        rows, pairs = _align_rows(candidates, clocks), candidates.get_pairs(same_camera)
        anchor_repeat_count = scale_repeat_count(repeat_count, len(candidates.anchors), len(time))
        refitted, slope = normalized.recalibrate(
            pairs, rows, excess, repeat_count * anchor_repeat_count, candidates.params
        )
        other = transfer_recalibration(other, prior, refitted, pairs, rows)
        within, across = (refitted, other) if same_camera else (other, refitted)
        if rows.weight[np.isfinite(time)].mean() < MIN_MEAN_CLOCK_WEIGHT:
            within = steepen_within_curve(within, across)
        hubness = replace(hubness, slope=slope)
        return cls(clocks, within, across, candidates, embedded, repeat_count, hubness, warnings)

    @cached_property
    def rows_per_person(self) -> float:
        """The expected number of one person's keyframes: an anchor and its matches."""
        candidates = self.candidates
        match_count = self.within.curve.estimate_match_count(candidates.within)
        match_count += self.across.curve.estimate_match_count(candidates.across)
        return 1 + match_count / max(len(candidates.anchors), 1)

    def compute_hubness_log_odds(self, embedded: Tensor, camera: np.ndarray) -> np.ndarray:
        """Compute what the hubness of each query adds [Q] to all of its scores."""
        if self.hubness is None:
            return np.zeros(len(camera))
        return self.hubness.compute_log_odds(embedded, camera)

    def validate_query_clocks(
        self, clocks: Clocks, queries: AlignedRows, embedded: Tensor, usable_rows: np.ndarray
    ) -> Clocks:
        """Shift and weight the queries' `clocks` by the neighbours of their `usable_rows`."""
        if len(usable_rows) < 2 or not len(self.embedded):
            return clocks
        params, clock_count = self.candidates.params, len(clocks.names)
        count = max(
            params.min_validated_query_count, params.query_pair_budget // len(self.embedded)
        )
        count = min(count, len(usable_rows))
        rows = usable_rows[sample_anchors(queries.clock[usable_rows], count, self.candidates.seed)]
        repeat_count = scale_repeat_count(self.repeat_count, count, len(usable_rows))
        sample = AlignedRows(*(column[rows] for column in queries))
        if not (evidence := self._collect_evidence(sample, embedded[rows], repeat_count)):
            return clocks

        has_queries = np.bincount(queries.clock, minlength=clock_count) > 0
        if (shift := estimate_common_shift(evidence, clock_count) * has_queries).any():
            logger.warning(
                "The queries' times are offset from the gallery's for %s, so %+.6g is added to "
                "them, in the unit of the timestamps (seconds for date-times).",
                clocks.format_names(np.flatnonzero(shift)),
                shift[np.abs(shift).argmax()],
            )
        for_any, for_present = estimate_query_weights(evidence.shift_clocks(shift), clock_count)
        reported_weight = np.where(has_queries, for_any, 1)
        for message in describe_unreliable_clocks(clocks, reported_weight, "the queries"):
            logger.warning(message)
        return replace(clocks, offset=clocks.offset + shift).apply_weights(for_present)

    def _collect_evidence(
        self, queries: AlignedRows, embedded: Tensor, repeat_count: float
    ) -> ClockEvidence | None:
        """Pair the `queries` with gallery rows across cameras, or failing that within a camera."""
        candidates, params = self.candidates, self.candidates.params
        gallery = _align_rows(candidates, self.clocks)
        hubness_odds = np.exp(self.compute_hubness_log_odds(embedded, queries.camera))
        sides = embedded, queries.camera, self.embedded, gallery.camera
        for same_camera, odds in ((False, self.across), (True, self.within)):
            if not odds.gain:
                continue
            scores, indices = find_neighbours(*sides, params.across_neighbour_count, same_camera)
            # A query may also be a row of the gallery, which is no evidence of its clock.
            is_itself = same_camera & (gallery.time[indices] == queries.time[:, None])
            i, rank = np.nonzero(np.isfinite(scores) & np.logical_not(is_itself))
            nearest = candidates.get_pairs(same_camera).select_nearest()
            rows_per_person = 1 + odds.curve.estimate_match_count(nearest) / len(candidates.anchors)
            pair_odds = odds.curve.compute_odds(scores[i, rank]) * hubness_odds[i] / rows_per_person
            pairs = i, indices[i, rank], pair_odds
            evidence = ClockEvidence.from_pairs(odds, queries, gallery, pairs, repeat_count, params)
            if evidence:
                return evidence
        return None


def _align_rows(candidates: Candidates, clocks: Clocks) -> AlignedRows:
    time = clocks.align_timestamps(candidates.clock, candidates.timestamps)
    return AlignedRows(candidates.camera, time, candidates.clock, clocks.weight[candidates.clock])
