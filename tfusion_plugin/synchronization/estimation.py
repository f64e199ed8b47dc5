"""The joint estimation of a site's clock offsets, embedding and cross-camera transit patterns."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from tfusion_plugin.appearance.candidates import Candidates, sample_anchors
from tfusion_plugin.appearance.embedding import CameraFeatures, Embedding, estimate_repeat_count
from tfusion_plugin.device import limit_blas_threads
from tfusion_plugin.fusion_hyperparameters import DEFAULT_HYPERPARAMETERS, FusionHyperparameters
from tfusion_plugin.labels import (
    argsort_rows,
    encode_clocks,
    encode_labels,
    encode_tracks,
    relabel_by_content,
)
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.alignment import link_timelines, refine_offsets
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.transit.patterns import PatternFit, fit_patterns
from tfusion_plugin.transit.significance import assign_blocks, is_significant

MIN_ROBUST_CLOCK_COUNT = 4
"""Among fewer clocks, the median deviation of the offsets may be 0 by chance."""


@dataclass(frozen=True, eq=False)
class EncodedSite:
    """N sightings with cameras, clocks and rows ordered by content, so names have no effect."""

    cameras: np.ndarray
    """[C]: the name of each camera index."""
    clocks: Clocks
    """Each on its own timeline."""
    features: CameraFeatures
    clock: np.ndarray
    timestamps: np.ndarray
    track: np.ndarray
    order: np.ndarray
    """[N]: the rows by camera, clock and time. `Candidates` and `anchors` index this order."""
    anchors: np.ndarray
    repeat_count: float
    """The number of rows that count as one independent observation."""
    seed: int
    params: FusionHyperparameters

    @classmethod
    def from_sightings(
        cls, sightings: Sightings, device: torch.device, seed: int, params: FusionHyperparameters
    ) -> Self:
        """Encode the `sightings`, and sample the anchors whose neighbours are searched."""
        cameras, camera = np.unique(sightings.camera, return_inverse=True)
        cameras = cameras[relabel_by_content(camera, sightings.features)]
        names, clock = encode_clocks(sightings)
        by_content = relabel_by_content(clock, sightings.features)
        by_camera = by_content[encode_labels(cameras, names[by_content, 0]).argsort(kind="stable")]
        clock, timestamps = by_camera.argsort()[clock], sightings.get_timestamps()
        features = CameraFeatures(
            sightings.features, encode_labels(cameras, sightings.camera), device
        )
        order = argsort_rows(sightings.features, clock, timestamps)
        anchor_count = max(params.anchors_per_clock * len(names), params.min_anchor_count)
        return cls(
            cameras,
            Clocks.from_timestamps(names[by_camera], clock, timestamps),
            features,
            clock,
            timestamps,
            encode_tracks(sightings),
            order,
            sample_anchors(clock[order], min(anchor_count, params.max_anchor_count), seed),
            estimate_repeat_count(features, order, params),
            seed,
            params,
        )

    def find_candidates(self, embedding: Embedding, anchors: np.ndarray) -> Candidates:
        """Search the neighbours of the `anchors` under this `embedding`."""
        columns = self.features.camera, self.clock, self.timestamps, self.track
        return Candidates.from_embeddings(
            embedding.transform(self.features, self.order),
            [column[self.order] for column in columns],
            anchors,
            self.seed,
            self.params,
        )


class SiteAlignment(NamedTuple):
    """A site's clock offsets, with the embedding, pairs and patterns that support them."""

    embedding: Embedding
    candidates: Candidates
    clocks: Clocks
    across: PatternFit


def align_site(site: EncodedSite) -> SiteAlignment:
    """Select the simplest offsets that fit, each significantly better than the simpler ones.

    The alternatives are no offsets, offsets for a few outlier cameras, an offset for each camera,
    and an offset for each recording.
    """
    params = site.params
    embedding = Embedding.fit_centres(site.features, site.repeat_count)
    embedding = embedding.fit_hubness(site.features, site.order, site.repeat_count, params)
    candidates = site.find_candidates(embedding, site.anchors)
    synchronized = best_clocks = site.clocks.assume_synchronized()
    best_fit = fit_aligned_patterns(candidates, best_clocks)
    by_camera = [site.clocks.group_by_camera()] if site.clocks.is_continuous() else []
    for unlinked in [*by_camera, site.clocks]:
        linked = link_timelines(unlinked, candidates)
        shift = _find_outlier_offsets(linked, params.outlier_offset_factor)
        if shift.any() and best_clocks is synchronized:
            # One camera of many is a small part of the site's gain, so only its rows are tested.
            clocks = replace(synchronized, offset=synchronized.offset + shift)
            fit, rows = fit_aligned_patterns(candidates, clocks), shift[candidates.clock] != 0
            if is_better_fit(fit, best_fit, params, rows):
                best_clocks, best_fit = clocks, fit
        if is_better_fit(fit := fit_aligned_patterns(candidates, linked), best_fit, params):
            best_clocks, best_fit = linked, fit
    return SiteAlignment(embedding, candidates, best_clocks, best_fit)


def refine_alignment(site: EncodedSite, alignment: SiteAlignment) -> SiteAlignment:
    """Whiten the embedding on the probable matches, and estimate offsets and patterns again.

    The `alignment` is returned unchanged unless time is informative both before and after.
    """
    embedding, candidates, clocks, across = alignment
    if not across.odds.gain:
        return alignment
    pairs, features, order, anchors = candidates.across, site.features, site.order, site.anchors
    is_match = np.random.default_rng(site.seed).random(len(pairs)) < across.probability
    matches = np.stack([pairs.first, pairs.second])[:, is_match]
    centred = Embedding(embedding.centres, embedding.nuisance_axes, embedding.hubness_axes[:0], 1)

    def fit_embedding(mask: np.ndarray) -> Embedding:
        selected = order[matches[:, mask[matches].all(0)]]
        whitened = centred.fit_whitening(features, selected, site.params)
        return whitened.fit_hubness(features, order[mask], site.repeat_count, site.params)

    # An embedding is fitted on alternate blocks of time, and searched from the other blocks.
    time = clocks.align_timestamps(candidates.clock, candidates.timestamps)
    is_even = assign_blocks(time) % 2 == 0
    first, second = (
        site.find_candidates(fit_embedding(mask), anchors[~mask[anchors]])
        for mask in (is_even, ~is_even)
    )
    held_out = first.merge(second)
    if not clocks.has_one_offset_per_camera():
        is_movable = np.ones(len(clocks.names), bool)
        clocks = refine_offsets(link_timelines(clocks, held_out), is_movable, across.odds, held_out)
    if not (refitted := fit_aligned_patterns(held_out, clocks)).odds.gain:
        return alignment
    return SiteAlignment(fit_embedding(np.ones_like(is_even)), held_out, clocks, refitted)


def fit_aligned_patterns(
    candidates: Candidates, clocks: Clocks, same_camera: bool = False
) -> PatternFit:
    """Fit the transit patterns of the `candidates` on the times that `clocks` gives them."""
    time = clocks.align_timestamps(candidates.clock, candidates.timestamps)
    return fit_patterns(candidates, time, clocks.max_time_delta, same_camera)


def is_better_fit(
    fit: PatternFit,
    baseline: PatternFit,
    params: FusionHyperparameters,
    rows: np.ndarray | slice = slice(None),
) -> bool:
    """Test whether `fit` has significantly higher held-out gains, paired over these `rows`."""
    gains = (fit.gains - params.min_offset_gain * baseline.gains)[rows]
    block = assign_blocks(np.arange(len(gains)))
    return is_significant(gains, block, params.significance_threshold)


@limit_blas_threads()
def estimate_aligned_times(
    sightings: Sightings,
    device: torch.device,
    seed: int,
    params: FusionHyperparameters = DEFAULT_HYPERPARAMETERS,
) -> np.ndarray:
    """Estimate each row's time [N] on a common clock; NaN if its clock links to no other."""
    site = EncodedSite.from_sightings(sightings, device, seed, params)
    alignment = align_site(site)
    if not alignment.across.odds.gain:
        return np.full(len(sightings), np.nan)
    if not alignment.clocks.has_one_offset_per_camera():  # otherwise refinement keeps the offsets
        alignment = refine_alignment(site, alignment)
    return alignment.clocks.disable_isolated().align_timestamps(site.clock, site.timestamps)


def _find_outlier_offsets(linked: Clocks, factor: float) -> np.ndarray:
    """Return the offsets [K] from the median that exceed `factor` times the median deviation.

    The rest are 0. So are all, unless each camera has one offset and most share a timeline.
    """
    counts = np.bincount(linked.timeline + 1)[linked.timeline + 1]
    is_majority = (linked.timeline >= 0) & (counts > len(counts) / 2)
    if is_majority.sum() < MIN_ROBUST_CLOCK_COUNT or not linked.has_one_offset_per_camera():
        return np.zeros(len(counts))
    deviation = (linked.offset - np.median(linked.offset[is_majority])) * is_majority
    return deviation * (np.abs(deviation) > factor * np.median(np.abs(deviation[is_majority])))
