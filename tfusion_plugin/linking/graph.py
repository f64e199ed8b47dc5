"""The candidate pairs among some tracklets, which stay fixed while the parameters are fitted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tfusion_plugin.arrays import find_overlaps, l2_normalize, sum_by_group
from tfusion_plugin.device import Device
from tfusion_plugin.geometry.motion import Edges
from tfusion_plugin.linking.candidates import find_successor_candidates
from tfusion_plugin.linking.linker import Linker
from tfusion_plugin.linking.merging import count_concurrent_pairs
from tfusion_plugin.linking.prior import Potentials, Prior
from tfusion_plugin.linking.settings import DEFAULT_SETTINGS, CandidateSettings, LinkerSettings
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.exposure import Exposure
from tfusion_plugin.tracklets.tracklets import Tracklets
from tfusion_plugin.transit.traffic import Links, Traffic


@dataclass(frozen=True, eq=False)
class Graph:
    """T tracklets, sorted by start, in M tracks."""

    tracklets: Tracklets
    continuations: Edges
    links: Links
    """Between tracks, with the weight that each has in the fit."""
    rate: np.ndarray
    """[M]: the arrivals per unit of time around each track."""
    colocation: Potentials
    """Of all simultaneous tracklets in two cameras; NaN where the cameras' geometry is unknown."""
    exposure: Exposure
    settings: LinkerSettings

    @classmethod
    def from_links(
        cls,
        tracklets: Tracklets,
        continuations: Edges,
        links: Links,
        linker: Linker,
        settings: LinkerSettings,
        rate: np.ndarray | None = None,
    ) -> Self:
        """Add the candidates that need no appearance. A sample of tracks needs its `rate`."""
        if rate is None:
            traffic = Traffic.from_tracklets(tracklets)
            rate = traffic.estimate_arrival_rates(linker.transit.transits.scale, settings.transit)
        one_group, limit = np.zeros(len(tracklets)), settings.candidates.simultaneous_count
        pairs = find_overlaps(one_group, tracklets.start, tracklets.end, False, limit)
        first, second = pairs[:, np.not_equal(*tracklets.camera[pairs])]
        log_odds = linker.overlaps.score_positions(
            tracklets, first, second, settings.overlap.outlier_fraction
        )
        colocation = Potentials(first, second, log_odds)
        exposure = Exposure.from_tracklets(tracklets, settings.exposure)
        return cls(tracklets, continuations, links, rate, colocation, exposure, settings)

    @cached_property
    def traffic(self) -> Traffic:
        """The cameras and times of the M tracks."""
        return Traffic.from_tracklets(self.tracklets)

    @property
    def link_ends(self) -> np.ndarray:
        """[2, E]: the last tracklet of each link's source, and the first of its target."""
        tracks = self.tracklets.tracks
        return np.stack([tracks.last_item[self.links.source], tracks.first_item[self.links.target]])

    def build_prior(self, linker: Linker, track_count: int = 0) -> Prior:
        """Score the candidates. For a part of a site, give its `track_count`."""
        tracklets, (first, second, log_odds) = self.tracklets, self.colocation
        track_count = max(
            track_count, len(self.traffic), linker.transit.transits.track_counts.sum()
        )
        odds = linker.transit.compute_odds(
            self.traffic, self.rate, self.links, self.settings.transit
        )
        transits = Edges(self.link_ends[0], self.link_ends[1], odds)
        edges = self.continuations.concatenate(transits.take(transits.odds > 1 / len(self.traffic)))
        by_cameras = linker.simultaneous_log_odds[tracklets.camera[first], tracklets.camera[second]]
        potentials = Potentials(first, second, np.where(np.isnan(log_odds), by_cameras, log_odds))
        population_size = tracklets.weight.sum() * track_count / len(self.traffic)
        return Prior(
            tracklets, edges, potentials, self.exposure,
            linker.new_fraction, linker.overlap_fraction, linker.continuation_rates,
            population_size, self.settings.prior,
        )  # fmt: skip


def find_reliable_runs(
    tracklets: Tracklets, continuations: Edges, settings: LinkerSettings = DEFAULT_SETTINGS
) -> Partition:
    """Join the consecutive tracklets between which an id switch is very unlikely."""
    reliable = continuations.take(continuations.odds > settings.labels.run_odds)
    runs = Partition.from_edges(len(tracklets), reliable.source, reliable.target)
    return runs.split_by_key(tracklets.constraints.group)


def find_links(
    tracklets: Tracklets, vectors: np.ndarray, device: Device, settings: CandidateSettings
) -> Links:
    """Find each track's candidate successors, without those that are concurrent with it."""
    tracks = tracklets.tracks
    means = l2_normalize(sum_by_group(vectors, tracks.label, weight=tracklets.weight))
    source, target = find_successor_candidates(
        means, settings.windows, settings.successor_count, device
    )
    is_possible = count_concurrent_pairs(tracklets, tracks, source, target) == 0
    return Links(source[is_possible], target[is_possible], np.zeros(is_possible.sum()))
