"""Posteriors under a linker that is already fitted."""

from dataclasses import replace

import numpy as np

from tfusion_plugin.appearance.hubness import Cohort
from tfusion_plugin.device import Device
from tfusion_plugin.geometry.motion import find_continuations
from tfusion_plugin.linking.fitting import fit_cohort
from tfusion_plugin.linking.graph import Graph, find_links
from tfusion_plugin.linking.identities import Linkage
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.traffic import Traffic


def build_posterior(
    tracklets: Tracklets,
    linker: Linker,
    cohort: Cohort,
    device: Device,
    rate: np.ndarray | None = None,
    track_count: int = 0,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Posterior:
    """Apply a fitted linker to tracklets, which may be a sample of `track_count` tracks."""
    vectors = linker.whitening.transform(tracklets.features, tracklets.camera)
    # A fitted transit model needs no search at long deltas, where a match counts as a return.
    candidates = replace(settings.candidates, windows=settings.candidates.windows[:2])
    links = find_links(tracklets, vectors, device, candidates)
    continuations = find_continuations(tracklets, settings.motion)
    graph = Graph.from_links(tracklets, continuations, links, linker, settings, rate)
    return Posterior(
        graph.build_prior(linker, track_count),
        vectors,
        linker.calibration,
        cohort,
        device,
        settings,
    )


def build_partial_posterior(
    linkage: Linkage,
    tracklets: Tracklets,
    selected: np.ndarray,
    cohort: Cohort,
    device: Device,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Posterior:
    """Build the posterior of the `selected` of some `tracklets`, with the arrival rates of all."""
    sample, traffic = tracklets.take(selected), Traffic.from_tracklets(tracklets)
    rate = traffic.estimate_arrival_rates(linkage.linker.transit.transits.scale, settings.transit)
    rate = rate[tracklets.tracks.label[selected[sample.tracks.first_item]]]
    return build_posterior(sample, linkage.linker, cohort, device, rate, len(traffic), settings)


def build_cluster_posterior(
    linkage: Linkage,
    selected: np.ndarray,
    device: Device,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Posterior:
    """Build the posterior of the `selected` tracklets, with their clusters' cohort and sizes."""
    rng = np.random.default_rng(0)
    sampled = rng.permutation(len(linkage.clusters))[: settings.hubness.cohort_size]
    members, person = linkage.clusters.list_members(sampled)
    sample = linkage.tracklets.take(members)
    vectors = linkage.linker.whitening.transform(sample.features, sample.camera)
    cohort = fit_cohort(sample, vectors, Partition(person), rng, settings.hubness)
    posterior = build_partial_posterior(
        linkage, linkage.tracklets, selected, cohort, device, settings
    )
    clusters = Partition.from_labels(linkage.clusters.label[selected])
    return replace(posterior, prior=posterior.prior.add_popularity(clusters))
