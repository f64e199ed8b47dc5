from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchreid import metrics as torchreid_metrics

from tfusion_plugin import InputError, Sightings, evaluate


def make_sightings(person, camera):
    return Sightings(np.ones((len(person), 1)), camera, person=person)


def make_random_case(seed, queries=30, size=200):
    rng = np.random.default_rng(seed)
    query, gallery = (
        make_sightings(rng.integers(25, size=n), rng.integers(3, size=n)) for n in (queries, size)
    )
    scores = rng.normal(size=(queries, size)) + (query.person[:, None] == gallery.person)
    return scores, query, gallery


def test_evaluate_matches_worked_example():
    # Ranked: ignored, same-camera negative, positive, unlabelled, negative, positive.
    gallery = make_sightings([1, 2, 1, -1, 3, 1], [0, 0, 1, 1, 1, 2])
    scores = -np.arange(6.0) * np.ones((3, 1))
    result = evaluate(scores, make_sightings([1, 9, -1], [0, 0, 0]), gallery)
    assert (result.rank1, result.rank5, result.mAP) == (0, 100, (1 / 2 + 2 / 4) / 2 * 100)
    assert result.cross_camera.rank1 == 100
    assert result.cross_camera.mAP == pytest.approx((1 + 2 / 3) / 2 * 100)
    assert (result.queries, result.skipped_queries) == (3, 2)


def test_minp_matches_worked_example():
    # The last of 3 positives has rank 5, or 4 without camera 0; the only positive has rank 2.
    gallery = make_sightings([1, 2, 1, 3, 1, 3], [1, 0, 1, 1, 2, 2])
    result = evaluate(-np.arange(6.0) * np.ones((2, 1)), make_sightings([1, 2], [0, 3]), gallery)
    assert result.as_dict()["mINP"] == pytest.approx(100 * (3 / 5 + 1 / 2) / 2)
    assert result.as_dict()["cross_camera"]["mINP"] == pytest.approx(100 * (3 / 4 + 1 / 2) / 2)


@pytest.mark.parametrize("seed", range(3))
def test_minp_matches_naive_reference(seed):
    scores, query, gallery = make_random_case(seed)
    penalties = []
    for row, person, camera in zip(scores, query.person, query.camera, strict=True):
        ranking = [
            gallery.person[column] == person
            for column in np.argsort(-row)
            if (gallery.person[column], gallery.camera[column]) != (person, camera)
        ]
        if any(ranking):
            hardest_rank = max(rank for rank, is_match in enumerate(ranking, 1) if is_match)
            penalties.append((hardest_rank - sum(ranking)) / hardest_rank)
    assert evaluate(scores, query, gallery).mINP == pytest.approx(100 * (1 - np.mean(penalties)))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_evaluate_ranks_tied_negative_first(order):
    result = evaluate(
        np.zeros((1, 2)), make_sightings([1], [0]), make_sightings([1, 2], [1, 1]).take(order)
    )
    assert (result.rank1, result.mAP, result.mINP) == (0, 50, 50)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_evaluate_matches_torchreid(seed):
    scores, query, gallery = make_random_case(seed)
    labels = query.person, gallery.person, query.camera, gallery.camera
    cmc, mean_ap = torchreid_metrics.evaluate_rank(-scores, *labels)
    result = evaluate(torch.tensor(scores), query, gallery, ranks=range(1, 51))
    assert result.mAP / 100 == pytest.approx(mean_ap, abs=1e-6)
    assert np.array([*result.cmc.values()]) / 100 == pytest.approx(cmc, abs=1e-6)


def test_cross_camera_metrics_equal_removing_query_camera():
    scores, query, gallery = make_random_case(0)
    is_selected, is_other_camera = query.camera == 0, gallery.camera != 0
    query = query.take(is_selected)
    expected = evaluate(
        scores[is_selected][:, is_other_camera], query, gallery.take(is_other_camera)
    )
    assert evaluate(scores[is_selected], query, gallery).cross_camera == expected.cross_camera
    assert expected.cross_camera.mAP == expected.mAP


def test_single_shot_cmc_equals_mean_over_all_draws():
    query, gallery = make_sightings([0], [0]), make_sightings(np.repeat(range(4), 3), [1] * 12)
    scores = np.random.default_rng(3).normal(size=(1, 12))
    draws = [list(draw) for draw in product(*np.arange(12).reshape(4, 3))]
    curves = [evaluate(scores[:, d], query, gallery.take(d), (2, 3)).cmc for d in draws]
    exact = evaluate(scores, query, gallery, (2, 3), single_shot=True).cmc
    assert exact == pytest.approx({rank: np.mean([c[rank] for c in curves]) for rank in exact})
    assert 0 < exact[2] < 100


def test_evaluate_rejects_invalid_scores_and_empty_query():
    scores, query, gallery = make_random_case(0)
    with pytest.raises(InputError, match="shape"):
        evaluate(scores.T, query, gallery)
    with pytest.raises(InputError, match="NaN"):
        evaluate(scores * np.nan, query, gallery)
    with pytest.raises(InputError, match="None of the 0 queries"):
        evaluate(scores[:0], query.take(slice(0)), gallery)


@pytest.mark.gpu
@pytest.mark.parametrize("single_shot", [False, True])
def test_evaluate_on_gpu_equals_cpu(single_shot):
    scores, query, gallery = make_random_case(0)
    scores = torch.tensor(scores.round(1)).float()  # with ties
    scores[scores < -1], scores[scores > 2] = -torch.inf, torch.inf
    query, gallery = (make_sightings(side.person - 1, side.camera) for side in (query, gallery))
    expected = evaluate(scores, query, gallery, single_shot=single_shot)
    assert evaluate(scores.cuda(), query, gallery, single_shot=single_shot) == expected
    assert expected.skipped_queries
