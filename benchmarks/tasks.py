"""The tasks that `speed.py` times. Each does its untimed setup and returns the function to time."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from tfusion_plugin import FusionModel, Sightings, evaluate, identify
from tfusion_plugin.device import choose_device
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval.k_reciprocal import compute_k_reciprocal_scores
from tfusion_plugin.retrieval.scores import Scores
from tfusion_plugin.retrieval.visual import build_visual_scores
from tfusion_plugin.settings import KReciprocalSettings

Work = Callable[[], object]


def prepare_metrics(sightings: Sightings, _: Path) -> Work:
    scores, splits = (
        build_visual_scores(*_get_feature_tensors(sightings)).dense(),
        _split_query_gallery(sightings),
    )
    return lambda: f"mAP {evaluate(scores, *splits).mAP:.5f}"


def prepare_torchreid_metrics(sightings: Sightings, _: Path) -> Work:
    from torchreid import metrics as torchreid_metrics

    distances, (q, g) = (
        -build_visual_scores(*_get_feature_tensors(sightings)).dense().numpy(),
        _split_query_gallery(sightings),
    )
    evaluator = "Cython" if torchreid_metrics.rank.IS_CYTHON_AVAI else "Python"
    labels = q.person, g.person, q.camera, g.camera
    return lambda: f"{evaluator} {100 * torchreid_metrics.evaluate_rank(distances, *labels)[1]:.5f}"


def prepare_k_reciprocal(sightings: Sightings, _: Path) -> Work:
    q, g = (features.to(choose_device()) for features in _get_feature_tensors(sightings))
    return lambda: _format_map(
        compute_k_reciprocal_scores(q, g, "cosine", KReciprocalSettings()), sightings
    )


def prepare_torchreid_reranking(sightings: Sightings, _: Path) -> Work:
    from torchreid import metrics as torchreid_metrics
    from torchreid import utils

    q, g = _get_feature_tensors(sightings)

    def run_task() -> str:
        distances = [
            torchreid_metrics.compute_distance_matrix(*p, "cosine")
            for p in ((q, g), (q, q), (g, g))
        ]
        return _format_map(-utils.re_ranking(*(matrix.numpy() for matrix in distances)), sightings)

    return run_task


def prepare_fit(sightings: Sightings, _: Path) -> Work:
    return lambda: FusionModel.fit(sightings)


def prepare_link(sightings: Sightings, _: Path) -> Work:
    return lambda: identify(replace(sightings, person=None, split=None))


def prepare_gallery_fit(sightings: Sightings, _: Path) -> Work:
    return lambda: FusionModel.fit(sightings.part("gallery"))


def prepare_search(sightings: Sightings, _: Path) -> Work:
    model, splits = FusionModel.fit(sightings), _split_query_gallery(sightings)
    return lambda: model.search(*splits, k=10)


def prepare_indexed_search(sightings: Sightings, _: Path) -> Work:
    query, gallery = _split_query_gallery(sightings)
    index = FusionModel.fit(sightings).index(gallery)
    return lambda: index.search(query, k=10)


def prepare_score(sightings: Sightings, _: Path) -> Work:
    model, splits = FusionModel.fit(sightings), _split_query_gallery(sightings)
    return lambda: model.score(*splits)


def prepare_save_and_load(sightings: Sightings, _: Path) -> Work:
    """Save and load the sightings and their model."""
    model = FusionModel.fit(sightings)

    def run_task() -> None:
        with tempfile.TemporaryDirectory() as directory:
            for value in (sightings, model):
                value.save(path := Path(directory, "file.npz"))
                value.load(path)

    return run_task


def prepare_plain_top_k(sightings: Sightings, _: Path) -> Work:
    """Blocked cosine top-k in distances torch, without fusion."""
    query, gallery = _get_feature_tensors(sightings)

    def run_task() -> None:
        blocks = [normalize(block) for block in gallery.split(16_384)]
        for q in normalize(query).split(400):
            torch.cat([(q @ block.T).topk(10).values for block in blocks], 1).topk(10)

    return run_task


def prepare_rerank(sightings: Sightings, _: Path) -> Work:
    model, (query, gallery) = FusionModel.fit(sightings), _split_query_gallery(sightings)
    return lambda: _format_map(model.index(gallery).reranked(query), sightings)


def prepare_evaluate_command(_: Sightings, path: Path) -> Work:
    arguments = ["-m", "tfusion_plugin", "evaluate", str(path), "fusion.rerank", "True"]
    return lambda: subprocess.check_output([sys.executable, *arguments])


def prepare_distractors(sightings: Sightings, _: Path) -> Work:
    """Only the last 15,913 gallery rows have timestamps, as with Market-1501's 500k distractors."""
    model, (query, gallery) = FusionModel.fit(sightings), _split_query_gallery(sightings)
    has_timestamp = gallery.person > np.sort(gallery.person)[-15_913]
    gallery = replace(gallery, time=np.where(has_timestamp, gallery.time, np.nan))
    return lambda: evaluate(model.index(gallery).scores(query), query, gallery)


def prepare_approximate_rerank(sightings: Sightings, _: Path) -> Work:
    """Re-rank with the approximate neighbour graph, whatever the number of rows."""
    model, (query, gallery) = FusionModel.fit(sightings), _split_query_gallery(sightings)
    params = FusionHyperparameters(exact_graph_rows=0)
    model = replace(model, fusion=replace(model.fusion, params=params))
    return lambda: _format_map(model.index(gallery).reranked(query), sightings)


def _split_query_gallery(sightings: Sightings) -> tuple[Sightings, Sightings]:
    return sightings.part("query"), sightings.part("gallery")


def _get_feature_tensors(sightings: Sightings) -> list[torch.Tensor]:
    return [torch.from_numpy(split.features) for split in _split_query_gallery(sightings)]


def _format_map(scores: Scores | np.ndarray, sightings: Sightings) -> str:
    return f"mAP {evaluate(scores, *_split_query_gallery(sightings)).mAP:.2f}"
