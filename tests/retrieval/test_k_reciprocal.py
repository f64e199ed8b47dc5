from dataclasses import astuple

import pytest
import torch
from numpy.testing import assert_allclose
from torchreid import metrics, utils

from tfusion_plugin import evaluate
from tfusion_plugin.retrieval import approximate, k_reciprocal, scores
from tfusion_plugin.retrieval.k_reciprocal import compute_k_reciprocal_scores
from tfusion_plugin.retrieval.visual import build_visual_scores
from tfusion_plugin.settings import KReciprocalSettings

DEFAULT_SETTINGS = KReciprocalSettings()


def make_features(queries, size):
    rows = torch.randn(queries + size, 8, generator=torch.Generator().manual_seed(size))
    return rows.split([queries, size])


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (150, DEFAULT_SETTINGS),
        (90, KReciprocalSettings(5, 1, 0.0)),
        (90, KReciprocalSettings(7, 12, 0.8)),
        (3, DEFAULT_SETTINGS),
    ],
)
def test_k_reciprocal_matches_torchreid(metric, size, settings, monkeypatch):
    monkeypatch.setattr(k_reciprocal, "TILE_SIZE", 97)
    monkeypatch.setattr(scores, "BLOCK_CELL_COUNT", 1)
    monkeypatch.setattr(scores, "MIN_BLOCK_ROWS", 7)
    q, g = make_features(min(size - 1, 20), size)
    distances = [
        metrics.compute_distance_matrix(*p, metric).numpy() for p in ((q, g), (q, q), (g, g))
    ]
    assert_allclose(-build_visual_scores(q, g, metric).dense(), distances[0], atol=1e-4)
    actual = compute_k_reciprocal_scores(q, g, metric, settings).dense()
    assert_allclose(-actual, utils.re_ranking(*distances, *astuple(settings)), atol=1e-5)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_k_reciprocal_ranks_duplicates_first(metric):
    duplicates = torch.eye(2).repeat_interleave(40, 0)
    actual = compute_k_reciprocal_scores(torch.eye(2), duplicates, metric, DEFAULT_SETTINGS).dense()
    assert actual[0, :40].min() > actual[0, 40:].max()


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_k_reciprocal_is_finite_for_constant_features(metric):
    constant = compute_k_reciprocal_scores(
        torch.ones(2, 3), torch.ones(50, 3), metric, DEFAULT_SETTINGS
    )
    assert constant.dense().isfinite().all()


def test_k_reciprocal_with_faiss_is_within_one_map_point(query, gallery, monkeypatch):
    q, g = torch.tensor(query.features), torch.tensor(gallery.features)
    exact_map = evaluate(
        compute_k_reciprocal_scores(q, g, "cosine", DEFAULT_SETTINGS), query, gallery
    ).mAP
    monkeypatch.setattr(approximate, "EXACT_ROWS", 0)
    monkeypatch.setattr(k_reciprocal, "_find_neighbours_and_minima", None)  # disables exact search
    approximate_map = evaluate(
        compute_k_reciprocal_scores(q, g, "cosine", DEFAULT_SETTINGS), query, gallery
    ).mAP
    assert approximate_map == pytest.approx(exact_map, abs=1)
