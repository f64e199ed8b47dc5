"""Accuracy on corrupted queries, and how well a network's variance predicts its errors."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu
from torch.nn.functional import normalize

from tfusion_plugin.device import Device
from tfusion_plugin.model import FusionModel
from tfusion_plugin.retrieval.metrics import evaluate
from tfusion_plugin.retrieval.visual import build_visual_scores
from tfusion_plugin.sightings import Sightings


def evaluate_queries(
    query: Sightings,
    gallery: Sightings,
    metric: str,
    is_normalized: bool = False,
    device: Device = "auto",
) -> dict[str, float]:
    """Evaluate `query` against `gallery` by appearance alone.

    Args:
        query: Labelled queries.
        gallery: The labelled gallery.
        metric: "cosine" or "euclidean".
        is_normalized: Whether features are L2-normalized before the distances are computed.
        device: The device for the distances.

    Returns:
        `rank-1` and `mAP` in percent. If `query` has a variance, also its mean as `variance`, and
        as `AUROC` how well it separates incorrect first matches from correct ones, if both occur.
    """
    query_features, gallery_features = (
        query.get_feature_tensor(device),
        gallery.get_feature_tensor(device),
    )
    if is_normalized:
        query_features, gallery_features = normalize(query_features), normalize(gallery_features)
    metrics = evaluate(
        build_visual_scores(query_features, gallery_features, metric), query, gallery
    )
    results = {"rank-1": metrics.rank1, "mAP": metrics.mAP}
    if (variance := query.compute_uncertainty()) is not None:
        incorrect_variance, correct_variance = (
            variance[metrics.rank1_hits == 0],
            variance[metrics.rank1_hits == 1],
        )
        results["variance"] = float(variance.mean())
        if pair_count := len(incorrect_variance) * len(correct_variance):
            results["AUROC"] = float(
                mannwhitneyu(incorrect_variance, correct_variance).statistic / pair_count
            )
    return results


def corrupt_half(clean: Sightings, corrupted: list[Sightings], seed: int) -> Sightings:
    """Replace a random half of the rows of `clean`, each by the same row of one of `corrupted`."""
    rng, rows = np.random.default_rng(seed), np.arange(len(clean))
    version = rng.integers(1, len(corrupted) + 1, len(rows)) * (rng.permutation(rows) % 2)
    return Sightings.concatenate([clean, *corrupted]).take(version * len(rows) + rows)


def measure_variance_gain(
    train: Sightings, queries: dict[str, Sightings], gallery: Sightings, device: Device = "auto"
) -> list[dict[str, Any]]:
    """Fit on `train`, and tabulate each query set's fused mAP without and with the variance."""
    model = FusionModel.fit(train, device=device)
    plain_index, variance_index = model.index(replace(gallery, variance=None)), model.index(gallery)
    table_rows = []
    for name, query in queries.items():
        scores_by_mode = {
            "without": plain_index.scores(replace(query, variance=None)),
            "with": variance_index.scores(query),
        }
        row: dict[str, Any] = {"queries": name}
        for mode, scores in scores_by_mode.items():
            row[f"fused mAP {mode} variance"] = evaluate(scores, query, gallery).mAP
        table_rows.append(row)
    return table_rows
