"""Fusion with fixed constants, and a grid search for the best ones that uses the test labels.

It is the reference for the default, which reads no label. It is dense, so sites must be small.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch.nn.functional import normalize

from tfusion_plugin import Sightings, evaluate

MATCH_NEIGHBOUR_COUNTS = (1, 3, 10, 30)
"""Mutual nearest neighbours that count as matches."""
BINS_PER_TRANSIT = (0.5, 2, 8, 32)
FLOORS = (0.01, 0.1, 0.5)
SLOPES = (10, 20, 40)
RERANK_NEIGHBOUR_COUNTS = (2, 5, 10, 20, 60)
HALF_BIN_COUNT = 400
"""On each side of zero; all longer time deltas share the last."""


@dataclass(frozen=True)
class Split:
    """One split with centred features, and times on one axis."""

    sightings: Sightings
    x: torch.Tensor
    camera: torch.Tensor
    time: torch.Tensor


def search_best_constants(
    parts: list[Sightings], times: list[np.ndarray], transit: float
) -> tuple[float, float]:
    """Return the best fused and re-ranked test mAP over the grid of constants."""
    camera_count = max(int(part.camera.max()) for part in parts) + 1
    normalized, camera = normalize(torch.tensor(parts[0].features)), torch.tensor(parts[0].camera)
    centres = torch.zeros(camera_count, normalized.shape[1]).index_add(0, camera, normalized)
    centres /= camera.bincount(minlength=camera_count)[:, None] + 10
    train, query, gallery = (
        Split(
            part,
            normalize(normalize(torch.tensor(part.features)) - centres[part.camera]),
            torch.tensor(part.camera),
            torch.tensor(time).nan_to_num(),
        )
        for part, time in zip(parts, times, strict=True)
    )

    def compute_map(scores: torch.Tensor) -> float:
        return evaluate(scores, query.sightings, gallery.sightings).mAP

    def compute_log_ratios(
        a: Split, b: Split, ratio: torch.Tensor, width: float, floor: float
    ) -> torch.Tensor:
        return (floor + (1 - floor) * ratio).log()[_find_cells(a, b, width, camera_count)]

    cosine, best = query.x @ gallery.x.T, (0.0, torch.empty(0), 0.0, 0.0, 0)
    for width in transit / np.array(BINS_PER_TRANSIT):
        cells = _find_cells(train, train, width, camera_count)
        background = _estimate_density(cells.flatten(), camera_count)
        for k in MATCH_NEIGHBOUR_COUNTS:
            ratio = _estimate_density(cells[_predict_matches(train, k)], camera_count) / (
                background + 1e-3 * background.mean()
            )
            for floor in FLOORS:
                log_ratios = compute_log_ratios(query, gallery, ratio, width, floor)
                trials = [
                    (compute_map(s * cosine + log_ratios), ratio, width, floor, s) for s in SLOPES
                ]
                best = max(best, *trials, key=lambda entry: entry[0])

    fused, ratio, width, floor, slope = best
    test = Split(
        query.sightings,
        *(torch.cat([getattr(s, n) for s in (query, gallery)]) for n in ("x", "camera", "time")),
    )
    graph = slope * test.x @ test.x.T + compute_log_ratios(test, test, ratio, width, floor)
    log_ratios, reranked = compute_log_ratios(query, gallery, ratio, width, floor), fused
    for k in RERANK_NEIGHBOUR_COUNTS:
        x = normalize(_find_mutual_neighbours(graph, k).fill_diagonal_(True).float() @ test.x)
        reranked = max(
            reranked,
            compute_map(slope * x[: len(log_ratios)] @ x[len(log_ratios) :].T + log_ratios),
        )
    return fused, reranked


def _find_cells(a: Split, b: Split, width: float, camera_count: int) -> torch.Tensor:
    delta_bin = ((b.time - a.time[:, None]) / width).round().clamp(
        -HALF_BIN_COUNT, HALF_BIN_COUNT
    ).long() + HALF_BIN_COUNT
    return (a.camera[:, None] * camera_count + b.camera) * (2 * HALF_BIN_COUNT + 1) + delta_bin


def _estimate_density(cells: torch.Tensor, camera_count: int) -> torch.Tensor:
    counts = np.bincount(cells, minlength=camera_count**2 * (2 * HALF_BIN_COUNT + 1)).reshape(
        camera_count**2, -1
    )
    counts = (counts / counts.sum()).astype(np.float32)
    inner = counts[:, 1:-1]
    inner[:] = sum(w * gaussian_filter1d(inner, s) for w, s in ((0.7, 1.5), (0.3, 8)))
    return torch.from_numpy(counts).flatten()


def _find_mutual_neighbours(scores: torch.Tensor, k: int) -> torch.Tensor:
    is_neighbour = scores >= scores.topk(min(k, len(scores))).values[:, -1:]
    return is_neighbour & is_neighbour.T


def _predict_matches(train: Split, k: int) -> torch.Tensor:
    cosine, same_camera = (
        (train.x @ train.x.T).fill_diagonal_(-9),
        train.camera[:, None] == train.camera,
    )
    masks = [
        _find_mutual_neighbours(cosine.masked_fill(~is_allowed, -9), k) & is_allowed
        for is_allowed in (same_camera, ~same_camera)
    ]
    return (masks[0] | masks[1]).fill_diagonal_(False)
