from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tfusion_plugin import FusionModel
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.fusion.graph import build_fused_graph
from tfusion_plugin.fusion.scoring import compute_fused_scores
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval import approximate

THRESHOLD = FusionHyperparameters().min_edge_probability


def build_graph(model, rows, **overrides):
    params = FusionHyperparameters(**overrides)
    return build_fused_graph(rows, model.fusion.within, model.fusion.across, params=params)


@pytest.fixture(scope="module")
def rows(model, gallery):
    return model.index(gallery).calibrated.gallery


def test_graph_holds_exactly_the_probable_pairs(model, rows):
    ordered = replace(rows, order=np.arange(len(rows)))
    dense = compute_fused_scores(ordered, ordered, model.fusion.within, model.fusion.across).dense()
    dense = dense.sigmoid().fill_diagonal_(1).numpy()
    is_decided = np.abs(dense - THRESHOLD) > 0.01  # the graph may use half precision
    actual, expected = build_graph(model, rows).toarray(), dense * (dense > THRESHOLD)
    assert_allclose(actual[is_decided], expected[is_decided], atol=0.04)


def test_graph_is_subsampled_to_max_mean_degree(model, rows):
    max_count = (4 + 1) * len(rows)
    assert (
        build_graph(model, rows, max_mean_degree=4).nnz <= max_count < build_graph(model, rows).nnz
    )


@pytest.mark.parametrize("use_faiss", [False, True])
def test_graph_recovers_most_edges_outside_narrow_window(model, rows, monkeypatch, use_faiss):
    exact = build_graph(model, rows)
    monkeypatch.setattr(approximate, "EXACT_ROWS", 0 if use_faiss else len(rows))
    graph = build_graph(model, rows, exact_graph_rows=0, max_nearby_pairs=5 * len(rows))
    assert (graph - exact).max() < THRESHOLD + 0.01  # so no pair is counted twice
    assert 0.8 < graph.sum() / exact.sum() < 1


@pytest.fixture(scope="module")
def returning():
    site = simulate(Site(people=140, returning=0.5, noise=0.7, duration=25_000))
    return site, FusionModel.fit(site)


@pytest.mark.parametrize("missing_fraction", [0, 0.3, 1])
def test_large_graph_keeps_returns_and_rows_without_time(returning, missing_fraction):
    site, model = returning
    is_missing = np.random.default_rng(0).random(len(site)) < missing_fraction
    rows = model.index(
        replace(site, time=np.where(is_missing, np.nan, site.time))
    ).calibrated.gallery
    exact, graph = build_graph(model, rows), build_graph(model, rows, exact_graph_rows=0)
    assert (graph - exact).max() < THRESHOLD + 0.01
    assert graph.minimum(exact).sum() > 0.95 * exact.sum()
