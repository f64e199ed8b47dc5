"""The odds that one track follows another, from their cameras and times."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tfusion_plugin.transit import axis
from tfusion_plugin.transit.histograms import COMPONENT_COUNT, Histograms
from tfusion_plugin.transit.settings import TransitSettings
from tfusion_plugin.transit.traffic import Links, Traffic

PRIOR_WEIGHTS = np.append(np.full(3 * COMPONENT_COUNT, 1 / 3), [1, 1]) / (COMPONENT_COUNT + 2)


@dataclass(frozen=True, eq=False)
class TransitModel:
    """A mixture of densities over the next camera and the time until then.

    Between distant cameras, the time from exit to entry is regular. Where views overlap, it depends
    on how long someone stays, and the time between two entries or two exits says more.
    """

    transits: Histograms
    """From exit to entry."""
    entries: Histograms
    exits: Histograms
    weights: np.ndarray
    """The mixture weights of the three histograms' components, an early return and any return."""
    link_counts: np.ndarray
    """[2, C]: how many of a camera's tracks have a successor, and how many a predecessor."""

    @classmethod
    def from_prior(cls, traffic: Traffic, camera_count: int, scale: float) -> Self:
        """Create the model of a site without links, on an axis of this `scale`."""
        links = Links(np.empty(0, int), np.empty(0, int), np.empty(0))
        empty = Histograms.count_links(traffic, links, np.empty(0), camera_count, scale)
        return cls(empty, empty, empty, PRIOR_WEIGHTS, np.zeros((2, camera_count)))

    @property
    def timed_fraction(self) -> float:
        """The fraction of the links that follow a pattern of time deltas."""
        return float(self.weights[:-2].sum())

    def fit(
        self, traffic: Traffic, rate: np.ndarray, links: Links, settings: TransitSettings
    ) -> Self:
        """Take a step of EM from weighted `links`, given each track's arrival `rate` [M]."""
        links = Links(*(column[links.weight > settings.min_link_weight] for column in links))
        camera_count, scale = self.link_counts.shape[1], self.transits.scale
        transits, entries, exits = (
            Histograms.count_links(traffic, links, delta, camera_count, scale)
            for delta in traffic.compute_deltas(links.source, links.target)
        )
        counts = [np.bincount(traffic.camera[end], links.weight, camera_count) for end in links[:2]]
        model = type(self)(transits, entries, exits, self.weights, np.stack(counts))
        ratios, weights = model._compute_ratios(traffic, rate, links, settings), self.weights
        for _ in range(4):
            weights = weights * (links.weight / (ratios @ weights) @ ratios)
            weights += settings.weight_prior * PRIOR_WEIGHTS
            weights /= weights.sum()
        return replace(model, weights=weights)

    def compute_odds(
        self, traffic: Traffic, rate: np.ndarray, links: Links, settings: TransitSettings
    ) -> np.ndarray:
        """Compute the odds [E] of each link, against one track's ending and another's beginning.

        Each link's own `weight` in the fit is subtracted from the counts (leave-one-out).
        """
        track_counts = self.transits.track_counts
        site_fraction = self.link_counts[0].sum() + settings.site_prior / 2
        site_fraction /= track_counts.sum() + settings.site_prior
        has_successor, has_predecessor = (
            ((count[camera] - links.weight).clip(0) + settings.camera_prior * site_fraction)
            / (track_counts[camera] + settings.camera_prior)
            for count, camera in zip(self.link_counts, traffic.camera[[*links[:2]]], strict=True)
        )
        ratio = self._compute_ratios(traffic, rate, links, settings) @ self.weights
        end_probability, start_probability = (
            1 - p.clip(max=settings.max_linked_fraction) for p in (has_successor, has_predecessor)
        )
        return ratio * has_successor / (end_probability * start_probability)

    def _compute_ratios(
        self, traffic: Traffic, rate: np.ndarray, links: Links, settings: TransitSettings
    ) -> np.ndarray:
        """Compute each component's probability [E, K] of the target, among all arrivals."""
        source, target, fit_weight = links
        cameras, deltas = traffic.camera[[source, target]], traffic.compute_deltas(source, target)
        ratios = []
        for histograms, delta in zip(
            (self.transits, self.entries, self.exits), deltas, strict=True
        ):
            arrivals = rate[target] * axis.compute_bin_durations(delta, histograms.scale)
            arrivals[np.isnan(delta)] = np.inf
            probabilities = histograms.compute_probabilities(
                cameras[0], cameras[1], delta, fit_weight
            )
            ratios.append(probabilities / arrivals[:, None])
        track_count = max(len(traffic), self.transits.track_counts.sum())
        early = (deltas[0] >= 0) / (target - source + settings.recency_offset)
        early /= np.log1p(track_count / settings.recency_offset)
        return np.column_stack([*ratios, early, np.full(len(early), 2 / (track_count + 1))])
