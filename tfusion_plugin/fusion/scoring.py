"""Fused scores of embedded and time-aligned sightings, computed tile by tile."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tfusion_plugin.device import compute_inner_products
from tfusion_plugin.fusion.reliability import discount_similarity
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval.graph import compute_pair_products
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.topk import select_largest
from tfusion_plugin.transit.odds import MatchOdds, compute_squared_deficit

_COLUMNS = "camera", "time", "clock_weight", "reliability"


@dataclass(frozen=True, eq=False)
class EmbeddedSightings:
    """N sightings that are ready to be scored."""

    order: np.ndarray
    """Each one's row in its `Sightings`."""
    embedded: Tensor
    camera: np.ndarray
    """The model's camera index. Higher indices are cameras that the model was not fitted on."""
    time: np.ndarray
    """On the common axis, or NaN where time is not used."""
    clock_weight: np.ndarray
    """The probability that the time is correct."""
    reliability: np.ndarray
    """The weight of the appearance, from `ReliabilityModel`."""
    neutral_similarity: float = 0.0
    """That of the `ReliabilityModel`."""

    def __len__(self) -> int:
        return len(self.order)

    def take(self, rows: np.ndarray | slice) -> Self:
        """Select some rows."""
        names = "order", "embedded", *_COLUMNS
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    @classmethod
    def concatenate(cls, first: EmbeddedSightings, second: EmbeddedSightings) -> Self:
        """Concatenate two sets. The `order` of `second` continues after that of `first`."""
        arrays = {name: np.append(getattr(first, name), getattr(second, name)) for name in _COLUMNS}
        order = np.append(first.order, len(first) + second.order)
        embedded = torch.cat([first.embedded, second.embedded])
        return cls(order, embedded, **arrays, neutral_similarity=first.neutral_similarity)

    def argsort(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the indices that sort the `rows` by camera, clock weight and time."""
        return np.lexsort((self.time[rows], self.clock_weight[rows], self.camera[rows]))

    def sort(self) -> Self:
        """Return these sightings in the order that `compute_fused_scores` needs of a gallery."""
        rows = self.argsort()
        return self if (np.diff(rows) == 1).all() else self.take(rows)


def compute_fused_scores(
    query: EmbeddedSightings,
    gallery: EmbeddedSightings,
    within: MatchOdds,
    across: MatchOdds,
    offset: np.ndarray | float = 0,
) -> Scores:
    """Compute the log-odds of a match plus each query's `offset`: TFusion's Eq. 7 in logarithms.

    The `gallery` must be sorted. It is processed in runs of one camera and clock weight, along
    which a query's curve is constant. With the queries in order of time, the pairs within reach of
    a transit pattern form a narrow band, and only that band is looked up in the tables.
    """
    by_time = query.time.argsort()
    query, offset = query.take(by_time), np.broadcast_to(offset, len(query))[by_time]
    keys = np.stack([gallery.camera, gallery.clock_weight, np.isnan(gallery.time)])
    run_bounds = np.append(np.flatnonzero(np.diff(keys, prepend=-1).any(0)), len(gallery))
    coefficients = np.array([(*astuple(odds.curve), odds.floor) for odds in (across, within)])
    to_tensor = partial(torch.as_tensor, device=query.embedded.device)

    def fuse_run(block: Tensor, rows: slice, run: slice) -> None:
        """Turn the similarities `block` of some queries and one run into log-odds, in place."""
        camera, time = query.camera[rows], query.time[rows]
        run_camera, run_time = gallery.camera[run.start], gallery.time[run]
        same_camera = camera == run_camera
        weight = query.clock_weight[rows] * gallery.clock_weight[run.start]
        weight = weight * np.isfinite(time + run_time[0])
        slope, curvature, bias, floor = coefficients[same_camera.astype(int)].T
        floor = _apply_clock_weight(floor, weight)
        terms = np.array([slope, curvature, bias + floor + offset[rows]], np.float32)
        slope, curvature, bias = to_tensor(terms[..., None])
        deficit = compute_squared_deficit(block)
        torch.addcmul(bias, block, slope, out=block).addcmul_(deficit, curvature, value=-1)

        for odds, mask in ((within, same_camera), (across, ~same_camera)):
            limit = odds.max_delta
            in_reach = (time > run_time[0] - limit) & (time < run_time[-1] + limit)
            if not len(near := np.flatnonzero(mask & in_reach)):
                continue
            band = slice(*run_time.searchsorted(time[near[[0, -1]]] + [-limit, limit]))
            tables = odds.log_ratios[odds.route_index[camera[near], run_camera]]
            tables = _apply_clock_weight(tables, weight[near, None])
            tables -= floor[near, None]
            deltas = to_tensor(run_time[band]) - to_tensor(time[near, None])
            log_ratios = to_tensor(tables).gather(1, odds.axis.digitize_tensor(deltas))
            block[:, band].index_add_(0, to_tensor(near), log_ratios)

    def compute_tile(rows: slice, columns: slice) -> Tensor:
        tile = compute_inner_products(query.embedded[rows], gallery.embedded[columns]).float()
        if gallery.neutral_similarity:
            reliability = query.reliability[rows, None] * gallery.reliability[columns]
            tile = discount_similarity(
                tile, tile.new_tensor(reliability), gallery.neutral_similarity
            )
        for start, stop in pairwise(np.unique(run_bounds.clip(columns.start, columns.stop))):
            fuse_run(
                tile[:, start - columns.start : stop - columns.start], rows, slice(start, stop)
            )
        return tile

    return Scores(query.order, gallery.order, compute_tile)


def compute_pair_scores(
    sightings: EmbeddedSightings,
    first: np.ndarray,
    second: np.ndarray,
    within: MatchOdds,
    across: MatchOdds,
) -> np.ndarray:
    """Compute the log-odds [P] that the rows `first` [P] and `second` [P] show one person."""
    scores = compute_pair_products(sightings.embedded, sightings.embedded, first, second)
    reliability = sightings.reliability[first] * sightings.reliability[second]
    scores = discount_similarity(scores, reliability, sightings.neutral_similarity)
    a, b = sightings.camera[first], sightings.camera[second]
    deltas = sightings.time[second] - sightings.time[first]
    weight = sightings.clock_weight[first] * sightings.clock_weight[second]
    for odds, mask in ((within, a == b), (across, a != b)):
        scores[mask] = odds.curve.compute_log_odds(scores[mask])
        has_time = mask & np.isfinite(deltas)
        log_ratios = odds.get_log_ratios(a[has_time], b[has_time], deltas[has_time])
        scores[has_time] += _apply_clock_weight(log_ratios, weight[has_time])
    return scores


def apply_open_set_prior(
    scores: Scores, rows_per_person: float, params: FusionHyperparameters
) -> Scores:
    """Lower the log-odds by the probability that a query's person is not in the gallery.

    The odds of being present are Λ = `presence_prior_odds` · Σ odds / `rows_per_person`, summed
    over the query's best matches. Each of its probabilities is multiplied by Λ / (1 + Λ).
    """
    log_prior = np.log(params.presence_prior_odds / rows_per_person)

    def adjust_log_odds(log_odds: Tensor) -> Tensor:
        best = select_largest(log_odds, params.presence_match_count)[0]
        log_presence = best.logsumexp(1, keepdim=True) + log_prior
        # 1 / odds' = (1 + 1 / Λ) / odds + 1 / Λ
        difference = torch.sub(softplus(log_presence), log_odds, out=log_odds)
        return torch.sub(log_presence, softplus(difference), out=log_odds)

    return replace(scores, finish=adjust_log_odds, min_finish_columns=params.presence_match_count)


def _apply_clock_weight(log_ratio: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return log(w · ratio + 1 − w), where w is the probability that both times are correct."""
    if (weight == 1).all():
        return log_ratio
    return np.log(weight * np.exp(log_ratio) + (1 - weight)).astype(log_ratio.dtype)
