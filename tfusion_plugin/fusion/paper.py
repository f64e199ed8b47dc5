"""TFusion as published: counted patterns (section 4.3) and the fusion rule of Eq. 11."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import torch
from scipy.fft import irfft, next_fast_len, rfft
from torch import Tensor
from torch.nn.functional import normalize

from tfusion_plugin.appearance.pairs import find_neighbours
from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.errors import InputError
from tfusion_plugin.fusion.method import Method
from tfusion_plugin.labels import encode_clocks, encode_labels, lookup_clocks
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.settings import FusionSettings
from tfusion_plugin.sightings import Sightings

TICKS_PER_WINDOW = 100
"""Times are rounded to ticks, which are frames under the default window."""
MAX_TABLE_CELLS = 2**23
"""Ticks are longer where the table of patterns would exceed this size."""


@dataclass(frozen=True, eq=False)
class PaperFusion:
    """Eq. 11 for one site. Its scores give a ranking, and are not probabilities."""

    alpha: float
    beta: float
    cameras: np.ndarray
    clocks: np.ndarray
    """[K, 2]: the camera and recording of each clock."""
    offsets: np.ndarray
    """[K]: what to add to a clock's timestamps to put its camera's recordings end to end."""
    tick: float
    match_fraction: np.ndarray
    """[C, C, deltas]: the fraction of predicted matches among the pairs in a delta's window."""
    overall_match_fraction: float
    """The fraction of predicted matches among all pairs."""

    @classmethod
    def fit(
        cls, train: Sightings, settings: FusionSettings, device: torch.device, seed: int
    ) -> Self:
        """Count the patterns of section 4.3 over all ordered pairs of sightings with a time.

        Nothing is sampled, so the `seed` has no effect.
        """
        train = train.take(~np.isnan(train.get_timestamps()))
        cameras, camera = np.unique(train.camera, return_inverse=True)
        if len(cameras) < 2:
            raise InputError(
                f"fusion.method paper needs two cameras or more, got {len(cameras)}. "
                "Use fusion.method calibrated."
            )
        clocks, clock = encode_clocks(train)
        offsets = _concatenate_recordings(train.get_timestamps(), clock, clocks[:, 0])
        time = train.get_timestamps() + offsets[clock]
        min_tick = 2 * time.max() * len(cameras) ** 2 / MAX_TABLE_CELLS
        if min_tick > settings.window:
            raise InputError(
                f"fusion.window {settings.window:g} is too narrow for times that span "
                f"{time.max():g}. Raise it to {min_tick:.3g} or more, or check for a wrong time."
            )
        radius = int(min(TICKS_PER_WINDOW, settings.window / max(min_tick, 1e-300)))
        tick = settings.window / radius
        ticks = np.round(time / tick).astype(int)
        first, second = _predict_matches(train, camera, settings.top, device)
        fraction = _compute_match_fractions(camera, ticks, first, second, radius)
        overall = len(first) / (len(train) * (len(train) - 1))
        return cls(settings.alpha, settings.beta, cameras, clocks, offsets, tick, fraction, overall)

    def index(self, gallery: Sightings, device: torch.device) -> PaperIndex:
        """Prepare a `gallery` for queries."""
        return PaperIndex(self, self.encode_sightings(gallery, device))

    def encode_sightings(
        self, sightings: Sightings, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return unit features, camera indices and ticks. The tick of an unknown clock is NaN."""
        clocks, clock = encode_clocks(sightings)
        offsets = np.append(self.offsets, np.nan)[lookup_clocks(self.clocks, clocks)]
        ticks = np.round((sightings.get_timestamps() + offsets[clock]) / self.tick)
        camera = encode_labels(self.cameras, sightings.camera).clip(0)
        to_tensor = partial(torch.as_tensor, device=device)
        return normalize(to_tensor(sightings.features)), to_tensor(camera), to_tensor(ticks)

    def compute_pattern_ratios(self) -> np.ndarray:
        """Compute Eq. 11's factor ((1 − α) M₂ − β M₃) / Pr(Δ, cᵢ, cⱼ), shape [C, C, deltas]."""
        m2_ratio = self.match_fraction / self.overall_match_fraction
        m3_ratio = (1 - self.match_fraction) / max(1 - self.overall_match_fraction, 1e-12)
        return (1 - self.alpha) * m2_ratio - self.beta * m3_ratio


@dataclass(frozen=True, eq=False)
class PaperIndex:
    """A gallery that is prepared for Eq. 11."""

    fusion: PaperFusion
    gallery: tuple[Tensor, Tensor, Tensor]

    def scores(self, query: Sightings, use_time: bool = True) -> Scores:
        """Evaluate Eq. 11. Where a time is unknown, the pattern ratio is 1."""
        fusion = self.fusion
        g, g_camera, g_ticks = self.gallery
        q, q_camera, q_ticks = fusion.encode_sightings(query, g.device)
        ratios = torch.from_numpy(fusion.compute_pattern_ratios()).to(q)
        max_delta, (q_stride, g_stride, _) = ratios.shape[2] // 2, ratios.stride()
        q_start, g_start = q_camera * q_stride + max_delta, g_camera * g_stride
        q_unknown, g_unknown = q_ticks.isnan(), g_ticks.isnan()
        q_ticks, g_ticks = q_ticks.nan_to_num().long(), g_ticks.nan_to_num().long()

        def compute_tile(rows: slice, columns: slice) -> Tensor:
            m1 = compute_inner_products(q[rows], g[columns])  # Eq. 3
            m1 += fusion.alpha / (1 - fusion.alpha - fusion.beta)
            if not use_time:
                return m1
            delta = (g_ticks[columns] - q_ticks[rows, None]).clamp_(-max_delta, max_delta)
            flat_index = delta.add_(q_start[rows, None]).add_(g_start[columns])
            ratio = ratios.view(-1).index_select(0, flat_index.view(-1)).view_as(m1)
            ratio[q_unknown[rows]], ratio[:, g_unknown[columns]] = 1, 1
            return m1.mul_(ratio)

        return Scores.in_order(len(q), len(g), compute_tile)

    def reranked(self, query: Sightings) -> Scores:
        """Raise InputError, because the neighbour graph is weighted by probabilities."""
        raise InputError(
            "Re-ranking needs probabilities, which method='paper' does not give. "
            "Refit the model with fusion.method calibrated."
        )


def _concatenate_recordings(
    timestamps: np.ndarray, clock: np.ndarray, camera_of_clock: np.ndarray
) -> np.ndarray:
    """Compute offsets [K] that start each camera at 0, and each recording after its predecessor."""
    origin = timestamps.min()
    offsets = np.full(len(camera_of_clock), -origin)
    for later in np.flatnonzero(camera_of_clock[1:] == camera_of_clock[:-1]) + 1:
        end = timestamps[clock == later - 1].max()
        has_restarted = timestamps[clock == later].min() < end
        offsets[later] = offsets[later - 1] + (end - origin if has_restarted else 0)
    return offsets


def _predict_matches(
    train: Sightings, camera: np.ndarray, top: int, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs Sᵢ ⊩ Sⱼ: each image with its `top` nearest neighbours in other cameras."""
    order = camera.argsort(kind="stable")
    features = normalize(torch.as_tensor(train.features[order], device=device))
    scores, indices = find_neighbours(features, camera[order], features, camera[order], top)
    row, rank = np.nonzero(np.isfinite(scores))
    return order[row], order[indices[row, rank]]


def _compute_match_fractions(
    camera: np.ndarray, ticks: np.ndarray, first: np.ndarray, second: np.ndarray, radius: int
) -> np.ndarray:
    """Divide the matches by all pairs, for each two cameras and time delta ± `radius` ticks.

    The result has the shape [C, C, deltas], and is 0 at both ends of the last axis.
    """
    camera_count, max_delta = camera.max() + 1, ticks.max() + radius + 1
    size = next_fast_len(2 * max_delta + 1, real=True)
    window = rfft(np.bincount(np.arange(-radius, radius + 1) + max_delta, minlength=size))
    traffic = rfft([np.bincount(ticks[camera == c], minlength=size) for c in range(camera_count)])
    deltas = (ticks[second] - ticks[first]) % size
    route = camera[first] * camera_count + camera[second]
    fraction = np.zeros((camera_count, camera_count, 2 * max_delta + 1), np.float32)
    for a, b in product(range(camera_count), repeat=2):
        matches = rfft(np.bincount(deltas[route == a * camera_count + b], minlength=size))
        # The deltas of all pairs are the cross-correlation of the two cameras' time histograms.
        counts = irfft(np.stack([matches, traffic[a].conj() * traffic[b]]) * window, size).round()
        fraction[a, b] = (counts[0] / counts[1].clip(1))[: 2 * max_delta + 1]
    return fraction


METHOD = Method(
    PaperFusion,
    PaperFusion.fit,
    {
        "alpha": "alpha",
        "beta": "beta",
        "cameras": "cameras",
        "clocks": "clocks",
        "offsets": "offsets",
        "tick": "tick",
        "matched_share": "match_fraction",
        "overall_share": "overall_match_fraction",
    },
)
