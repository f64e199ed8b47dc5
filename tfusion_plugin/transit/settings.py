"""Hyperparameters of the linker's transit model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TransitSettings:
    """Priors of the transit model, and the estimation of arrival rates."""

    weight_prior: float = 4.0
    """The weight, in links, of the prior on the mixture's weights."""
    site_prior: float = 20.0
    """The weight, in tracks, of the prior that half of a site's tracks have a successor."""
    camera_prior: float = 4.0
    """The weight, in tracks, with which a camera's fraction of such tracks shrinks to the
    site's."""
    recency_offset: float = 10.0
    """In tracks. Early returns are log-uniform in the number of tracks in between, plus this
    offset."""
    min_link_weight: float = 0.002
    """Links with a lower probability are not counted, which saves time."""
    max_linked_fraction: float = 0.9
    """The maximum fraction of a camera's tracks with a successor, since trackers miss people."""
    rate_neighbour_count: int = 8
    """The arrivals on each side from which a rate is estimated. Eight give an error of a
    quarter."""
    max_wait_factor: float = 30.0
    """An interarrival time is capped at this many local upper quartiles, to exclude nights."""


DEFAULT_TRANSIT = TransitSettings()
