"""The fitted calibrated fusion of one site, and its index of a gallery."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tfusion_plugin.appearance.candidates import Candidates, sample_anchors
from tfusion_plugin.appearance.embedding import CameraFeatures, Embedding
from tfusion_plugin.device import cast_to_fast_dtype, limit_blas_threads
from tfusion_plugin.fusion.gallery import GalleryFit
from tfusion_plugin.fusion.reliability import ReliabilityModel
from tfusion_plugin.fusion.reranking import compute_reranked_scores
from tfusion_plugin.fusion.scoring import (
    EmbeddedSightings,
    apply_open_set_prior,
    compute_fused_scores,
)
from tfusion_plugin.fusion_hyperparameters import DEFAULT_HYPERPARAMETERS, FusionHyperparameters
from tfusion_plugin.labels import (
    MAX_KEYFRAME_COUNT,
    argsort_rows,
    encode_labels,
    encode_tracks,
    select_keyframes,
)
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.clocks import MAX_LISTED_NAMES, Clocks
from tfusion_plugin.synchronization.evidence import AlignedRows
from tfusion_plugin.synchronization.recordings import (
    align_new_recordings,
    describe_unaligned_clocks,
    index_clocks,
)
from tfusion_plugin.transit.odds import MatchOdds

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CalibratedFusion:
    """log-odds(match) = curve(similarity) + log p(delta, cameras | match) / p(delta, cameras)."""

    cameras: np.ndarray
    embedding: Embedding
    repeat_count: float
    """The estimated number of similar images in one tracklet."""
    clocks: Clocks
    within: MatchOdds
    """The odds of two sightings from one camera."""
    across: MatchOdds
    """The odds of two sightings from different cameras."""
    reliability: ReliabilityModel = field(default_factory=ReliabilityModel)
    seed: int = 0
    """The seed of the fit, which also draws the samples of each gallery."""
    params: FusionHyperparameters = DEFAULT_HYPERPARAMETERS
    """They are not stored: a loaded model has the defaults."""

    def index(self, gallery: Sightings, device: torch.device) -> CalibratedIndex:
        """Build the index of a `gallery`, and log its warnings."""
        index = self.build_index(gallery, device)
        log_warnings(index.warnings)
        return index

    @limit_blas_threads()
    def build_index(self, gallery: Sightings, device: torch.device) -> CalibratedIndex:
        """Embed a `gallery`, align its new recordings, weight its clocks and refit the odds."""
        params, repeat_count = self.params, self.repeat_count
        cameras, warnings = _append_new_cameras(self.cameras, gallery)
        clock, new = index_clocks(self.clocks, gallery)
        camera, timestamps = encode_labels(cameras, gallery.camera), gallery.get_timestamps()
        clocks = self.clocks.append_at_default_offsets(new, create_timelines=True)
        order = argsort_rows(gallery.features, camera, clocks.align_timestamps(clock, timestamps))
        keyframes = np.flatnonzero(select_keyframes(gallery)[order])

        features, embedding = CameraFeatures(gallery.features, camera, device), self.embedding
        if len(cameras) > len(self.cameras):
            embedding = embedding.add_cameras(features, repeat_count)
        weight = len(keyframes) / (len(keyframes) + params.hubness_prior_rows)
        embedding = embedding.fit_hubness(features, order[keyframes], repeat_count, params, weight)
        embedded = embedding.transform(features, order)
        vectors = cast_to_fast_dtype(embedded, keyframes)

        camera, clock, timestamps = camera[order], clock[order], timestamps[order]
        columns = [c[keyframes] for c in (camera, clock, timestamps, encode_tracks(gallery)[order])]
        anchors = self._sample_anchors(new, clock[keyframes], timestamps[keyframes])
        candidates = Candidates.from_embeddings(vectors, columns, anchors, self.seed, params)
        clocks = align_new_recordings(self.clocks, new, self.across, candidates)
        if self.across.gain:
            warnings += describe_unaligned_clocks(clocks, new)
        fit = GalleryFit.fit(clocks, self.within, self.across, candidates, vectors, repeat_count)

        rows = EmbeddedSightings(
            order,
            embedded,
            camera,
            fit.clocks.align_timestamps(clock, timestamps),
            fit.clocks.weight[clock],
            self.compute_reliability(gallery)[order],
            self.reliability.neutral_similarity,
        )
        fusion = replace(
            self, embedding=embedding, clocks=fit.clocks, within=fit.within, across=fit.across
        )
        return CalibratedIndex(fusion, cameras, rows.sort(), fit, [*warnings, *fit.warnings])

    def compute_reliability(self, sightings: Sightings) -> np.ndarray:
        """Compute the reliability weight [N] of each sighting's appearance from its variance."""
        return self.reliability.compute_weights(sightings, self.params.reliability_bounds)

    def _sample_anchors(self, new: Clocks, clock: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        """Sample a gallery's rows: only those with a time, if any has one."""
        has_time = np.isfinite(self.clocks.append(new).align_timestamps(clock, timestamps))
        rows, params = np.flatnonzero(has_time | ~has_time.any()), self.params
        count = (
            params.gallery_pair_budget // max(len(clock), 1)
            + params.anchors_per_camera * len(self.cameras)
            + params.anchors_per_new_clock * int((new.timeline >= 0).sum())
        )
        count = min(count, params.max_anchor_count)
        return rows[sample_anchors(clock[rows], count, self.seed)] if len(rows) else rows


@dataclass(frozen=True, eq=False)
class CalibratedIndex:
    """A gallery that is prepared for queries."""

    fusion: CalibratedFusion
    """With the embedding, clocks and odds that hold for this gallery."""
    cameras: np.ndarray
    """The model's cameras, followed by those that only the gallery has."""
    gallery: EmbeddedSightings
    fit: GalleryFit
    warnings: list[str]
    """Messages about the gallery's cameras and clocks whose times are not fully used."""

    def embed_queries(self, query: Sightings, use_time: bool = True) -> EmbeddedSightings:
        """Embed the queries, and put them on the gallery's time axis if `use_time`."""
        cameras, warnings = _append_new_cameras(self.cameras, query)
        log_warnings(warnings)
        camera, order, fusion = (
            encode_labels(cameras, query.camera),
            np.arange(len(query)),
            self.fusion,
        )
        features = CameraFeatures(query.features, camera, self.gallery.embedded.device)
        embedded = fusion.embedding.transform(features, order)
        time, weight = np.full(len(query), np.nan), np.ones(len(query))
        if use_time:
            time, weight = self._align_queries(query, embedded, camera)
        reliability, neutral = (
            fusion.compute_reliability(query),
            fusion.reliability.neutral_similarity,
        )
        return EmbeddedSightings(order, embedded, camera, time, weight, reliability, neutral)

    def scores(self, query: Sightings, use_time: bool = True) -> Scores:
        """Compute the log-odds that a query and a gallery sighting show one person."""
        queries, fusion = self.embed_queries(query, use_time), self.fusion
        offset = self.fit.compute_hubness_log_odds(queries.embedded, queries.camera)
        scores = compute_fused_scores(queries, self.gallery, fusion.within, fusion.across, offset)
        # `rows_per_person` counts keyframes, but a query's best matches may all be of one track.
        rows_per_keyframe = len(self.gallery) / max(len(self.fit.embedded), 1)
        max_factor = fusion.params.presence_match_count / MAX_KEYFRAME_COUNT
        rows_per_person = self.fit.rows_per_person * np.clip(rows_per_keyframe, 1, max_factor)
        return apply_open_set_prior(scores, rows_per_person, fusion.params)

    def reranked(self, query: Sightings) -> Scores:
        """Compute the log-odds, refined on the graph of all queries and gallery sightings."""
        fusion, params = self.fusion, self.fusion.params
        has_repeats = fusion.repeat_count >= params.min_rerank_repeat_count
        if not has_repeats and np.isnan(self.gallery.time).all():
            logger.warning(
                "Nothing is re-ranked: the gallery has no usable times and no repeated images."
            )
            return self.scores(query)
        sides = self.embed_queries(query), self.gallery
        return compute_reranked_scores(*sides, fusion.within, fusion.across, fusion.seed, params)

    def get_aligned_times(self) -> np.ndarray:
        """Return each gallery sighting's time [G] on the common axis; NaN where it is not used."""
        return self.gallery.time[self.gallery.order.argsort()]

    def _align_queries(
        self, query: Sightings, embedded: torch.Tensor, camera: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries' aligned times and clock weights, after validating their clocks."""
        clock, new = index_clocks(self.fusion.clocks, query)
        clocks = self.fusion.clocks.append_at_default_offsets(new, create_timelines=False)
        log_warnings(describe_unaligned_clocks(clocks, new))
        timestamps = query.get_timestamps()
        time = clocks.align_timestamps(clock, timestamps)
        order = argsort_rows(query.features, clock, time)
        usable_rows = order[(np.isfinite(time) & select_keyframes(query))[order]]
        queries = AlignedRows(camera, time, clock, clocks.weight[clock])
        clocks = self.fit.validate_query_clocks(clocks, queries, embedded, usable_rows)
        return clocks.align_timestamps(clock, timestamps), clocks.weight[clock]


def log_warnings(messages: list[str]) -> None:
    """Log each message at the level WARNING."""
    for message in messages:
        logger.warning(message)


def _append_new_cameras(known: np.ndarray, sightings: Sightings) -> tuple[np.ndarray, list[str]]:
    """Return the `known` cameras followed by the new ones of `sightings`, and a warning if any."""
    present = np.unique(sightings.camera).astype(str)
    new = present[encode_labels(known, present) < 0]
    names = ", ".join(new[:MAX_LISTED_NAMES]) + (", …" if len(new) > MAX_LISTED_NAMES else "")
    warning = (
        f"The model has not seen camera {names}, so it is matched by appearance alone. "
        "Fit again to learn its transit times."
    )
    return np.append(known.astype(str), new), [warning] if len(new) else []
