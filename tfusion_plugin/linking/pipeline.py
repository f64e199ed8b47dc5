"""Linking from end to end: form the tracklets, align the clocks, and cluster into people."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfusion_plugin.device import Device
from tfusion_plugin.linking.alignment import AlignedSite, OffsetEstimator, format_timestamps
from tfusion_plugin.linking.answers import Answers, convert_known, resolve_corrections
from tfusion_plugin.linking.fragments import merge_track_fragments
from tfusion_plugin.linking.identities import ClockChange, Identities, Linkage, group_into_tracks
from tfusion_plugin.linking.known import NOT_A_PERSON, Known, encode_names
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.numbering import Numbering
from tfusion_plugin.linking.people import People, find_people, learn_linker
from tfusion_plugin.linking.revision import constrain_site, requires_refit, revise_people
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, LinkerSettings
from tfusion_plugin.linking.visits import has_times_in_seconds
from tfusion_plugin.partition import Partition
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.synchronization.steps import StepSettings, detect_clock_step
from tfusion_plugin.tracklets.forming import Formation, form_tracklets
from tfusion_plugin.transit.traffic import Traffic

logger = logging.getLogger(__name__)

NO_CAMERAS = np.empty(0, str)


class LinkedSite(NamedTuple):
    """The tracklets of N rows, and their people."""

    formation: Formation
    site: AlignedSite
    people: People
    clock_changes: tuple[ClockChange, ...]

    def get_row_clusters(self) -> np.ndarray:
        """Get each row's cluster [N]; -1 if that is not a person."""
        cluster = self.people.clusters.label[self.site.tracklet]
        return np.where(self.people.is_person[cluster], cluster, -1)

    def get_row_tracks(self) -> np.ndarray:
        """Get an index [N] of each row's track, also for the rows without a person."""
        tracks = group_into_tracks(self.site.tracklets, self.people.clusters.label)
        return tracks.label[self.site.tracklet]

    def relabel_clusters(self, label: np.ndarray) -> Partition:
        """Cluster the tracklets by their rows' `label` [N]. A negative one keeps its cluster."""
        label = label[self.site.first_row]
        return Partition.from_labels(np.where(label >= 0, label, -1 - self.people.clusters.label))


def link_sightings(
    sightings: Sightings,
    estimate_offsets: OffsetEstimator,
    known: Known,
    device: Device,
    seed: int,
    linker: Linker | None = None,
    cameras: np.ndarray = NO_CAMERAS,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Identities:
    """Give each row an identity.

    Args:
        sightings: N rows.
        estimate_offsets: Aligns the clocks.
        known: The names of some rows, or a table of corrections. Its rounds are applied in order
            to the result without it, so that their identity numbers are those that the user saw.
        device: Where nearest neighbours are sought.
        seed: Of all random draws.
        linker: Fitted parameters. By default they are fitted on the sightings.
        cameras: The names of the `linker`'s cameras.
        settings: The hyperparameters.
    """
    corrections, answers = (
        convert_known(known, len(sightings)),
        Answers.create_empty(len(sightings)),
    )

    if not len(sightings):
        return Identities.create_empty()

    def cluster_site(site: AlignedSite) -> People:
        return find_people(
            site.tracklets, len(site.cameras), site.overlaps, linker, device, seed, settings
        )

    def link_site(answers: Answers | None) -> LinkedSite:
        name = np.full(len(sightings), -1) if answers is None else encode_names(answers.name)
        formation = _form_tracklets(sightings, name, device, seed, settings)
        site = AlignedSite.from_formation(
            sightings, formation, estimate_offsets, cameras, settings.overlap
        )
        if answers is not None:
            site = constrain_site(site, answers)
        elif sightings.recording is None:
            _log_offsets(site)
        people = cluster_site(site)
        site, changes = _correct_clock_steps(
            site, people.clusters.label[site.tracklet], settings.clock_steps
        )
        return LinkedSite(formation, site, cluster_site(site) if changes else people, changes)

    linked = link_site(None)
    numbering = Numbering(linked.get_row_clusters())
    for lines in numbering.iterate_rounds(corrections):
        earlier = answers
        answers, label = resolve_corrections(
            lines, numbering.identity, linked.get_row_tracks(), linked.site.tracklet, earlier
        )
        if requires_refit(linked.site, earlier, answers, settings):
            linked = link_site(answers)
        else:
            site, clusters = constrain_site(linked.site, answers), linked.relabel_clusters(label)
            people = revise_people(site, linked.people, clusters, device, settings)
            linked = linked._replace(site=site, people=people)
        numbering.update_identities(linked.get_row_clusters(), label)
    identities = _build_identities(sightings, linked, numbering.identity)
    _log_repairs(sightings, identities, linked)
    is_named = (answers.name != "") & (numbering.identity >= 0) & (answers.name != NOT_A_PERSON)
    names = pd.Series(answers.name[is_named], numbering.identity[is_named], object)
    return replace(identities, names=names.groupby(level=0).first())


def learn_from_sightings(
    sightings: Sightings,
    estimate_offsets: OffsetEstimator,
    cameras: np.ndarray,
    device: Device,
    seed: int,
    settings: LinkerSettings = DEFAULT_SETTINGS,
) -> Linker:
    """Fit a linker for these `cameras`, without keeping the people."""
    formation = _form_tracklets(sightings, np.full(len(sightings), -1), device, seed, settings)
    site = AlignedSite.from_formation(
        sightings, formation, estimate_offsets, cameras, settings.overlap
    )
    return learn_linker(site.tracklets, len(site.cameras), site.overlaps, device, seed, settings)


def _form_tracklets(
    sightings: Sightings, name: np.ndarray, device: Device, seed: int, settings: LinkerSettings
) -> Formation:
    formation = form_tracklets(sightings, name, settings=settings.formation)
    return merge_track_fragments(sightings, formation, name, device, seed, settings)


def _correct_clock_steps(
    site: AlignedSite, person: np.ndarray, settings: StepSettings
) -> tuple[AlignedSite, tuple[ClockChange, ...]]:
    """Correct the clocks that were set, given each row's `person` [N]."""
    changes: list[ClockChange] = []
    while len(changes) < settings.max_step_count:
        tracklets, tracks = site.tracklets, site.tracklets.tracks
        traffic = Traffic.from_tracklets(tracklets)
        step = detect_clock_step(traffic, person[site.first_row[tracks.first_item]], settings)
        if step is None:
            break
        is_shifted = np.isin(tracks.label, step.tracks)
        later = np.flatnonzero(
            (tracklets.camera == step.camera) & (is_shifted == step.is_later_side)
        )
        timestamp = np.nanmin(tracklets.start[later] - site.offset[later])
        changes.append(ClockChange(str(site.cameras[step.camera]), float(timestamp), step.size))
        logger.warning(
            "The clock of camera %s was set by %+.0f, and is corrected.", *changes[-1][::2]
        )
        site = site.split_clock(is_shifted, step.correction)
    return site, tuple(changes)


def _build_identities(sightings: Sightings, linked: LinkedSite, identity: np.ndarray) -> Identities:
    formation, site, people, clock_changes = linked
    tracklets, label, is_person = site.tracklets, people.clusters.label, identity >= 0
    identity_of_cluster = identity[site.first_row[people.clusters.first_item]]

    tracks = group_into_tracks(tracklets, label)
    is_listed = people.is_person[label[tracks.first_item]]
    first, last = tracks.first_item[is_listed], tracks.last_item[is_listed]
    # Subtracting the offset again would round the timestamps.
    original = formation.tracklet[site.first_row]
    table = {
        "identity": identity_of_cluster[label[first]],
        "camera": sightings.camera[site.first_row[first]],
        "first_seen": format_timestamps(formation.tracklets.start[original[first]], sightings),
        "last_seen": format_timestamps(formation.tracklets.end[original[last]], sightings),
        "start": tracklets.start[first],
        "end": tracklets.end[last],
        "timeline": site.timeline[first],
    }
    track = np.where(is_person, (is_listed.cumsum() - 1)[tracks.label[site.tracklet]], -1)
    is_tracked = (formation.tracker_id >= 0) & is_person
    parts = pd.Series(track[is_tracked]).groupby(formation.tracker_id[is_tracked]).nunique()
    by_identity = identity_of_cluster[people.is_person].argsort()
    confidence = people.confidence[people.is_person][by_identity]
    linkage = Linkage(tracklets, people.clusters, site.tracklet, people.linker, site.cameras)
    return Identities(
        identity,
        track,
        pd.DataFrame(table),
        confidence,
        int((parts > 1).sum()),
        clock_changes,
        linkage,
        is_seconds=has_times_in_seconds(sightings),
    )


def _log_offsets(site: AlignedSite) -> None:
    offset = pd.Series(site.offset).groupby(site.cameras[site.tracklets.camera]).median()
    offset -= offset.quantile(0.5, "lower")
    if len(shifted := offset[offset.abs() > 1e-6]):
        listed = ", ".join(f"{camera} {value:+.1f}" for camera, value in shifted.head(8).items())
        logger.warning("These offsets are added to the cameras' times, to align them: %s.", listed)


def _log_repairs(sightings: Sightings, identities: Identities, linked: LinkedSite) -> None:
    is_static = linked.people.is_static[linked.people.clusters.label]
    static_count = (is_static & ~linked.site.tracklets.constraints.is_rejected)[
        linked.site.tracklet
    ].sum()
    if identities.split and sightings.trajectory is None:  # in a video, splits are routine
        logger.warning(
            "%d of the tracker's ids are split, as each returns after a long absence or passes to "
            "another person. To keep rows together, name them with --known.",
            identities.split,
        )
    if static_count:
        logger.warning(
            "%d detections show objects that never move, such as posters or chairs. They have the "
            "identity -1 and are not counted. If one is a person, name it with --known.",
            static_count,
        )
