"""People from tracklets: by a fit on the tracklets themselves, or under a linker that is given."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfusion_plugin.appearance.hubness import EMPTY_COHORT, Cohort
from tfusion_plugin.arrays import argmax_by_group
from tfusion_plugin.device import Device, limit_blas_threads
from tfusion_plugin.geometry.motion import Edges
from tfusion_plugin.geometry.overlap import Overlaps
from tfusion_plugin.linking.confidence import estimate_confidences
from tfusion_plugin.linking.fitting import Fitter, fit_cohort, fit_linker
from tfusion_plugin.linking.graph import find_reliable_runs
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.merging import accept_all, find_conflicts, merge_greedily
from tfusion_plugin.linking.moves import assemble_people, list_candidates, reassign_people
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.prior import Potentials, Prior
from tfusion_plugin.linking.scoring import build_posterior
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.exposure import Exposure
from tfusion_plugin.tracklets.static import detect_static_clusters
from tfusion_plugin.tracklets.tracklets import Tracklets

BLOCK_SIZE = DEFAULT_SETTINGS.blocks.block_size


class People(NamedTuple):
    """The result of linking T tracklets."""

    clusters: Partition
    is_static: np.ndarray
    """[P]: the static false positives."""
    is_person: np.ndarray
    """[P]: the clusters that are neither static nor fragments."""
    confidence: np.ndarray
    """[P]."""
    linker: Linker
    fitter: Fitter | None = None
    """The state of the fit, if it was made on exactly these tracklets."""


def learn_linker(
    tracklets: Tracklets,
    camera_count: int,
    overlaps: Overlaps,
    device: Device,
    seed: int,
    settings: LinkerSettings,
) -> Linker:
    """Fit a linker on all `tracklets`, or on evenly spaced periods of them."""
    if len(tracklets) > settings.blocks.max_fitted_count:
        size = settings.blocks.max_fitted_count // settings.blocks.period_count
        starts = np.linspace(0, len(tracklets) - size, settings.blocks.period_count).astype(int)
        tracklets = tracklets.take((starts[:, None] + np.arange(size)).ravel())
    return fit_linker(tracklets, camera_count, overlaps, device, seed, settings).linker


@limit_blas_threads()
def find_people(
    tracklets: Tracklets,
    camera_count: int,
    overlaps: Overlaps,
    linker: Linker | None,
    device: Device,
    seed: int,
    settings: LinkerSettings,
) -> People:
    """Cluster `tracklets`, which are sorted by start. Without a `linker`, one is fitted."""
    if linker is None and len(tracklets) <= settings.blocks.max_fitted_count:
        fitter = Fitter(tracklets, camera_count, overlaps, device, seed, settings)
        linker, posterior, clusters = fitter.run_passes()
        clusters = absorb_fragments(posterior, clusters)
        is_static, is_person = classify_clusters(
            tracklets, posterior.prior.exposure, clusters, settings
        )
        confidence = estimate_confidences(posterior, clusters, is_person)
        return People(clusters, is_static, is_person, confidence, linker, fitter)
    linker = linker or learn_linker(tracklets, camera_count, overlaps, device, seed, settings)
    return _link_in_blocks(tracklets, linker, device, np.random.default_rng(seed), settings)


def extend_people(
    posterior: Posterior, label: np.ndarray, is_query: np.ndarray | bool = False
) -> Partition:
    """Link the tracklets whose `label` [T] is negative to one another, and to the labelled people.

    The people of the tracklets that `is_query` [T] marks seek merges too.
    """
    tracklets, is_new = posterior.tracklets, label < 0
    edges = posterior.prior.edges
    continuations = edges.take(np.equal(*tracklets.track[[edges.source, edges.target]]))
    runs = find_reliable_runs(tracklets, continuations, posterior.settings)
    subclusters = Partition.from_labels(np.where(is_new, -1 - runs.label, label))
    subclusters = tracklets.impose_constraints(subclusters)
    queries = np.unique(subclusters.label[is_new | is_query])
    people = assemble_people(posterior, subclusters, queries, is_tolerant=True)
    return absorb_fragments(posterior, reassign_people(posterior, people))


def absorb_fragments(posterior: Posterior, clusters: Partition) -> Partition:
    """Merge each brief cluster into its likeliest longer one, unless a new person is likelier."""
    prior, minimum = posterior.prior, posterior.settings.clustering.absorption_log_odds
    bonus = prior.score_brevity(clusters) - prior.score_brevity(clusters, minimum)
    exposure = prior.exposure.sum_by_cluster(clusters)
    if not len(brief := np.flatnonzero(bonus > 0)):
        return clusters
    pairs = clusters.label[list_candidates(posterior, clusters, brief)]
    pairs = np.unique(np.where(np.less(*exposure[pairs]), pairs, pairs[::-1]), axis=1)
    pairs = pairs[:, (bonus[pairs[0]] > 0) & (bonus[pairs[1]] == 0)]
    pairs = pairs[:, ~find_conflicts(posterior.tracklets, clusters, pairs[0], pairs[1])]
    score = posterior.score_merges(clusters, *pairs) + bonus[pairs[0]]
    best = argmax_by_group(pairs[0], score)
    candidates = clusters.first_item[pairs[:, best[score[best] > 0]]]
    return merge_greedily(posterior.tracklets, clusters, candidates, accept_all)


def classify_clusters(
    tracklets: Tracklets,
    exposure: Exposure,
    clusters: Partition,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the clusters [P] that are static false positives, and those that are people."""
    is_answered = np.bincount(clusters.label, tracklets.is_answered) > 0
    is_rejected = np.bincount(clusters.label, tracklets.constraints.is_rejected) > 0
    is_brief = exposure.sum_by_cluster(clusters) < settings.clustering.fragment_exposure
    is_fragment = is_brief & ~is_answered
    is_static = (
        detect_static_clusters(tracklets, clusters, settings.formation.static) & ~is_fragment
    )
    is_static |= is_rejected & ~is_answered
    return is_static, ~is_static & ~is_fragment


def _link_in_blocks(
    tracklets: Tracklets,
    linker: Linker,
    device: Device,
    rng: np.random.Generator,
    settings: LinkerSettings,
) -> People:
    """Link block after block, each with the end of the one before, and then the returns."""
    label, confidence = np.full(len(tracklets), -1), np.ones(len(tracklets))
    exposure, cohort, merges = np.ones(len(tracklets)), EMPTY_COHORT, []
    block_count = -(-len(tracklets) // settings.blocks.block_size)
    for block in np.array_split(np.arange(len(tracklets)), block_count):
        index = np.arange(max(block[0] - settings.blocks.context_size, 0), block[-1] + 1)
        posterior = build_posterior(
            tracklets.take(index), linker, cohort, device, settings=settings
        )
        if cohort is EMPTY_COHORT:
            clusters = extend_people(posterior, label[index])
            cohort = fit_cohort(
                posterior.tracklets, posterior.vectors, clusters, rng, settings.hubness
            )
            posterior = replace(posterior, cohort=cohort)
        clusters, is_new = extend_people(posterior, label[index]), index >= block[0]
        exposure[block] = posterior.prior.exposure.fraction[is_new]
        cluster_exposure = posterior.prior.exposure.sum_by_cluster(clusters)
        is_long = cluster_exposure >= settings.clustering.fragment_exposure
        cluster_confidence = estimate_confidences(posterior, clusters, is_long)
        confidence[block] = cluster_confidence[clusters.label[is_new]]
        # The context keeps its labels. The block's tracklets may join its people.
        head = index[clusters.first_item][clusters.label[is_new]]
        merges.append(np.stack([head, block]))
        label[block] = head
    singletons = Partition(np.arange(len(tracklets)))
    clusters = Partition.from_edges(len(tracklets), *np.hstack(merges))
    has_answers = (tracklets.is_answered | tracklets.constraints.is_rejected).any()
    if np.equal(*clusters.label[tracklets.concurrent_pairs]).any() or has_answers:
        clusters = merge_greedily(
            tracklets, tracklets.impose_constraints(singletons), np.hstack(merges), accept_all
        )
    if len(tracklets) > settings.blocks.block_size:
        clusters = _merge_returns(tracklets, clusters, linker, cohort, device, settings)
    min_confidence = np.ones(len(clusters))
    np.minimum.at(min_confidence, clusters.label, confidence)
    is_static, is_person = classify_clusters(tracklets, Exposure(exposure), clusters, settings)
    return People(clusters, is_static, is_person, min_confidence, linker)


def _merge_returns(
    tracklets: Tracklets,
    clusters: Partition,
    linker: Linker,
    cohort: Cohort,
    device: Device,
    settings: LinkerSettings,
) -> Partition:
    """Merge the people of all blocks by appearance, however far apart in time they are."""
    vectors = np.empty(tracklets.features.shape, np.float32)
    for start in range(0, len(tracklets), settings.blocks.block_size):
        block = slice(start, start + settings.blocks.block_size)
        vectors[block] = linker.whitening.transform(
            tracklets.features[block], tracklets.camera[block]
        )
    prior = Prior(
        tracklets, Edges.create_empty(), Potentials.create_empty(),
        Exposure(np.ones(len(tracklets))), linker.new_fraction, 0, linker.continuation_rates,
        tracklets.weight.sum(), settings.prior,
    )  # fmt: skip
    return assemble_people(
        Posterior(prior, vectors, linker.calibration, cohort, device, settings), clusters
    )
