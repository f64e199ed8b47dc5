"""The calibrated fit: the clock offsets, the embedding, the odds and the clock weights."""

import logging
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit

from tfusion_plugin.appearance.candidates import Candidates
from tfusion_plugin.appearance.pairs import CandidatePairs
from tfusion_plugin.device import limit_blas_threads
from tfusion_plugin.fusion import stored
from tfusion_plugin.fusion.index import CalibratedFusion, log_warnings
from tfusion_plugin.fusion.method import Method
from tfusion_plugin.fusion.reliability import ReliabilityModel
from tfusion_plugin.fusion_hyperparameters import DEFAULT_HYPERPARAMETERS, FusionHyperparameters
from tfusion_plugin.labels import select_keyframes
from tfusion_plugin.settings import FusionSettings
from tfusion_plugin.sightings import Sightings, check_cameras
from tfusion_plugin.synchronization.clocks import Clocks
from tfusion_plugin.synchronization.estimation import (
    EncodedSite,
    align_site,
    fit_aligned_patterns,
    is_better_fit,
    refine_alignment,
)
from tfusion_plugin.synchronization.recordings import describe_unreliable_clocks
from tfusion_plugin.synchronization.validation import estimate_clock_weights
from tfusion_plugin.transit.likelihood import fit_initial_curve
from tfusion_plugin.transit.odds import AppearanceCurve, MatchOdds

logger = logging.getLogger(__name__)

_UNINFORMATIVE_TIME = (
    "Time is not used: the time deltas of similar sightings are no more regular than those of "
    "random pairs. The times may be wrong or constant, or too few people pass two cameras."
)


@limit_blas_threads()
def fit_calibrated(
    train: Sightings,
    device: torch.device,
    seed: int = 0,
    params: FusionHyperparameters = DEFAULT_HYPERPARAMETERS,
) -> tuple[CalibratedFusion, list[str]]:
    """Fit on the features, cameras and times of `train`. Also return warnings about its clocks."""
    if not (is_keyframe := select_keyframes(train)).all():
        train = train.take(is_keyframe)
    site = EncodedSite.from_sightings(train, device, seed, params)
    embedding, candidates, clocks, fit = refine_alignment(site, align_site(site))
    reliability = ReliabilityModel()
    if fit.odds.gain and (variance := train.compute_uncertainty()) is not None:
        pairs = candidates.across
        reliability = ReliabilityModel.fit(variance[site.order], pairs, fit.probability, params)
    clocks, within, across, warnings = _validate_clocks(
        candidates, clocks, fit.odds, site.repeat_count
    )
    fusion = CalibratedFusion(
        site.cameras,
        embedding,
        site.repeat_count,
        clocks,
        within,
        across,
        reliability,
        seed,
        params,
    )
    return fusion, warnings


def refit_on_gallery(
    fusion: CalibratedFusion, train_row_count: int, gallery: Sightings, device: torch.device
) -> tuple[CalibratedFusion, list[str]]:
    """Replace a `fusion` of one camera or few rows by a fit on a `gallery` of several cameras.

    Returns:
        The fusion to use, and the warnings of its fit if it is new.
    """
    params = fusion.params
    max_row_count = min(params.refit_max_rows, len(gallery) / params.refit_size_ratio)
    is_limited = len(fusion.cameras) < 2 or 0 < train_row_count < max_row_count
    if not is_limited or len(np.unique(gallery.camera)) < 2:
        return fusion, []
    check_cameras(gallery.camera)
    refitted, warnings = fit_calibrated(gallery, device, fusion.seed, params)
    if fusion.across.gain and not refitted.across.gain:
        return fusion, warnings
    logger.warning(
        "The model is fitted again on the gallery, because its training data had only one camera "
        "or few rows. To save that time, fit on more data."
    )
    return refitted, warnings


def _validate_clocks(
    candidates: Candidates, clocks: Clocks, across: MatchOdds, repeat_count: float
) -> tuple[Clocks, MatchOdds, MatchOdds, list[str]]:
    """Return the weighted clocks, the odds within and across cameras, and warnings.

    If a clock gets the weight 0, the odds are fitted again without it.
    """
    camera_count = candidates.camera.max() + 1
    if not (is_single_camera := camera_count == 1):
        clocks = clocks.disable_isolated()
    within = _fit_within_odds(candidates, clocks)
    odds = within if is_single_camera else across
    if not odds.gain:
        curve = fit_initial_curve(candidates.get_pairs(is_single_camera), candidates.params)
        odds = MatchOdds.from_curve(curve, camera_count)
        return clocks.disable(np.arange(len(clocks.names))), odds, odds, [_UNINFORMATIVE_TIME]
    if not is_single_camera and (not within.gain or _is_confounded(candidates, within, across)):
        within = across.drop_patterns()  # a match within a camera can only be a return

    weight = estimate_clock_weights(candidates, clocks, odds, is_single_camera, repeat_count)
    if (weight[clocks.timeline >= 0] == 0).any():
        clocks = clocks.disable(np.flatnonzero(weight == 0))
        across = fit_aligned_patterns(candidates, clocks).odds
        return _validate_clocks(candidates, clocks, across, repeat_count)
    warnings = describe_unreliable_clocks(clocks, weight, "sightings")
    if len(disabled := np.flatnonzero(clocks.timeline < 0)):
        warnings.append(
            f"Time is not used for {clocks.format_names(disabled)}: its time deltas to the other "
            "cameras follow no pattern."
        )
    return clocks.apply_weights(weight), within, across, warnings


def _fit_within_odds(candidates: Candidates, clocks: Clocks) -> MatchOdds:
    """Fit the odds within a camera, without patterns if timestamps only identify the recording."""
    fit = fit_aligned_patterns(candidates, clocks, same_camera=True)
    if fit.odds.gain and len(clocks.names) > candidates.camera.max() + 1:
        random_key = np.random.default_rng(candidates.seed).random(len(candidates.clock))
        timestamps = candidates.timestamps[np.lexsort((random_key, candidates.clock))]
        shuffled = fit_aligned_patterns(replace(candidates, timestamps=timestamps), clocks, True)
        if not is_better_fit(fit, shuffled, candidates.params):
            return fit.odds.drop_patterns()
    return fit.odds


def _is_confounded(candidates: Candidates, within: MatchOdds, across: MatchOdds) -> bool:
    """Test whether the supposed matches within a camera are less similar than those across.

    Then they are negative pairs that share the lighting of one hour, and so a short time delta.
    """

    def compute_moments(curve: AppearanceCurve, pairs: CandidatePairs) -> tuple[float, float]:
        weight = expit(curve.compute_log_odds(pairs.similarity.astype(float)))
        weight *= pairs.sampling_weight
        mean = np.average(pairs.similarity, weights=weight)
        return mean, np.average((pairs.similarity - mean) ** 2, weights=weight) ** 0.5

    mean, std = compute_moments(across.curve, candidates.across)
    within_mean = compute_moments(within.curve, candidates.within)[0]
    return within_mean < mean - candidates.params.confounding_threshold * std


def _fit_and_warn(
    train: Sightings, settings: FusionSettings, device: torch.device, seed: int
) -> CalibratedFusion:
    fusion, warnings = fit_calibrated(train, device, seed)
    log_warnings(warnings)
    return fusion


METHOD = Method(CalibratedFusion, _fit_and_warn, stored.CALIBRATED_FIELDS)
