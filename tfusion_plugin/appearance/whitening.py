"""Centring and whitening that hold for any number of people, from one up."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from tfusion_plugin.appearance.separation import Separation
from tfusion_plugin.arrays import l2_normalize, sum_by_group
from tfusion_plugin.partition import Partition
from tfusion_plugin.tracklets.tracklets import Tracklets


@dataclass(frozen=True)
class WhiteningSettings:
    """Hyperparameters of centring and whitening."""

    camera_variance: float = 0.05
    """The prior variance of a camera's shift, as a fraction of that between two people's tracks."""
    one_person_scatter: float = 2.0
    """The scatter along an axis, in people, that is not damped, since one person may cause it."""
    ridge: float = 2.0
    """In people. An axis with this much further scatter is damped by about a third."""
    max_axis_count: int = 256
    """The maximum number of damped axes. Further ones hold too little scatter to matter."""


@dataclass(frozen=True, eq=False)
class Whitening:
    """Removes each camera's lighting from features, and damps the variation common to many."""

    centres: np.ndarray
    """[C, D]."""
    axes: np.ndarray
    """[R, D], orthogonal. The squared length of each is the fraction removed along it."""

    @classmethod
    def fit_centres(
        cls,
        tracklets: Tracklets,
        people: Partition,
        separation: Separation,
        camera_count: int,
        match_fraction: float,
        settings: WhiteningSettings,
    ) -> Self:
        """Estimate the centres in the random-effects model feature = camera + person + noise.

        Args:
            tracklets: T tracklets.
            people: Their clusters.
            separation: Gives the variances of the person and of the noise.
            camera_count: C, which may include cameras without tracklets.
            match_fraction: The probability that two of the clusters are one person.
            settings: The hyperparameters.
        """
        features, weight = tracklets.features.astype(np.float32), tracklets.weight
        correlation, size = separation.correlation, np.bincount(people.label, weight)
        shrinkage = 1 / (size + (1 - correlation) / correlation)
        fraction = size * shrinkage / (size @ shrinkage)
        site_mean = (weight * (fraction / size)[people.label]).astype(np.float32) @ features
        features -= site_mean

        counts = csr_array((weight, (tracklets.camera, people.label)), (camera_count, len(people)))
        explained, camera_size = counts * shrinkage, counts.sum(1)
        noise_variance = 1 - correlation + correlation * match_fraction * camera_size
        ridge = noise_variance / settings.camera_variance
        system = np.diag(camera_size + ridge) - (explained @ counts.T).toarray()
        residual = sum_by_group(features, tracklets.camera, None, weight, camera_count)
        residual = residual - explained @ sum_by_group(features, people.label, weight=weight)
        centres = site_mean + np.linalg.solve(system, residual)

        # The mean of K people contains 1/K of their own variance. Leaving that much in the
        # features keeps the cosine of two people at 0, and that of one person at `correlation`.
        variance = (
            correlation * separation.negative_distance * max(fraction @ fraction, match_fraction)
        )
        centres -= site_mean * min(np.sqrt(variance / (site_mean @ site_mean + 1e-12)), 1)
        return cls(centres.astype(np.float32), np.empty((0, len(site_mean)), np.float32))

    def fit_axes(
        self,
        tracklets: Tracklets,
        people: Partition,
        matches: np.ndarray,
        settings: WhiteningSettings,
    ) -> Self:
        """Whiten the scatter of the `people`, who count once each, and of the `matches` [2, E].

        Scatter in which every track counted would remove the directions of frequent visitors.
        """
        centred = l2_normalize(tracklets.features - self.centres[tracklets.camera])
        fraction = tracklets.weight / np.bincount(people.label, tracklets.weight)[people.label]
        differences = (centred[matches[0]] - centred[matches[1]]) * np.float32(0.5)
        rows = np.vstack([centred * np.sqrt(fraction[:, None], dtype=np.float32), differences])
        if len(rows) < rows.shape[1]:
            scatter, mixtures = np.linalg.eigh(rows @ rows.T)
            axes = l2_normalize(mixtures.T @ rows)
        else:
            scatter, columns = np.linalg.eigh(rows.T @ rows)
            axes = columns.T
        excess = scatter - settings.one_person_scatter
        selected = np.argsort(-scatter)[: min((excess > 0).sum(), settings.max_axis_count)]
        removed = 1 - np.sqrt(settings.ridge / (excess[selected] + settings.ridge))
        return replace(self, axes=axes[selected] * np.sqrt(removed)[:, None])

    def transform(self, features: np.ndarray, camera: np.ndarray) -> np.ndarray:
        """Map unit `features` [T, D] of these cameras [T] to whitened unit vectors."""
        centred = features - self.centres[camera]
        return l2_normalize(centred - centred @ self.axes.T @ self.axes)
