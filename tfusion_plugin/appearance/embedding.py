"""The embedding that removes a site's camera bias, pose variation and hubness from features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval.scores import split_into_slices

BATCH_SIZE = 2048
MAX_SAMPLE_SIZE = 8000
"""Rows from which a covariance is estimated."""
PROBE_COUNT = 128
"""Rows whose repeated images are counted."""
HUBNESS_EXPONENT = 0.25
"""A similarity is divided by the geometric mean of its two vectors' standard deviations. Stored
models are calibrated for this value."""


@dataclass(frozen=True, eq=False)
class CameraFeatures:
    """A network's features [N, D], each row's camera index [N], and the device to embed them on."""

    values: np.ndarray
    camera: np.ndarray
    device: torch.device

    def take(self, rows: np.ndarray) -> Self:
        """Select some rows."""
        return replace(self, values=self.values[rows], camera=self.camera[rows])


@dataclass(frozen=True, eq=False)
class Embedding:
    """Three steps from a feature to a vector whose inner products are the site's similarity.

    1. Subtract the centre of the camera.
    2. Within-class whitening: shrink the directions in which one person's images differ.
    3. Hubness correction: shorten vectors in directions where many people are similar.
    """

    centres: np.ndarray
    """[C + 1, D]. The last is the centre of every unknown camera."""
    nuisance_axes: np.ndarray
    """[R, D], orthogonal. The squared length of each is the fraction removed along it."""
    hubness_axes: np.ndarray
    """[R, D]. A unit vector x has the hubness `hubness_floor` + ‖hubness_axes · x‖², of mean 1."""
    hubness_floor: float

    @classmethod
    def fit_centres(cls, features: CameraFeatures, repeat_count: float) -> Self:
        """Estimate each camera's mean, shrunk towards the site's mean by its sampling variance.

        `repeat_count` rows count as one independent observation.
        """
        values, camera = features.values, features.camera
        counts = np.bincount(camera)[:, None]
        sums = torch.zeros(len(counts), values.shape[1], dtype=torch.float64)
        for batch in split_into_slices(len(values), BATCH_SIZE):
            normalized = normalize(torch.from_numpy(values[batch]))
            sums.index_add_(0, torch.from_numpy(camera[batch]), normalized.double())
        site_mean = sums.numpy().sum(0) / len(values)
        shift = sums.numpy() / counts.clip(1) - site_mean
        noise = max(1 - site_mean @ site_mean, 1e-6) * repeat_count
        total_variance = np.average((shift**2).sum(1), weights=counts[:, 0])
        camera_variance = max(total_variance - noise / counts.mean(), 0)
        site_mean *= max(1 - noise / len(values) / (site_mean @ site_mean + 1e-12), 0)
        shift = shift * camera_variance / (camera_variance + noise / counts.clip(1))
        centres = np.vstack([site_mean + shift, site_mean])
        no_axes = np.empty((0, len(site_mean)), np.float32)
        return cls(centres.astype(np.float32), no_axes, no_axes, 1)

    def add_cameras(self, features: CameraFeatures, repeat_count: float) -> Self:
        """Append centres for the cameras of `features` that have none yet."""
        new_centres = self.fit_centres(features, repeat_count).centres[len(self.centres) - 1 :]
        return replace(self, centres=np.vstack([self.centres[:-1], new_centres]))

    def fit_whitening(
        self, features: CameraFeatures, matches: np.ndarray, params: FusionHyperparameters
    ) -> Self:
        """Whiten the significant axes of the differences between the row pairs `matches` [2, M]."""
        matches = matches[:, :: matches.shape[1] // MAX_SAMPLE_SIZE + 1]
        first, second = (self.transform(features, rows) for rows in matches)
        variance, axes, noise_limit = _find_significant_axes(
            first - second, len(np.unique(matches)) / 2, params.max_axis_count
        )
        removed_fraction = 1 - (noise_limit / variance).sqrt()
        return replace(self, nuisance_axes=(axes * removed_fraction.sqrt()[:, None]).cpu().numpy())

    def fit_hubness(
        self,
        features: CameraFeatures,
        rows: np.ndarray,
        repeat_count: float,
        params: FusionHyperparameters,
        weight: float = 1,
    ) -> Self:
        """Estimate hubness as the variance of a vector's similarity to the `rows` of `features`.

        The new estimate is mixed with the current one, which gets 1 − `weight`.
        """
        uncorrected = replace(self, hubness_axes=self.hubness_axes[:0], hubness_floor=1)
        sample = uncorrected.transform(features, rows[:: len(rows) // MAX_SAMPLE_SIZE + 1])
        variance, axes, noise_limit = _find_significant_axes(
            sample, len(rows) / repeat_count, params.max_axis_count
        )
        excess, isotropic_variance = variance - noise_limit, 1 / sample.shape[1]
        mean = float(excess @ variance) + isotropic_variance
        new_axes = (axes * (weight * excess / mean).sqrt()[:, None]).cpu().numpy()
        all_axes = np.vstack([new_axes, self.hubness_axes * np.float32((1 - weight) ** 0.5)])
        principal = np.linalg.eigh(all_axes @ all_axes.T)[1][:, -params.max_axis_count :]
        floor = weight * isotropic_variance / mean + (1 - weight) * self.hubness_floor
        return replace(self, hubness_axes=principal.T @ all_axes, hubness_floor=float(floor))

    def transform(self, features: CameraFeatures, rows: np.ndarray) -> Tensor:
        """Embed the `rows` [M] of `features` as vectors [M, D]."""
        values, camera, device = features.values, features.camera, features.device
        centres, nuisance_axes, hubness_axes = (
            torch.as_tensor(array, device=device)
            for array in (self.centres, self.nuisance_axes, self.hubness_axes)
        )
        embedded = torch.empty(len(rows), values.shape[1], device=device)
        for batch in split_into_slices(len(rows), BATCH_SIZE):
            x = torch.from_numpy(values.take(rows[batch], axis=0)).to(device)
            centre = torch.as_tensor(camera[rows[batch]].clip(max=len(centres) - 1), device=device)
            x.div_(_compute_norms(x)).sub_(centres.index_select(0, centre))
            x.addmm_(compute_inner_products(x, nuisance_axes), nuisance_axes, alpha=-1)
            norm = _compute_norms(x)
            projection = _compute_norms(compute_inner_products(x, hubness_axes)) / norm
            hubness = self.hubness_floor + projection**2
            torch.mul(x, hubness**-HUBNESS_EXPONENT / norm, out=embedded[batch])
        return embedded


def estimate_repeat_count(
    features: CameraFeatures, order: np.ndarray, params: FusionHyperparameters
) -> float:
    """Estimate how many rows are worth one independent row, as a tracklet has many similar images.

    The rows are sampled evenly along `order` [N].
    """
    sample = order[:: len(order) // MAX_SAMPLE_SIZE + 1]
    vectors = Embedding.fit_centres(features.take(sample), 1).transform(features, sample)
    probes = list(range(0, len(vectors), len(vectors) // PROBE_COUNT + 1))
    cosines = (vectors[probes] @ vectors.T).cpu().numpy()
    cosines[np.arange(len(probes)), probes] = 0
    cosines *= cosines > params.repeat_threshold * cosines.std()
    # Similar people are as frequent in other cameras, but a tracklet's images are not.
    same_camera = features.camera[sample[probes], None] == features.camera[sample]
    background = cosines[~same_camera].sum() * same_camera.sum() / max((~same_camera).sum(), 1)
    return 1 + max(float(cosines[same_camera].sum() - background) / len(probes), 0)


def _compute_norms(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1, keepdim=True) + 1e-12


def _find_significant_axes(
    vectors: Tensor, effective_count: float, max_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the principal variances [R] and axes [R, D] above sampling noise, and that limit."""
    variance, axes = torch.linalg.eigh(vectors.T @ vectors / max(len(vectors), 1))
    # The upper edge of the Marchenko-Pastur distribution for `effective_count` samples.
    limit = variance.mean() * (1 + (len(variance) / max(effective_count, 1)) ** 0.5) ** 2 + 1e-12
    count = min(int((variance > limit).sum()), max_count)
    return variance.flip(0)[:count], axes.T.flip(0)[:count], limit
