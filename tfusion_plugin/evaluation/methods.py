"""Evaluating every enabled ranking method on the same queries and gallery."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import normalize

from tfusion_plugin.device import Device, choose_device
from tfusion_plugin.fusion.paper import PaperFusion
from tfusion_plugin.model import FusionModel
from tfusion_plugin.retrieval.k_reciprocal import compute_k_reciprocal_scores
from tfusion_plugin.retrieval.metrics import Metrics, check_labels, evaluate
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.visual import build_visual_scores
from tfusion_plugin.settings import EvaluationSettings, FusionSettings
from tfusion_plugin.sightings import Sightings


@dataclass(frozen=True)
class Comparison:
    """The results of each ranking method, ordered from `visual` to the most refined.

    Attributes:
        rows: Each method's metrics, by its name.
        scores: Each method's query-by-gallery scores, by its name.
        model: The fusion model, or None if fusion is disabled.
    """

    rows: dict[str, Metrics]
    scores: dict[str, Scores]
    model: FusionModel | None

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics as the JSON object that `results.json` holds for one target."""
        visual = self.rows["visual"]
        return {
            "queries": visual.queries,
            "skipped_queries": visual.skipped_queries,
            "rows": {name: metrics.as_dict() for name, metrics in self.rows.items()},
        }


def compare_methods(
    sightings: Sightings,
    settings: EvaluationSettings,
    model: FusionModel | None = None,
    *,
    device: Device = "auto",
    seed: int = 0,
) -> Comparison:
    """Evaluate the query split against the gallery split with each enabled method.

    Args:
        sightings: Rows with `split`, and with `person` in the query and gallery splits.
        settings: The enabled methods, the distance metric and the CMC ranks.
        model: A fitted model. By default one is fitted on `sightings` if fusion is enabled.
        device: The device for dense computation.
        seed: The seed for fitting and for approximate neighbour search.

    Raises:
        InputError: The query or gallery split is missing or has no labels.
    """
    query, gallery = sightings.part("query"), sightings.part("gallery")
    check_labels(query, gallery)
    device = choose_device(device)
    if settings.fusion and model is None:
        model = FusionModel.fit(sightings, settings.fusion, device=device, seed=seed)

    query_features, gallery_features = (
        torch.as_tensor(part.features, device=device) for part in (query, gallery)
    )
    if settings.normalize:
        query_features, gallery_features = normalize(query_features), normalize(gallery_features)
    scores = {"visual": build_visual_scores(query_features, gallery_features, settings.metric)}
    if settings.k_reciprocal:
        scores["k_reciprocal"] = compute_k_reciprocal_scores(
            query_features, gallery_features, settings.metric, settings.k_reciprocal, seed
        )
    if model:
        index = replace(model, device=device).index(gallery)
        scores["without_time"] = index.scores(query, use_time=False)
        scores["fused"] = index.scores(query)
        if settings.fusion and settings.fusion.rerank:
            scores["reranked"] = index.reranked(query)

    rows = {
        name: evaluate(matrix, query, gallery, settings.ranks, settings.single_shot)
        for name, matrix in scores.items()
    }
    return Comparison(rows, scores, model)


def sweep_fusion_weights(
    sightings: Sightings,
    settings: FusionSettings | None = None,
    *,
    device: Device = "auto",
    seed: int = 0,
) -> dict[tuple[float, float], Metrics]:
    """Evaluate TFusion's Eq. 11 for each α and β in steps of 0.25 with α + β < 1 (its Fig. 5).

    Args:
        sightings: Rows with `split`, and with `person` in the query and gallery splits.
        settings: The fusion's settings. Their method, α and β are overridden.
        device: The device for dense computation.
        seed: The seed for fitting.

    Returns:
        The metrics by (α, β).
    """
    query, gallery = sightings.part("query"), sightings.part("gallery")
    check_labels(query, gallery)
    model = FusionModel.fit(
        sightings, settings, device=device, seed=seed, method="paper", rerank=False
    )
    fusion = model.fusion
    assert isinstance(fusion, PaperFusion)
    weight_grid = [(a / 4, b / 4) for a in range(4) for b in range(4 - a)]
    return {
        (alpha, beta): evaluate(
            replace(fusion, alpha=alpha, beta=beta).index(gallery, model.device).scores(query),
            query,
            gallery,
        )
        for alpha, beta in weight_grid
    }
