"""One round of corrections to the people of a linked site."""

from dataclasses import replace

import numpy as np

from tfusion_plugin.device import Device, limit_blas_threads
from tfusion_plugin.linking.alignment import AlignedSite
from tfusion_plugin.linking.answers import Answers
from tfusion_plugin.linking.candidates import find_nearest_neighbours
from tfusion_plugin.linking.confidence import estimate_confidences
from tfusion_plugin.linking.correction import correct_people, mark_changes
from tfusion_plugin.linking.identities import Linkage
from tfusion_plugin.linking.known import NOT_A_PERSON, encode_names
from tfusion_plugin.linking.people import People, classify_clusters
from tfusion_plugin.linking.posterior import Posterior
from tfusion_plugin.linking.scoring import build_cluster_posterior
from tfusion_plugin.linking.settings import LinkerSettings
from tfusion_plugin.partition import Partition


def constrain_site(site: AlignedSite, answers: Answers) -> AlignedSite:
    """Attach the `answers` about rows to their tracklets, of which none may have two names."""
    name = np.full(len(site.tracklets), -1)
    np.maximum.at(name, site.tracklet, encode_names(answers.name))
    is_rejected = np.bincount(site.tracklet, answers.name == NOT_A_PERSON) > 0
    same, different = site.tracklet[answers.same], site.tracklet[answers.different]
    tracklets = replace(site.tracklets, name=name).attach_answers(
        same, different, is_rejected & (name < 0)
    )
    return replace(site, tracklets=tracklets)


def requires_refit(
    site: AlignedSite, earlier: Answers, answers: Answers, settings: LinkerSettings
) -> bool:
    """Check whether the new names cut a tracklet in two, or are numerous enough for a new fit."""
    name, tracks = encode_names(answers.name), site.tracklets.tracks
    named = np.unique(np.stack([site.tracklet, name])[:, name >= 0], axis=1)[0]
    new_count = len(np.unique(tracks.label[site.tracklet[(name >= 0) & (earlier.name == "")]]))
    min_count = max(
        settings.correction.min_refit_count, settings.correction.refit_fraction * len(tracks)
    )
    return bool((np.diff(named) == 0).any() or new_count >= min_count)


@limit_blas_threads()
def revise_people(
    site: AlignedSite, people: People, clusters: Partition, device: Device, settings: LinkerSettings
) -> People:
    """Make the `clusters` satisfy the constraints of the site's tracklets.

    Args:
        site: T constrained tracklets.
        people: The result of the previous round. Its fitter, if any, learns from the answers.
        clusters: Its clusters, after the merges and moves that the user has stated explicitly.
        device: Where nearest neighbours are sought.
        settings: The hyperparameters.
    """
    tracklets, fitter, linker = site.tracklets, people.fitter, people.linker
    if fitter is None:
        linkage = Linkage(tracklets, clusters, site.tracklet, linker, site.cameras)
        selected = _select_neighbourhood(linkage, people.clusters, device, settings)
        posterior = build_cluster_posterior(linkage, selected, device, settings)
    else:
        selected = np.arange(len(tracklets))
        posterior = replace(
            fitter.posterior, prior=replace(fitter.posterior.prior, tracklets=tracklets)
        )
    corrected = correct_people(posterior, Partition.from_labels(clusters.label[selected]))
    if fitter is not None:
        posterior = fitter.learn_answers(tracklets, corrected)
        corrected, linker = correct_people(posterior, corrected), fitter.linker
    return _replace_clusters(people._replace(linker=linker), posterior, selected, corrected)


def _replace_clusters(
    people: People, posterior: Posterior, selected: np.ndarray, corrected: Partition
) -> People:
    """Replace the clusters of the `selected` tracklets. An unchanged one keeps its class."""
    tracklets, label = posterior.tracklets, people.clusters.label.copy()
    is_static, is_person = classify_clusters(
        tracklets, posterior.prior.exposure, corrected, posterior.settings
    )
    is_affected = mark_changes(Partition.from_labels(label[selected]), corrected)
    is_affected |= tracklets.is_answered | tracklets.constraints.is_rejected
    is_affected, old = (
        np.bincount(corrected.label, is_affected) > 0,
        label[selected[corrected.first_item]],
    )
    is_static = np.where(is_affected, is_static, people.is_static[old])
    is_person = np.where(is_affected, is_person, people.is_person[old])
    confidence = estimate_confidences(posterior, corrected, is_person)

    label[selected] = len(people.clusters) + corrected.label
    clusters = Partition.from_labels(label)
    index = label[clusters.first_item]
    return people._replace(
        clusters=clusters,
        is_static=np.append(people.is_static, is_static)[index],
        is_person=np.append(people.is_person, is_person)[index],
        confidence=np.append(people.confidence, confidence)[index],
    )


def _select_neighbourhood(
    linkage: Linkage, previous: Partition, device: Device, settings: LinkerSettings
) -> np.ndarray:
    """Select all tracklets or, on a large site, the answered clusters and the most similar ones."""
    tracklets = linkage.tracklets
    if len(tracklets) <= settings.blocks.max_fitted_count:
        return np.arange(len(tracklets))
    clusters = linkage.clusters.merge_by_key(previous.label)
    is_answered = tracklets.is_answered | tracklets.constraints.is_rejected
    queries = np.unique(clusters.label[is_answered | mark_changes(previous, linkage.clusters)])
    camera = tracklets.camera[clusters.first_item]
    means = linkage.linker.whitening.transform(tracklets.pool_features(clusters), camera)
    neighbours = find_nearest_neighbours(means, queries, device, settings.candidates)
    return np.flatnonzero(np.isin(clusters.label, [0, *queries, *neighbours[1]]))
