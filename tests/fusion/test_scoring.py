from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit

from tfusion_plugin import evaluate
from tfusion_plugin.fusion.scoring import (
    EmbeddedSightings,
    apply_open_set_prior,
    compute_fused_scores,
    compute_pair_scores,
)
from tfusion_plugin.fusion_hyperparameters import FusionHyperparameters
from tfusion_plugin.retrieval.scores import Scores


@pytest.fixture(scope="module")
def scores(model, query, gallery):
    return model.score(query, gallery)


def test_score_with_time_beats_appearance(model, query, gallery, scores):
    visual = evaluate(model.score(query, gallery, use_time=False), query, gallery)
    assert evaluate(scores, query, gallery).cross_camera.mAP > max(85, visual.cross_camera.mAP + 25)


def test_score_is_calibrated(query, gallery, scores):
    scores = np.where(query.camera[:, None] == gallery.camera, -np.inf, scores)
    best = np.argsort(-scores)[:, :20]
    probability = expit(np.take_along_axis(scores, best, 1)).ravel()
    is_match = (gallery.person[best] == query.person[:, None]).ravel()
    errors = np.bincount((probability * 10).astype(int), probability - is_match)
    assert np.abs(errors).sum() / len(probability) < 0.05


def test_score_of_query_is_independent_of_batch(model, query, gallery, scores):
    assert_allclose(model.score(query.take([7, 3]), gallery), scores[[7, 3]], atol=1e-3)


def test_fused_scores_equal_pair_scores(model, query, gallery):
    remainder = np.arange(len(gallery)) % 9
    time, camera = (
        np.where(remainder, gallery.time, np.nan),
        np.where(remainder == 1, 9, gallery.camera),
    )
    index = model.index(replace(gallery, time=time, camera=camera)).calibrated
    queries = index.embed_queries(query.take(slice(40)))
    queries = replace(queries, clock_weight=np.resize([1, 0.5, 0.2], 40))
    rows = replace(index.gallery, clock_weight=np.where(np.arange(len(gallery)) % 3, 1, 0.5)).sort()
    odds = index.fusion.within, index.fusion.across
    i, j = np.indices((len(queries), len(gallery))).reshape(2, -1)
    both = EmbeddedSightings.concatenate(queries, rows)
    expected = compute_pair_scores(both, i, len(queries) + j, *odds)
    actual = compute_fused_scores(queries, rows, *odds).dense()
    assert_allclose(actual[:, rows.order].ravel(), expected, atol=1e-3)


def test_open_set_prior_scales_each_probability():
    odds = torch.tensor([[9.0, 3, 0.25]])
    scores = Scores.in_order(1, 3, lambda rows, columns: odds[rows, columns].log())
    actual = apply_open_set_prior(scores, 3.5, FusionHyperparameters()).dense().sigmoid()
    presence = 12.25 / (12.25 + 3.5 * 4)
    assert_allclose(actual, presence * np.array([[0.9, 0.75, 0.2]]), rtol=1e-5)
